"""Forward mode for one call."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .._dispatch import escape_detection
from .._errors import DeclopError, MissingRuleError
from .._lower.signature import fill, map_slots, pick, tensors_in
from .._markers import Tangents
from .._read.definition import Rule, Source
from .._torch import autograd, keys, transforms
from .._types.leaves import Nothing
from . import derived
from .attach_derivative import attach_derivative, raise_on_derivative
from .call_record import Record, TensorMeta
from .check_grads import Matcher, result_shaped
from .function import Gradients
from .plan import plan_for


def push(record: Record, outputs: Sequence[Tensor], tangents: Gradients) -> Gradients:
    """The outputs' tangents. The record holds tensors; its arguments are dual."""
    # A later write to a result also writes its tangent, which must therefore be nobody else's.
    return [
        torch.zeros_like(output) if tangent is None else tangent.to(output.dtype, copy=True)
        for output, tangent in zip(outputs, _find(record, outputs, tangents))
    ]


def _find(record: Record, outputs: Sequence[Tensor], tangents: Gradients) -> Gradients:
    operator = record.operator
    rule, skeleton = operator.definition.jvp, map_slots(TensorMeta.to, record.flat)
    if rule is None:
        return derived.Reference(operator, skeleton, derived.FORWARD).push(record.flat)
    primal = record.map(lambda tensor: autograd.unpack_dual(tensor)[0], Tensor)
    with keys.without_autocast():
        if rule.takes(Source.SAVED):
            with autograd.modes(False, False):
                primal.run_save()
        try:
            with escape_detection.watching() as watcher:
                found = _written(primal, rule, outputs, tangents)
        except Exception as error:
            if isinstance(error, DeclopError) or not escape_detection.leaves_torch(error):
                raise
            reason = f"jvp is not plain torch code ({escape_detection.summary(error)})"
            raise operator.missing(derived.FORWARD[0], reason, "Put the opaque work in an op, and call that") from error
    inputs = pick(primal.flat, operator.signature.differentiable) + tensors_in(tangents)
    outer = any(kind in ("Grad", "Jvp") for kind in transforms.kinds()[:-1])
    outer |= torch.is_grad_enabled() and any(transforms.innermost(tensor).requires_grad for tensor in inputs)
    if not (outer and (watcher.raw or primal.hidden_tensors(plan_for(operator, rule)) or primal.hides_numbers(rule))):
        return found
    # A level further out would not see how the tangents depend on the arguments.
    try:
        exact = derived.Reference(operator, skeleton, derived.HIGHER).push(record.flat)
    except MissingRuleError as error:
        message = str(error).replace("`backward`", "`jvp`")
        return raise_on_derivative(found, lambda: MissingRuleError(message), inputs)
    filled = [torch.zeros_like(value) if tangent is None else tangent for value, tangent in zip(found, exact)]
    return attach_derivative(found, lambda *same: same, filled)


def _written(record: Record, rule: Rule, outputs: Sequence[Tensor], tangents: Gradients) -> list[Tensor]:
    operator, signature = record.operator, record.operator.signature
    inputs = pick(record.flat, signature.differentiable)
    given = [torch.zeros_like(tensor) if tangent is None else tangent for tensor, tangent in zip(inputs, tangents)]
    flat = fill(record.flat, given, signature.differentiable)
    named = {argument.parameter.name: argument.rebuild(flat, gradient=True) for argument in signature.arguments}
    value = record.call(rule, Tangents(**named))

    refs = {id(output): TensorMeta.to(output) for output in outputs}
    shape = record.map(lambda tensor: refs.get(id(tensor)) or TensorMeta.to(tensor), Tensor)
    matcher = Matcher(operator.title, rule, "tangent", list(refs.values()))
    returned = signature.mutable[: len(signature.result.aliases)]
    written = [
        argument
        for argument in signature.arguments
        if matcher.wants(
            [shape.new[slot] for slot in argument.slots if slot in signature.mutable and slot not in returned]
        )
    ]
    if isinstance(signature.result.kind, Nothing):
        skeletons = tuple(argument.rebuild(shape.new, gradient=True) for argument in written)
        matcher.match("the written arguments", skeletons[0] if len(skeletons) == 1 else skeletons, value)
    elif written:
        raise operator.missing(
            derived.FORWARD[0],
            f"jvp gives the result's tangent, but not that of the new {written[0].parameter.name}",
            "Return that argument too, as a Mut[Tensor] in the result",
        )
    else:
        width = len(value) if type(value) is tuple else None
        matcher.match("the result", result_shaped(signature, shape.returns, shape.new, width), value)

    found = zip(outputs, matcher.found.values())
    return [torch.zeros_like(output) if tangent is None else tangent.to(output.dtype) for output, tangent in found]
