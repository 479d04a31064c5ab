"""The `out` of a kernel: tensors with the shapes, dtypes and strides that the op's fake gives for the call.

The fake runs once for each distinct call. After a few calls it runs on symbolic sizes, which answers for all the
lengths of a sequence at once.

`declop.into` and Inductor have tensors of their own for the result. They *offer* them, and call the op in the usual
way. If the call ends at a kernel with `out`, and they are what the fake asks for, that kernel gets them. Otherwise the
caller finds the result elsewhere, and copies it.

A NumPy kernel that returns its result needs no `out`, but the same answer from the fake: see `planner`.
"""

from __future__ import annotations

import enum
import functools
import math
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import attrs
import torch
from torch import Tensor

from .._errors import ContractError, MissingRuleError
from .._lower.signature import Flat, fill, map_slots, tensors_in
from .._markers import Needs, WithResiduals
from .._read.code import may_read
from .._read.definition import Function, Kernel, Method, Style
from .._torch import compilers, guards, keys, tracing
from .._types import handles, results
from .._types.kind import Kind
from . import expected_outputs
from .expected_outputs import ANY, MAX_FORMS, ExpectedOutputs, OutputMetadata
from .operator import Operator

_RUNS_ON_PLAIN_SIZES = 4
_CONSTANTS = frozenset({int, float, bool, str, type(None), torch.dtype, torch.device, torch.layout, Needs})


class _Offer(threading.local):
    operator: Operator | None = None
    tensors: Sequence[Tensor] = ()
    """One for each of the first tensors among the op's returns."""
    filled: object = NotImplemented
    """The `out` that was made of them, if they were all of it."""


offer = _Offer()


def can_be_filled(*kinds: Kind) -> bool:
    """Whether values of these types consist of new tensors, apart from the lengths of lists and the keys of dicts."""
    columns = [column for kind in kinds for column in kind.columns if not column.structural]
    values = [column for column in columns if column.is_tensor or not column.suffix.endswith("_keys")]
    return bool(values) and all(column.is_tensor and not (column.mutable or column.is_view) for column in values)


def call_offering(operator: Operator, tensors: Sequence[Tensor], call: Function, args: Any, kwargs: Any) -> Any:
    offer.operator, offer.tensors = operator, tensors
    try:
        return call(*args, **kwargs)
    finally:
        offer.operator, offer.tensors, offer.filled = None, (), NotImplemented


@attrs.frozen
class Allocation:
    shape: tuple[Any, ...]
    """Where no `out` is made of it, a size that depends on data is None, and there are then no strides."""
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    def empty(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)

    def fits(self, tensor: Tensor) -> bool:
        if tensor.shape != self.shape or tensor.dtype is not self.dtype or tensor.device != self.device:
            return False
        strides = tensor.stride()
        return strides == self.strides or all(n == 1 or a == b for n, a, b in zip(self.shape, strides, self.strides))


def _allocators(operator: Operator) -> dict[Method, _Allocator]:
    """Generated code wraps a kernel again, and need not run the fake again."""
    return {}


def filling(operator: Operator, kernel: Kernel, function: Function) -> Function:
    """A function that takes the parameters of `forward`, has a kernel fill `out`, and returns that."""
    allocator = operator.kept(_allocators).setdefault(kernel.method, _Allocator(operator, kernel))
    count = allocator.leading_tensors

    @functools.wraps(function)
    def run(op: object, /, *args: Any, **kwargs: object) -> Any:
        guard, others, planned, is_like_first = allocator.last
        if kwargs or not guard(*args[:count]) or others != _others(op, args[count:]):
            planned, is_like_first = allocator.plan(op, args, kwargs), False
        out = torch.empty_like(args[0]) if is_like_first and offer.operator is None else allocator.allocate(planned)
        answer = function(op, *args, **kwargs, out=out)
        if answer is not None and answer is not out:
            raise ContractError(
                f"{operator.title}.{kernel.method.name} ({kernel.method.place}) takes `out`, but returned something "
                "else.\nWrite the result into `out` and return None, or remove that parameter."
            )
        return out

    return run


def planner(operator: Operator, kernel: Kernel) -> Callable[[object, tuple[Any, ...], dict[str, object]], Flat]:
    """From the op, the arguments and the keywords of a call to its returns, with an `Allocation` for each tensor.

    All else is None, and so is every return of an op that has neither a fake nor a body.
    """
    if not operator.signature.returns:
        return lambda op, args, kwargs: []
    allocator = operator.kept(_allocators).setdefault(kernel.method, _Allocator(operator, kernel))
    count = allocator.leading_tensors

    def plan(op: object, args: tuple[Any, ...], kwargs: dict[str, object]) -> Flat:
        guard, others, planned, _ = allocator.last
        is_like_last = not kwargs and guard(*args[:count]) and others == _others(op, args[count:])
        return planned if is_like_last else allocator.plan(op, args, kwargs)

    return plan


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(max(math.prod(shape[dim + 1 :]), 1) for dim in range(len(shape)))


class _NoKey(Exception):
    """A value has more to it than a key can say."""


def _key_of(value: Any) -> Hashable:
    cls: Any = type(value)
    if cls is Tensor or cls is torch.nn.Parameter:
        return value.shape, value.stride(), value.dtype, value.device, value.layout
    if cls in _CONSTANTS or isinstance(value, enum.Enum):
        return cls, value
    if cls is tuple or cls is list:
        return tuple(map(_key_of, value))
    raise _NoKey


def _others(op: object, args: tuple[object, ...]) -> Hashable:
    """What a fake may depend on, beside the tensors with which a call begins."""
    fields = op.__dict__
    if not (args or fields):
        return torch.get_default_dtype()
    try:
        return (torch.get_default_dtype(), *map(_key_of, args), *map(_key_of, fields.values()))
    except (_NoKey, RuntimeError):
        return None


class _Guarded(NamedTuple):
    """A call that is recognised without making a key for its first tensors."""

    guard: Callable[..., bool]
    others: Hashable
    planned: Flat
    is_like_first: bool
    """The result is one contiguous tensor, in all like the first argument."""


def _slots_for_fake(operator: Operator) -> list[int]:
    """Those of the arguments and fields whose values the op's fake may read."""
    signature, fake = operator.signature, operator.definition.fake
    read = [each for each in signature.arguments if fake is None or may_read(fake.function, each.parameter.name)]
    if fake is None or may_read(fake.function, "self"):
        read += signature.fields
    return [slot for each in read for slot in each.slots]


class _Allocator:
    def __init__(self, operator: Operator, kernel: Kernel) -> None:
        self.operator, self.kernel = operator, kernel
        self.known: dict[Hashable, Flat] = {}
        """Returns with an `Allocation` for each tensor, by a quick key or by `expected_outputs.form_of`."""
        self.symbolic: dict[torch.dtype, ExpectedOutputs] = {}
        self.runs = 0
        self.is_single = operator.signature.result.is_plain and operator.signature.residuals is None
        parameters = operator.definition.parameters
        is_leading = [p.kind.exact is Tensor and p.style <= Style.POSITIONAL_OR_KEYWORD for p in parameters]
        self.leading_tensors = [*is_leading, False].index(False)
        self.slots_for_fake = _slots_for_fake(operator)
        self.guarded: dict[Hashable, _Guarded] = {}
        self.last = _Guarded(lambda *tensors: False, None, [], False)

    def plan(self, op: object, args: tuple[object, ...], kwargs: dict[str, object]) -> Flat:
        """The returns, with an `Allocation` for each tensor that has yet to be made."""
        key: Hashable
        try:
            key = (torch.get_default_dtype(), *map(_key_of, args), *map(_key_of, vars(op).values()))
            if kwargs:
                key = key, *kwargs, *map(_key_of, kwargs.values())
            planned = self.known[key]
            if not kwargs and (guarded := self.guarded.get(key) or self._guard(key, op, args, planned)):
                self.last = guarded
            return planned
        except KeyError:
            pass
        except (_NoKey, RuntimeError):  # RuntimeError: a layout that has no strides
            key = None
        flat = self._flatten(op, args, kwargs)
        if tracing.has_no_data(tensors_in(flat)) and (returns := self._while_tracing(flat)) is not None:
            return returns
        if key is None and self._may_read_objects(flat):
            return self._planned(self._run_fake(flat))
        key = key or (torch.get_default_dtype(), expected_outputs.form_of(self.operator, flat))
        planned = self.known.get(key) or self._planned(self._from_fake(flat))
        if len(self.known) >= MAX_FORMS:
            self.known, self.guarded = {}, {}
        self.known[key] = planned
        return planned

    def _may_read_objects(self, flat: Flat) -> bool:
        """No key stands for an `Opaque` object: it may change, and another may take its address."""
        tokens = handles.keep_alive(flat[slot] for slot in self.slots_for_fake)
        return any(not isinstance(token.value, torch.Generator) for token in tokens)

    def _guard(self, key: Hashable, op: object, args: tuple[Any, ...], planned: Flat) -> _Guarded | None:
        tensors = args[: self.leading_tensors]
        if not (tensors and guards.can_guard(tensors)):
            return None
        guard = guards.layout_guard(tensors, [[*t.shape] for t in tensors], [[*t.stride()] for t in tensors])
        is_like_first = self.is_single and tensors[0].is_contiguous() and planned[0] and planned[0].fits(tensors[0])
        self.guarded[key] = _Guarded(guard, _others(op, args[len(tensors) :]), planned, bool(is_like_first))
        return self.guarded[key]

    def allocate(self, planned: Flat) -> Any:
        signature = self.operator.signature
        is_single = self.is_single and type(planned[0]) is Allocation
        if offer.operator is None and is_single:
            return planned[0].empty()
        wanted, offered = tensors_in(planned, Allocation), list[Tensor]()
        if offer.operator is self.operator and not guards.is_watched():
            offer.operator = None  # The kernel may call the op again.
            if len(offer.tensors) <= len(wanted) and all(map(Allocation.fits, wanted, offer.tensors)):
                offered += offer.tensors
        tensors = [*offered, *(each.empty() for each in wanted[len(offered) :])]
        if is_single:
            out = tensors[0]
        else:
            returns = fill(planned, tensors, kind=Allocation)
            out = signature.unpack(returns, ())
            out = WithResiduals(out, signature.unpack_residuals(returns)) if signature.residuals else out
        if offered and len(offered) == len(tensors):
            offer.filled = out
        return out

    def _flatten(self, op: object, args: tuple[object, ...], kwargs: dict[str, Any]) -> Flat:
        signature, method = self.operator.signature, self.kernel.method
        own = {"needs": method.takes_needs, "mode": method.takes_mode}
        flat = signature.flatten(op, signature.values_of(args, {k: v for k, v in kwargs.items() if not own.get(k)}))
        if signature.needs is not None:
            needs = kwargs["needs"] if method.takes_needs else Needs()
            flat[signature.needs] = [getattr(needs, each.parameter.name) for each in signature.arguments]
        return flat

    def _while_tracing(self, flat: Flat) -> Flat | None:
        """A kernel that is inlined gets tensors that the graph makes, of sizes that the graph can follow."""
        operator, definition = self.operator, self.operator.definition
        method = definition.fake or (definition.forward if definition.has_body else None)
        if method is None:
            return None
        returns = operator.run(method, map_slots(torch.clone, flat, operator.signature.mutable))
        layout = torch.contiguous_format if self.kernel.declared.contiguous else torch.preserve_format
        values = [index for index, column in enumerate(operator.signature.returns) if not column.structural]
        return map_slots(lambda tensor: torch.empty_like(tensor, memory_format=layout), returns, values)

    def _from_fake(self, flat: Flat) -> Flat:
        self.runs += 1
        if self.runs > _RUNS_ON_PLAIN_SIZES:
            expected = self.symbolic.setdefault(torch.get_default_dtype(), ExpectedOutputs())
            if (found := expected.find(self.operator, flat, lambda described: True)) is not None:
                return found
        return self._run_fake(flat)

    def _run_fake(self, flat: Flat) -> Flat:
        """An error of the fake, such as its complaint about a shape, reaches the caller."""
        try:
            with compilers.apart_from_modes() as to_fake, torch.no_grad(), keys.without_autocast():
                return list(map(expected_outputs.describe, self.operator.call(map_slots(to_fake, flat))))
        except MissingRuleError as error:
            if self.kernel.method.takes_out:
                raise
            if self.operator.definition.has_body:  # The kernel's own dtypes might not be those of `forward`.
                note = (
                    f"{self.kernel.method.name} has numpy=True, so it needs the fake in eager mode too, for its dtypes."
                )
                raise MissingRuleError(f"{error}\n{note}") from error
            return [None for _ in self.operator.signature.returns]

    def _planned(self, described: Flat) -> Flat:
        planned: Flat = []
        for column, slot in zip(self.operator.signature.returns, described):
            if slot is None or not column.is_tensor:
                planned.append(None)
            elif column is results.ENCODED_VALUES:
                planned.append(Allocation(slot.shape, slot.strides, slot.dtype, slot.device))
            elif isinstance(slot, list):
                planned.append([each and self._allocation(each) for each in slot])
            else:
                planned.append(self._allocation(slot))
        return planned

    def _allocation(self, metadata: OutputMetadata) -> Allocation:
        shape, strides = metadata.shape, metadata.strides
        is_open = any(type(size) is not int for size in shape)
        if is_open and not self.kernel.method.takes_out:
            return Allocation(tuple(n if type(n) is int else None for n in shape), (), metadata.dtype, metadata.device)
        if metadata.layout is not torch.strided or metadata.subclass or is_open:
            name, option = self.kernel.method.name, "`out`" if self.kernel.method.takes_out else "numpy=True"
            raise self.operator.missing(
                f"cannot allocate {'`out`' if self.kernel.method.takes_out else 'the result'} for {name}",
                "by its fake, a result is no plain dense tensor, or has a size that depends on data",
                f"Remove {option}, and let {name} return its result",
            )
        is_expanded = any(stride is ANY or (stride == 0 and size > 1) for size, stride in zip(shape, strides))
        if is_expanded or self.kernel.declared.contiguous:
            strides = contiguous_strides(shape)
        return Allocation(shape, strides, metadata.dtype, metadata.device)
