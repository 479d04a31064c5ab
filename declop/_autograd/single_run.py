"""Calls whose `forward` runs once, under autograd, in place of a node that would run it again.

That is so with `recompute=False`; for an op that draws or has effects, which must not run twice; and on strided nested
tensors, to which torch cannot attach a Python node. A written rule always comes first.

This module decides how such a call runs: `plain_code` just calls `forward`, `impure_autograd` also watches that
autograd follows it, and `effects_tape` puts it into a graph as one opaque op.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence

import torch

from .._compile import saved_before_write
from .._dispatch import escape_detection, first_calls, kernel_checks, kernels
from .._dispatch.operator import Operator
from .._lower.signature import Flat, pick, tensors_in
from .._torch import autograd, keys, tracing, transforms
from . import derived, impure_autograd, jvp, plain_code
from .call_record import CallRecord
from .plan import NodePlan, choose_rule


def skips_recompute(operator: Operator, flat: Flat) -> bool:
    return not operator.definition.options.recompute and could_skip_recompute(operator, flat)


def could_skip_recompute(operator: Operator, flat: Flat) -> bool:
    """Whether `recompute=False` would apply: `forward` is the kernel, and no derivative is written."""
    definition = operator.definition
    if not definition.has_body or definition.has_written_derivative:
        return False
    backend = kernels.backend_for(operator, flat)
    return not operator.is_foreign(backend, *keys.COMPOSITES) and kernels.choose(operator, backend, flat) is None


def if_needed(
    plan: NodePlan, given: Flat, flat: Flat, needs: Sequence[bool], is_reverse: bool, is_dual: bool
) -> Flat | None:
    """The returns of a call that needs derivatives. None if it is to get a node."""
    operator, definition, tensors = plan.operator, plan.operator.definition, pick(flat, [*plan.inputs, *plan.new])
    is_nested = any(tensor.is_nested and tensor.layout is torch.strided for tensor in tensors)
    if not (definition.is_random or definition.options.effects or is_nested or skips_recompute(operator, flat)):
        return None
    backward_kernel = None if is_reverse else choose_rule(operator, keys.backend_of(tensors))
    has_written_rule = (
        plan.rule or definition.backward or (is_dual and definition.jvp) or (backward_kernel and plan.new)
    )
    if definition.has_body and not (has_written_rule or definition.options.surrogate):
        returns = run(operator, given, is_dual)
        if returns is not None and backward_kernel is not None:
            return jvp.check_single_run(CallRecord.of(plan, flat, flat, returns, needs), backward_kernel)
        if returns is not None:
            return returns
    if is_nested:
        what = "cannot be differentiated on a strided nested tensor"
        raise operator.missing(what, "torch cannot attach a rule to one", "Use layout=torch.jagged")
    return None


_untraceable: weakref.WeakSet[Operator] = weakref.WeakSet()
"""Ops whose `forward` has failed to trace. A compiler traces a call several times, and must find the same ops."""


def _without_recompute(operator: Operator, flat: Flat) -> Flat | None:
    # Now and then, see that no argument goes past autograd. Compiled code inside would compile again for that.
    is_checked = first_calls.of(operator).is_next_check() and not transforms.active()
    if is_checked and not kernel_checks.mentioned_in_call(operator, flat).has_compiled_code():
        return impure_autograd.run_under_autograd(operator, flat)
    return plain_code.run(operator, flat)


def _traced_without_recompute(operator: Operator, flat: Flat, is_dual: bool) -> Flat:
    """A `forward` that cannot be traced, or that may update a module's buffers, runs inside one opaque op."""
    from . import effects_tape

    with tracing.real_tensors():
        mentioned = kernel_checks.mentioned_in_call(operator, flat)
        for parameter in mentioned.parameters():
            kernel_checks.warn_of_free_parameter(operator, operator.definition.forward, parameter)
    modules = [value for value in mentioned.objects.values() if issubclass(type(value), torch.nn.Module)]
    can_tape = effects_tape.can_tape(operator) and not (is_dual or transforms.active())
    if can_tape and (operator in _untraceable or any(any(True for _ in module.buffers()) for module in modules)):
        return effects_tape.run(operator, flat)
    try:
        with escape_detection.StaticShapeMode():
            if (returns := plain_code.run(operator, flat)) is not None:
                return returns
    except Exception as error:
        if not escape_detection.is_untraceable(error):
            raise
    _untraceable.add(operator)
    if not can_tape or tracing.records_ops():
        raise derived.REVERSE.error(operator, "forward cannot be traced, and recompute=False forbids a second run")
    return effects_tape.run(operator, flat)


def run(operator: Operator, flat: Flat, is_dual: bool) -> Flat | None:
    """None if autograd cannot follow `forward`."""
    for tensor in pick(flat, operator.signature.updated):
        saved_before_write.hide_origin(tensor)
    definition, tensors = operator.definition, tensors_in(flat)
    if definition.is_pure and not definition.options.recompute:
        is_traced = tracing.has_no_data(tensors) and not tensors[0].is_meta
        return _traced_without_recompute(operator, flat, is_dual) if is_traced else _without_recompute(operator, flat)
    if not tracing.has_no_data(tensors):
        has_kernel = kernels.candidates(operator, keys.backend_of(tensors))
        if has_kernel and definition.is_random and autograd.may_be_replaying() and not transforms.active():
            return impure_autograd.replay_for_checkpoint(operator, flat)
        return impure_autograd.run_under_autograd(operator, flat)
    if not definition.options.effects or tensors[0].is_meta:
        return impure_autograd.run_under_autograd(operator, flat)
    from . import effects_tape

    if is_dual or transforms.active() or not effects_tape.can_tape(operator):
        return None
    return effects_tape.run(operator, flat)
