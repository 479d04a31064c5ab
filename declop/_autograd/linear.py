"""`linear="x"`: derivatives that are further calls of the op and of its `backward`, so both may be opaque.

Write the op as `A(w) x`, where `w` is all its other arguments. Then the gradient of `x` is the adjoint `A(w)ᴴ g`, and:

- the tangent along `x` is the op, called on the tangent;
- the tangent of `A(w)ᴴ g` along `g` is `backward`, called on the tangent;
- `<u, A(w)ᴴ g>` equals `<A(w) u, g>`. So a double backward differentiates a call of the op on `u`, for `g` and for `w`.

The inner products are real, so this holds for complex numbers, and for maps such as `rfft` that are linear only over
the reals. Linearity gives no tangent along `w`, and no derivative of the gradient of `w`. Those come from where they
would without the keyword, or raise.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from .._dispatch import mutation
from .._dispatch.operator import Operator
from .._errors import MissingRuleError
from .._lower.signature import Flat, fill, map_slots, pick, tensors_in
from .._read.definition import Rule
from .._torch import autograd, keys
from . import derived
from .attach_derivative import LinearMap, attach_derivative
from .call_record import CallRecord, TensorMeta
from .function import Gradients, TensorFunction
from .plan import linear_slots

_Replay: TypeAlias = Callable[[CallRecord, Sequence[Tensor], Gradients], Gradients]


def _call(operator: Operator, flat: Flat) -> list[Tensor]:
    """The outputs of one more call, which has workspaces and `needs` of its own."""
    flat = mutation.with_new_scratch(operator, flat)
    if operator.signature.needs is not None:
        flat[operator.signature.needs] = []
    with keys.without_autocast():
        return derived.outputs_of(operator, operator.call(flat), flat)


def jvp(call: CallRecord, tangents: Gradients) -> Gradients | None:
    """The outputs' tangents, given those of the inputs. None if another argument than the linear one has any."""
    slots, inputs = linear_slots(call.operator), call.plan.inputs
    indices = fill(call.flat, range(len(tangents)), inputs)
    own = pick(indices, slots, int)
    if sum(tangents[index] is not None for index in own) < len(tensors_in(tangents)):
        return None
    flat = map_slots(lambda tensor: autograd.unpack_dual(tensor)[0], call.flat, inputs)
    pairs = zip(pick(flat, slots), (tangents[index] for index in own))
    directions = [
        torch.zeros_like(primal) if tangent is None else tangent.to(primal.dtype) for primal, tangent in pairs
    ]
    return _call(call.operator, fill(flat, directions, slots))


def _linear_metas(record: CallRecord) -> list[TensorMeta]:
    return record.metas(linear_slots(record.operator))


def _other_metas(record: CallRecord) -> list[TensorMeta]:
    linear = set(_linear_metas(record))
    return [meta for meta in record.metas(record.plan.tensor_arguments) if meta not in linear]


def can_attach(record: CallRecord) -> bool:
    """Whether the linear argument wants a gradient, and the op can be called again."""
    is_wanted = any(meta.requires_grad for meta in _linear_metas(record))
    return is_wanted and all(meta.saved_index is not None for meta in _other_metas(record))


def attach(
    record: CallRecord,
    saved: Sequence[Tensor],
    grads: Gradients,
    values: Sequence[Tensor],
    otherwise: TensorFunction,
    replay: _Replay,
) -> list[Tensor]:
    """The gradients `values`, made differentiable.

    `otherwise` is what they would get their derivatives from without the keyword: a function of the saved tensors and
    of the gradients that came. `replay` runs a backward pass.
    """
    present, linear = tensors_in(grads), set(_linear_metas(record))
    own = [index for index, meta in enumerate(record.wanted()) if meta in linear]
    rest = [index for index, meta in enumerate(record.wanted()) if meta not in linear]
    adjoint = _Adjoint(record, [grad is not None for grad in grads], len(saved), replay)

    def part(indices: Sequence[int], *tensors: Tensor) -> list[Tensor]:
        found = otherwise(*tensors)
        return [found[index] for index in indices]

    def own_part(*tensors: Tensor) -> list[Tensor]:
        came, _, given = adjoint.split(tensors)
        return part(own, *given, *came)

    others = [saved[meta.saved_index] for meta in adjoint.others if meta.saved_index is not None]
    linear_map = LinearMap(len(present), len(others), adjoint.apply, adjoint.paired)
    found = [*attach_derivative([values[index] for index in own], own_part, [*present, *others, *saved], linear_map)]
    if rest:
        found += attach_derivative([values[i] for i in rest], lambda *given: part(rest, *given), [*saved, *present])
    by_index = dict(zip(own + rest, found))
    return [by_index[index] for index in range(len(values))]


class _Adjoint:
    """The gradient of the linear argument, as a function of the gradients that came, the other tensor arguments and
    the saved tensors. The saved ones are there to run the rule: through them, the gradient depends on nothing more."""

    def __init__(self, record: CallRecord, came: Sequence[bool], saved_count: int, replay: _Replay) -> None:
        self.record, self.came, self.saved_count, self.replay = record.map(copy.copy), came, saved_count, replay
        self.others = _other_metas(self.record)
        for meta in self.others:
            meta.requires_grad = False
        if record.needs:
            self.record.needs = self.record.needs_from_metas()

    def split(self, tensors: Sequence[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor], Sequence[Tensor]]:
        first = sum(self.came)
        second = first + len(self.others)
        return tensors[:first], tensors[first:second], tensors[second : second + self.saved_count]

    def apply(self, *tensors: Tensor) -> list[Tensor]:
        present, _, saved = self.split(tensors)
        remaining, record = iter(present), self.record
        found = self.replay(record, saved, [next(remaining) if flag else None for flag in self.came])
        pairs = zip(record.metas(record.plan.inputs), found)
        return [meta.zeros() if grad is None else grad.to(meta.dtype) for meta, grad in pairs if meta.requires_grad]

    def paired(self, *tensors: Tensor) -> list[Tensor]:
        present, others, _ = self.split(tensors)
        record, wanted = self.record, self.record.wanted()
        given = dict(zip([*self.others, *wanted], [*others, *tensors[-len(wanted) :]]))

        def argument(meta: TensorMeta) -> Tensor:
            return given[meta] if meta in given else meta.zeros()

        outputs = _call(record.operator, map_slots(argument, record.flat, record.plan.tensor_arguments, TensorMeta))
        used = [output for output, flag in zip(outputs, self.came) if flag]
        return [grad.conj() * output for grad, output in zip(present, used)]


def limit(operator: Operator) -> str:
    """For an error, what the keyword does not give."""
    name = operator.definition.options.linear
    return f"linear={name!r} gives no derivative of another argument's gradient, and no tangent along one"


def unsaved_error(record: CallRecord, rule: Rule) -> MissingRuleError | None:
    """The error for a higher derivative, if the op could be called again but for arguments that were not saved."""
    operator, unsaved = record.operator, {meta for meta in _other_metas(record) if meta.saved_index is None}
    names = [each.parameter.name for each in operator.signature.arguments if unsaved & {*record.metas(each.slots)}]
    if not names:
        return None
    reason = f"linear= would call the op again, but {rule.name} does not name {' or '.join(names)}"
    return operator.missing(derived.HIGHER.what, reason, f"Add {', '.join(names)} to the parameters of {rule.name}")
