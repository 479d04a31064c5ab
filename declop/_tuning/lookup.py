"""Remembering which kernel a tuning has for a call, so that the next call like it costs one look-up.

Matching entries takes many microseconds. So each kind of call gets a guard (`_codegen/known_calls.py`), which is found
by one size, and by the other values that entries name.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence

from torch import Tensor

from .._codegen import known_calls
from .._codegen.known_calls import KnownCall
from .._codegen.source import Module
from .._dispatch.forcing import Chooser
from .._dispatch.operator import Operator
from .._lower.signature import Flat, tensors_in
from .._torch import guards

_REMEMBERED = 4096
"""Kinds of call, for each op. Decoding makes a new one at each step, so at this number all are forgotten."""
_GUARDS_PER_KEY = 8

_FIND = """
    def _d_find_known($slots):
        for _d_known in $guarded(($size, $values), ()):
            if _d_known[0]($tensors):
                return _d_known
        return $find(($size, $values), [$slots])
"""


class _Memo:
    def __init__(self, match: Callable[[Flat], str | None]) -> None:
        self.match = match
        self.guarded: dict[Hashable, tuple[KnownCall, ...]] = {}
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

    def find(self, key: tuple[int, Hashable], flat: Flat) -> KnownCall:
        tensors = tensors_in(flat)
        if not guards.can_guard(list({id(tensor): tensor for tensor in tensors}.values())):
            return known_calls.unknown(self.match(flat))
        form = key, *[(tensor.shape, tensor.dtype, tensor.device, tensor.is_contiguous()) for tensor in tensors]
        name, known = self.remembered(form, flat), self.guarded.get(key, ())
        if len(known) == _GUARDS_PER_KEY or not guards.can_guard(tensors):
            return known_calls.unknown(name)
        guard = guards.layout_guard(tensors, [list(t.shape) for t in tensors], [list(t.stride()) for t in tensors])
        self.guarded[key] = (*known, found := (guard, name, [known_calls.NOTHING_EXPECTED]))
        return found


def forward_chooser(operator: Operator, named: Collection[int], match: Callable[[Flat], str | None]) -> Chooser:
    """`match`, with a memory. Of the slots that hold no tensor, it may read only those at the `named` positions."""
    module, memo = Module(operator.qualname), _Memo(match)
    operator.on_change(memo.clear)  # A plug-in may have brought a kernel that an entry names.
    slots = [f"_d_slot{index}" for index in range(len(operator.signature.slots))]
    parts = known_calls.sources(operator, module, slots, named)._asdict()
    lines = module.fill(_FIND, slots=", ".join(slots), guarded=memo.guarded.get, find=memo.find, **parts)
    find_known: Callable[..., KnownCall] = module.define("_d_find_known", lines)

    def choose(*flat: object) -> str | None:
        return find_known(*flat)[1]

    vars(choose)["find_known"] = find_known
    return choose


def backward_chooser(operator: Operator, match: Callable[[Flat], str | None]) -> Chooser:
    """For an op `<name>_backward`, whose string already describes the forward call."""
    memo = _Memo(match)
    operator.on_change(memo.clear)

    def choose(grads: list[Tensor], saved: list[Tensor], sizes: Sequence[int], outline: str) -> str | None:
        form = outline, *sizes, *[(grad.shape, grad.dtype, grad.device) for grad in grads[:1]]
        return memo.remembered(form, [grads, saved, sizes, outline])

    return choose
