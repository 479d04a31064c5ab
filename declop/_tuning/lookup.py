"""Remembering which kernel a tuning has for a call, so that the next call like it costs one look-up.

Matching entries takes many microseconds, and even reading the shapes, dtypes, strides and devices of two tensors in
Python takes half as long as a `torch.add`. So a guard in C++ compares the tensors. A model makes its calls in a fixed
order, so the first guard to try is that of the call which came next last time. The others are found by one size, and
by the other values that entries name.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, TypeAlias

from torch import Tensor

from .._codegen.source import Module
from .._dispatch.forcing import Chooser
from .._dispatch.operator import Operator
from .._lower.signature import Flat, tensors_in
from .._torch import guards
from .._types.kind import Arity, tupled

_REMEMBERED = 4096
"""Kinds of call, for each op. Decoding makes a new one at each step, so at this number all are forgotten."""
_GUARDS_PER_KEY = 8

_CHOOSE = """
    def _d_choose($slots):
        global _d_expected
        _d_guard, _d_values, _d_name, _d_next = _d_expected[0]
        if $same_values _d_guard($tensors):
            _d_expected = _d_next
            return _d_name
        for _d_known in $guarded(($size, $values), ()):
            _d_guard, _d_values, _d_name, _d_next = _d_known
            if _d_guard($tensors):
                _d_expected[0] = _d_known
                _d_expected = _d_next
                return _d_name
        return $find(($size, $values), [$slots])
"""


_KnownCall: TypeAlias = tuple[Callable[..., bool], Hashable, str | None, list[Any]]
"""A guard, the values that are no tensors, the kernel's name, and a list that holds the call which came next."""
_NO_CALL: _KnownCall = (lambda *tensors: False), None, None, []


class _Memo:
    def __init__(self, match: Callable[[Flat], str | None]) -> None:
        self.match = match
        self.guarded: dict[Hashable, tuple[_KnownCall, ...]] = {}
        """By one size, and the values that are no tensors."""
        self.by_form: dict[Hashable, str | None] = {}
        """Also for the calls that no guard can describe, such as one that has a tensor twice."""

    def clear(self) -> None:
        self.guarded.clear()
        self.by_form.clear()

    def remembered(self, form: Hashable, flat: Flat) -> str | None:
        try:
            return self.by_form[form]
        except KeyError:
            if len(self.by_form) >= _REMEMBERED:
                self.clear()
        return self.by_form.setdefault(form, self.match(flat))

    def find(self, key: tuple[int, Hashable], flat: Flat) -> str | None:
        tensors = tensors_in(flat)
        if not guards.can_guard(list({id(tensor): tensor for tensor in tensors}.values())):
            return self.match(flat)
        form = key, *[(tensor.shape, tensor.dtype, tensor.device, tensor.is_contiguous()) for tensor in tensors]
        name, known = self.remembered(form, flat), self.guarded.get(key, ())
        if len(known) < _GUARDS_PER_KEY and guards.can_guard(tensors):
            guard = guards.layout_guard(tensors, [list(t.shape) for t in tensors], [list(t.stride()) for t in tensors])
            self.guarded[key] = (*known, (guard, key[1], name, [_NO_CALL]))
        return name


def forward_chooser(operator: Operator, named: Collection[int], match: Callable[[Flat], str | None]) -> Chooser:
    """`match`, with a memory. Of the slots that hold no tensor, it may read only those at the `named` positions."""
    module, memo = Module(operator.qualname), _Memo(match)

    def forget() -> None:
        memo.clear()
        module.globals["_d_expected"] = [_NO_CALL]

    forget()
    operator.on_change(forget)  # A plug-in may have brought a kernel that an entry names.
    slots, key, tensors, sizes = [], [], [], []
    for index, slot in enumerate(operator.signature.slots):
        column, source = slot.column, f"_d_slot{index}"
        slots.append(source)
        if column.is_tensor and column.arity is Arity.ONE:
            tensors.append(source)
            sizes.append(f"{source}.numel()")
        elif column.is_tensor and column.arity is Arity.MAYBE:
            tensors.append(f"*(() if {source} is None else ({source},))")
            key.append(f"{source} is None")
        elif column.is_tensor:
            tensors.append(f"*{module.name(tensors_in)}([{source}])")
            key.append(f"{module.name(_sizes)}({source})")
        elif index in named or column.base == "Device":
            key.append(f"{module.name(_hashable)}({source})" if "[]" in column.type else source)
    values = key[0] if len(key) == 1 else tupled(key)
    lines = module.fill(
        _CHOOSE,
        slots=", ".join(slots),
        size=sizes[0] if sizes else "0",
        values=values,
        same_values=f"{values} == _d_values and" if key else "",
        tensors=", ".join(tensors),
        guarded=memo.guarded.get,
        find=memo.find,
    )
    chooser: Chooser = module.define("_d_choose", lines)
    return chooser


def backward_chooser(operator: Operator, match: Callable[[Flat], str | None]) -> Chooser:
    """For an op `<name>_backward`, whose string already describes the forward call."""
    memo = _Memo(match)
    operator.on_change(memo.clear)

    def choose(grads: list[Tensor], saved: list[Tensor], sizes: Sequence[int], outline: str) -> str | None:
        form = outline, *sizes, *[(grad.shape, grad.dtype, grad.device) for grad in grads[:1]]
        return memo.remembered(form, [grads, saved, sizes, outline])

    return choose


def _sizes(tensors: Sequence[Tensor | None] | None) -> Hashable:
    return tuple([None if tensor is None else tensor.numel() for tensor in tensors or ()])


def _hashable(values: Sequence[Any] | None) -> Hashable:
    return None if values is None else tuple(values)
