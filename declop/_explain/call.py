"""Which kernel a call would run, and why the others would not."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._dispatch import autocast, forcing, kernels, subclasses
from .._dispatch.operator import Operator
from .._errors import ArgumentError
from .._lower.signature import Flat, tensors_in
from .._read.definition import Kernel
from .._torch import compilers, keys, library, tables
from .table import ClassTable, Row, Table, name_of


class Call(NamedTuple):
    runs: Row
    passed_over: Sequence[tuple[str, str]] = ()
    """The name of each other kernel, and the reason."""
    gradient: Row | None = None
    """What differentiates the call, if it records a gradient."""


def _gradient(table: Table, tensors: Sequence[Tensor], backend: str) -> Row | None:
    records = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    return table.at(keys.autograd_key(backend))[-1] if records else None


def of_imported(table: Table, args: Sequence[object], kwargs: Mapping[str, object]) -> Call:
    values = [*args, *kwargs.values()]
    tensors, device = tensors_in(values), kwargs.get("device")
    device = torch.device(device) if isinstance(device, str | torch.device) else torch.get_default_device()
    backend = library.backend_in(keys.of_call(tensors)) if tensors else keys.of_device(device)
    return Call(table.at(backend)[0], (), _gradient(table, tensors, backend))


def _flatten(operator: Operator, op: object, args: Sequence[object], kwargs: Mapping[str, object]) -> Flat:
    parameters = [inspect.Parameter(p.name, p.style, default=p.default) for p in operator.definition.parameters]
    try:
        bound = inspect.Signature(parameters).bind(*args, **kwargs)
        op = op() if isinstance(op, type) else op
    except TypeError as error:
        raise ArgumentError(f"explain: these arguments are no call of {operator.title}: {error}.") from None
    bound.apply_defaults()
    with torch.no_grad():
        return autocast.cast(operator, operator.signature.flatten(op, list(bound.arguments.values())))


def _stops(key_set: keys.KeySet, flat: Flat, backend: str) -> Iterator[str | type]:
    """The keys, modes and subclasses that the call passes, from the first."""
    while (key := keys.top(key_set)) not in keys.BACKENDS and key != "Undefined":
        yield key
        if key == "Python":
            kinds = [*tables.active_modes(), *subclasses.among(flat, tracers=True)]
            yield from kinds
            if any(issubclass(kind, (compilers.FakeMode, *compilers.TRACING_TENSORS)) for kind in kinds):
                backend = "Meta"
        key_set = library.below(key_set)
    yield backend


class _Walk:
    def __init__(self, table: ClassTable, flat: Flat) -> None:
        self.table, self.operator, self.flat = table, table.operator, flat
        self.forced = forcing.forced_name(self.operator)
        self.reasons: dict[Kernel, str] = {}

    def at(self, stop: str | type) -> Row | None:
        """What takes the call at this stop, if anything does."""
        table, operator = self.table, self.operator
        found = kernels.candidates(operator, stop)
        theirs = tables.python_rules(operator.qualname).get(stop) if isinstance(stop, type) else None
        if theirs is not None or (isinstance(stop, str) and not table.is_ours(stop)):
            row = next(row for row in table.rows() if row.key == name_of(stop)) if theirs else table.at(str(stop))[0]
            self.reasons |= dict.fromkeys(found, f"a kernel registered through {row.origin} has taken its place")
            return row if theirs or stop in keys.BACKENDS else None
        if self.forced and (found or stop in keys.BACKENDS) and kernels.is_forced_at(operator, stop, self.forced):
            cause = f"forced by {forcing.forced_by(operator)}"
            self.reasons |= dict.fromkeys(found, f"{self.forced} is {cause}")
            chosen = next((kernel.method for kernel in found if kernel.method.name == self.forced), None)
            chosen = chosen or (operator.definition.forward if stop in keys.BACKENDS else None)
            return table.written(name_of(stop), chosen, cause) if chosen else None
        args, kwargs = operator.signature.rebuild(self.flat)
        for index, (kernel, row) in enumerate(zip(found, table.kernel_rows(stop)[0])):
            with torch.no_grad():
                holds = kernel.when is None or kernel.when(operator.instance(self.flat), *args, **kwargs)
            if holds:
                self.reasons |= {other: _outranked(other, kernel) for other in found[index + 1 :]}
                return row
            self.reasons[kernel] = f"its `when`, {getattr(kernel.when, '__name__', kernel.when)}, is false"
        return table.otherwise(stop) if isinstance(stop, str) and stop in keys.BACKENDS else None


def _outranked(kernel: Kernel, winner: Kernel) -> str:
    if kernel.target == winner.target:
        return f"its priority, {kernel.priority}, is below the {winner.priority} of {winner.method.name}"
    return f"{winner.method.name} is for {name_of(winner.target)}, which comes before {name_of(kernel.target)}"


def of_class(table: ClassTable, op: object, args: Sequence[object], kwargs: Mapping[str, object]) -> Call:
    operator = table.operator
    flat = _flatten(operator, op, args, kwargs)
    tensors, walk = tensors_in(flat), _Walk(table, flat)
    key_set = keys.of_call(tensors)
    backend = library.backend_in(key_set) if tensors else kernels.backend_for(operator, flat)
    stops = list(_stops(key_set, flat, backend))
    try:
        runs = next(filter(None, map(walk.at, stops)))
    except ArgumentError as error:
        runs = Row(backend, "nothing", "missing", note=str(error))
    handlers = [kind.__name__ for kind in subclasses.among(flat)]
    if handlers and runs.key in keys.BACKENDS:
        note = f"if the __torch_dispatch__ of {' and '.join(handlers)} hands the call on"
        runs = runs._replace(note=", ".join(filter(None, [runs.note, note])))

    passed_over = []
    for kernel in operator.kernels:
        if kernel.method.name != runs.serves:
            is_reached = any(kernel in kernels.candidates(operator, stop) for stop in stops)
            elsewhere = f"it is for {name_of(kernel.target)}, and this call is on {backend}"
            reason = f"the call ends at {runs.key} first" if is_reached else elsewhere
            passed_over.append((kernel.method.name, walk.reasons.get(kernel, reason)))
    if operator.definition.has_body and runs.serves != "forward" and runs.origin != "missing":
        passed_over.append(("forward", "it runs only where no other kernel does"))
    is_below_autograd = not runs.key.startswith("Autograd")
    return Call(runs, passed_over, _gradient(table, tensors, backend) if is_below_autograd else None)
