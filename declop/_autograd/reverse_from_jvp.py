"""The gradients of an op that has a written `jvp`, and no `backward`.

A written derivative is the op's derivative in both modes. `jvp` is linear in its tangents, so its vjp with respect to
those gives the gradients. Where it is opaque, even in part, the derivative of `forward` stands in if the two agree.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._dispatch import escape_detection, mutation, numerics, synchronization
from .._dispatch.operator import Operator, cached_per_operator
from .._errors import MissingRuleError
from .._lower.signature import fill, map_slots, tensors_in
from .._read.definition import Rule, Source
from .._torch import tracing
from . import agreement, deferred, derived, transposition, written_jvp
from .call_record import CallRecord, TensorMeta
from .function import Gradients, TensorFunction, may_differentiate, vjp
from .plan import plan_for
from .saved_tensors import save_call


def gradients(
    record: CallRecord, saved: Sequence[Tensor], grads: Gradients, from_forward: Callable[[], Gradients]
) -> Gradients:
    operator, rule = record.operator, record.operator.definition.jvp
    assert rule is not None
    arguments, plan = derived.saved_arguments(record, saved, derived.REVERSE), plan_for(operator, rule)
    if operator.python_call or (plan.grads_ignored and operator.signature.result.kind.columns):
        return from_forward()  # jvp says nothing of closed-over tensors, or of a write beside a result
    flat = new = fill(record.flat, arguments, plan.tensor_arguments, TensorMeta)
    returns = map_slots(TensorMeta.zeros, record.returns, operator.signature.differentiable_returns, TensorMeta)
    if any(want.source not in (Source.ARGUMENT, Source.NEEDS, Source.SHAPES) for want in rule.parameters):
        new = map_slots(torch.clone, flat, plan.new)
        returns = operator.call(mutation.with_new_scratch(operator, new))
    own, tensors, _ = save_call(CallRecord.of(plan, flat, new, returns, record.needs), ())
    for meta, original in zip(own.metas(plan.inputs), record.metas(plan.inputs)):
        meta.requires_grad = original.requires_grad
    if not (own.takes_untracked and may_differentiate([*arguments, *(grad for grad in grads if grad is not None)])):
        with contextlib.suppress(MissingRuleError), derived.explaining(operator, derived.REVERSE):
            zeros = [meta.zeros() for meta in own.wanted()]
            function = _as_function(own, rule, tensors, is_tested=_test(own, rule, tensors))
            return vjp(function, zeros, [True] * len(zeros), grads)
    filled = [meta.zeros() if grad is None else grad for meta, grad in zip(record.wanted(), from_forward())]
    return deferred.plus_each(filled, agreement.check_forward(own, tensors, arguments, derived.REVERSE))


def _refusal(operator: Operator) -> MissingRuleError:
    return derived.REVERSE.error(operator, "jvp cannot be transposed")


def _as_function(record: CallRecord, rule: Rule, saved: Sequence[Tensor], is_tested: bool) -> TensorFunction:
    """From the tangents of the wanted inputs to those of the outputs. Only a test tells unused ones from lost ones."""

    def function(*given: Tensor) -> list[Tensor]:
        remaining = iter(given)
        inputs = record.metas(record.plan.inputs)
        tangents = [next(remaining) if meta.requires_grad else meta.zeros() for meta in inputs]
        with escape_detection.watching() as mode:
            found = written_jvp.run(record, rule, saved, tangents)
        if mode.value_escape or not (is_tested or any(tangent.requires_grad for tangent in tensors_in(found))):
            raise _refusal(record.operator)
        return [meta.zeros() if tangent is None else tangent for meta, tangent in zip(record.outputs(), found)]

    return function


@cached_per_operator
def _known_linear(operator: Operator) -> set[tuple[bool, ...]]:
    """For which wanted gradients `jvp` needs no more tests."""
    return set()


def _test(record: CallRecord, rule: Rule, saved: Sequence[Tensor]) -> bool:
    """Raise unless `jvp` is linear in a way that autograd sees. False where there is no data to test that on."""
    operator, wanted = record.operator, tuple(meta.requires_grad for meta in record.metas(record.plan.inputs))
    if wanted in _known_linear(operator):
        return True
    with agreement.outside_transforms(saved) as tensors:
        size = agreement.probe_size(operator, rule.function)
        probes = [size * numerics.probe(meta, index) for index, meta in enumerate(record.wanted())]
        if tracing.has_no_data([*probes, *tensors]) or not synchronization.is_allowed(probes):
            return False
        function = _as_function(record, rule, tensors, is_tested=True)
        is_not_linear = transposition.is_not_linear(record, function, probes, size)[1]
        if synchronization.ask(operator, is_not_linear, _refusal(operator), wanted):
            raise _refusal(operator)
        if not synchronization.is_free(probes) or numerics.norm(function(*probes)) > 0:  # A zero shows nothing.
            _known_linear(operator).add(wanted)
    return True
