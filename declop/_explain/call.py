"""Which kernel a given call would run, and why the others would not.

It follows the call down the dispatch keys. At each key, `_dispatch.kernels` says which kernel runs; this module only
puts that answer into words.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._dispatch import autocast, forcing, kernels, subclasses
from .._dispatch.operator import Operator
from .._errors import ArgumentError
from .._lower.signature import Flat, tensors_in
from .._read.definition import Kernel
from .._torch import compilers, keys, library, tables, tracing
from .table import ClassTable, Row, Table, name_of


class KernelChoice(NamedTuple):
    runs: Row
    passed_over: Sequence[tuple[str, str]] = ()
    """The name of each other kernel, and the reason."""
    gradient: Row | None = None
    """What differentiates the call, if it records a gradient."""


def _gradient(table: Table, tensors: Sequence[Tensor], backend: str) -> Row | None:
    records = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    if not records:
        return None
    key = keys.autograd_key(backend)
    if isinstance(table, ClassTable) and table.is_ours(key) and not table.kernel_rows(key)[1]:
        return table.otherwise(key)
    return table.at(key)[-1]


def of_imported(table: Table, args: Sequence[object], kwargs: Mapping[str, object]) -> KernelChoice:
    values = [*args, *kwargs.values()]
    tensors, device = tensors_in(values), kwargs.get("device")
    device = torch.device(device) if isinstance(device, str | torch.device) else torch.get_default_device()
    backend = library.backend_in(keys.of_call(tensors)) if tensors else keys.of_device(device)
    return KernelChoice(table.at(backend)[0], (), _gradient(table, tensors, backend))


def _flatten(operator: Operator, op: object, args: Sequence[object], kwargs: Mapping[str, object]) -> Flat:
    try:
        values = operator.signature.values_of(args, kwargs)
        op = op() if isinstance(op, type) else op
    except TypeError as error:
        raise ArgumentError(f"explain: these arguments are no call of {operator.title}: {error}.") from None
    with torch.no_grad():
        return autocast.cast(operator, operator.signature.flatten(op, values))


def _stops(key_set: keys.KeySet, flat: Flat, backend: str) -> Iterator[str | type]:
    """The keys, modes and subclasses that the call passes, from the first."""
    while (key := keys.top(key_set)) not in keys.BACKENDS and key != "Undefined":
        yield key
        if key == "Python":
            kinds = [*map(type, reversed(tracing.dispatch_modes())), *subclasses.among(flat, tracers=True)]
            yield from kinds
            if any(issubclass(kind, (compilers.FakeMode, *compilers.TRACING_TENSORS)) for kind in kinds):
                backend = "Meta"
        key_set = library.below(key_set)
    yield backend


def _served_at(table: ClassTable, stop: str | type, flat: Flat, reasons: dict[Kernel, str]) -> Row | None:
    """What takes the call at this key, mode or subclass, if anything does. Adds to `reasons` why others do not."""
    operator = table.operator
    found, is_backend = kernels.candidates(operator, stop), stop in keys.BACKENDS
    theirs = tables.python_rules(operator.qualname).get(stop) if isinstance(stop, type) else None
    if theirs is not None or (isinstance(stop, str) and not table.is_ours(stop)):
        row = next(row for row in table.rows() if row.key == name_of(stop)) if theirs else table.at(str(stop))[0]
        reasons |= dict.fromkeys(found, f"a kernel registered through {row.origin} has taken its place")
        return row if theirs or is_backend else None
    if not (found or is_backend):
        return None
    with torch.no_grad():
        tried = kernels.ranked(operator, stop, flat)
        for kernel in tried:
            refusal = kernels.refusal(operator, kernel, flat)
            if refusal is None:
                chosen = kernel
                break
            reasons[kernel] = refusal
        else:
            chosen = None
            if error := kernels.why_none_may_run(operator, stop, flat):
                return Row(name_of(stop), "nothing", "missing", note=str(error).partition("\n")[0])
    method = chosen.method if chosen else operator.definition.forward
    if cause := _cause(operator, stop, method.name, flat):
        reasons |= {other: f"{method.name} is {cause}" for other in found if other not in reasons}
        return table.written(name_of(stop), method, cause) if chosen or is_backend else None
    if chosen is None:
        return table.otherwise(str(stop)) if is_backend else None
    reasons |= {other: _outranked(other, chosen) for other in found if other not in reasons}
    return table.kernel_rows(stop)[0][found.index(chosen)]


def _cause(operator: Operator, stop: str | type, name: str, flat: Flat) -> str | None:
    """What has put this kernel before the others, unless it is their priorities."""
    request = forcing.request_for(operator)
    if request.forced and kernels.is_forced_at(operator, stop, request.forced):
        return f"forced by {forcing.forced_by(operator)}"
    if name in request.preferred and stop != "Meta":
        return f"preferred by {forcing.preferred_by()}"
    is_tuned = request.chooser is not None and kernels.is_device(stop) and request.chooser(*flat) == name
    return "chosen by the tuning" if is_tuned else None


def _outranked(kernel: Kernel, winner: Kernel) -> str:
    if kernel.target == winner.target:
        return f"its priority, {kernel.priority}, is below the {winner.priority} of {winner.method.name}"
    return f"{winner.method.name} is for {name_of(winner.target)}, which comes before {name_of(kernel.target)}"


def of_class(table: ClassTable, op: object, args: Sequence[object], kwargs: Mapping[str, object]) -> KernelChoice:
    operator = table.operator
    flat = _flatten(operator, op, args, kwargs)
    tensors, reasons = tensors_in(flat), dict[Kernel, str]()
    key_set = keys.of_call(tensors)
    backend = library.backend_in(key_set) if tensors else kernels.backend_for(operator, flat)
    stops = list(_stops(key_set, flat, backend))
    try:
        runs = next(filter(None, (_served_at(table, stop, flat, reasons) for stop in stops)))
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
            passed_over.append((kernel.method.name, reasons.get(kernel, reason)))
    if operator.definition.has_body and runs.serves != "forward" and runs.origin != "missing":
        passed_over.append(("forward", "it runs only where no other kernel does"))
    is_below_autograd = not runs.key.startswith("Autograd")
    return KernelChoice(runs, passed_over, _gradient(table, tensors, backend) if is_below_autograd else None)
