"""What an op does at one level of autograd: plain autograd, or one `torch.func` transform.

It runs the op below that level, and then attaches the results to a node. An op that writes runs on a copy, and `copy_`
brings the new value back, so that views and several results behave as they do for any in-place op.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Protocol

import torch

from .._dispatch import backend_kernel, fast_path, kernels, mutation
from .._dispatch.operator import Operator, cached_per_operator
from .._dtensor import sharding
from .._lower.signature import Flat, map_slots, pick, tensors_in
from .._torch import autograd, keys, tracing, transforms
from . import derived, impure_autograd
from .backward import Backward
from .call_record import CallRecord
from .function import AutogradFunction
from .jvp import jvp
from .plan import NodePlan, choose_rule, plan_for
from .saved_tensors import save_call

_PYTHON = keys.parse("Python")


class AutogradLevel(Protocol):
    def lift(self, flat: Flat) -> Flat:
        """The arguments as tensors of this level."""

    def run(self, flat: Flat, copied: Sequence[bool] = ()) -> tuple[Flat, Flat]:
        """Run the op beneath this level, on copies of the `Mut` tensors so flagged. Gives returns and new arguments."""


class PlainAutograd:
    def __init__(self, operator: Operator, below: Callable[[Flat], Flat]) -> None:
        self.operator, self.below = operator, below

    def lift(self, flat: Flat) -> Flat:
        return flat

    def run(self, flat: Flat, copied: Sequence[bool] = ()) -> tuple[Flat, Flat]:
        with autograd.modes(False, False):
            flat = mutation.with_copies(self.operator, flat, copied)
            return self.below(flat), flat


def at_autograd(operator: Operator, key_set: keys.KeySet, flat: Flat) -> Flat:
    if key_set.has(_PYTHON) and (returns := sharding.at_autograd(operator, flat)) is not None:
        return returns
    level = PlainAutograd(operator, functools.partial(_below_autograd, operator, key_set & keys.after("Autograd")))
    return differentiate(
        operator, flat, level, autograd.in_dual_level() or fast_path.graphs_may_hold_tangents(operator)
    )


def _below_autograd(operator: Operator, key_set: keys.KeySet, flat: Flat) -> Flat:
    backend = fast_path.direct_backend(operator, key_set)
    if backend is not None and tensors_in(flat):
        if operator.signature.mutable:
            autograd.bump_versions(pick(flat, operator.signature.mutable))
        return backend_kernel.run(operator, backend, flat)
    with keys.below_autograd():
        return operator.redispatch(key_set, flat)


def differentiate(operator: Operator, given: Flat, level: AutogradLevel, maybe_dual: bool) -> Flat:
    signature, definition = operator.signature, operator.definition
    flat = level.lift(given)
    tensors = pick(flat, signature.differentiable + signature.mutable)
    active = {id(tensor) for tensor in tensors if tensor.requires_grad} if torch.is_grad_enabled() else set()
    is_reverse, is_dual = bool(active), False
    if maybe_dual and autograd.is_forward_enabled():
        with_tangents = {id(tensor) for tensor in tensors if autograd.has_tangent(tensor)}
        active, is_dual = active | with_tangents, bool(with_tangents)
        if is_dual and tracing.has_no_data(tensors):
            fast_path.note_traced_with_tangents(operator)
    if not active:
        return level.run(flat)[0]

    rule = choose_rule(operator, keys.backend_of(tensors_in(flat))) if is_reverse else None
    plan, needs = plan_for(operator, rule), []
    if is_dual or plan.takes_needs:
        slots = ([slot for slot in argument.slots if slot in plan.inputs] for argument in signature.arguments)
        needs = [not active.isdisjoint(map(id, pick(flat, own))) for own in slots]
    if signature.needs is not None:  # a transform further in may have asked for more
        further_in, flat, given = flat[signature.needs] or needs, flat.copy(), given.copy()
        flat[signature.needs] = given[signature.needs] = [here or bool(there) for here, there in zip(needs, further_in)]

    # torch cannot attach a Python node to a strided nested tensor.
    is_nested = any(tensor.is_nested and tensor.layout is torch.strided for tensor in tensors)
    if plan.outputs and (definition.is_random or definition.options.effects or is_nested):
        has_written_rule = rule or (is_dual and definition.jvp) or definition.options.surrogate
        if (
            definition.has_body
            and not has_written_rule
            and (returns := _run_once(operator, given, is_dual)) is not None
        ):
            return returns
        if is_nested:
            what = "cannot be differentiated on a strided nested tensor"
            raise operator.missing(what, "torch cannot attach a rule to one", "Use layout=torch.jagged")
    return _record(plan, given, flat, level, needs, is_dual)


def _run_once(operator: Operator, flat: Flat, is_dual: bool) -> Flat | None:
    """For an op that must not run twice, and has no written rule. None if autograd cannot follow its `forward`."""
    from . import effects_tape

    definition, tensors = operator.definition, tensors_in(flat)
    if not tracing.has_no_data(tensors):
        has_kernel = kernels.candidates(operator, keys.backend_of(tensors))
        if has_kernel and definition.is_random and autograd.may_be_replaying() and not transforms.active():
            return impure_autograd.replay_for_checkpoint(operator, flat)
        return impure_autograd.run_under_autograd(operator, flat)
    if not definition.options.effects or tensors[0].is_meta:
        return impure_autograd.run_under_autograd(operator, flat)
    if is_dual or transforms.active() or not effects_tape.can_tape(operator):
        return None
    return effects_tape.run(operator, flat, _function(operator))


def _record(
    plan: NodePlan, given: Flat, flat: Flat, level: AutogradLevel, needs: Sequence[bool], is_dual: bool
) -> Flat:
    operator, before = plan.operator, flat
    copied = mutation.to_copy(operator, flat, is_dual) if plan.new else ()
    if plan.new:
        before = map_slots(torch.clone, flat, plan.new if is_dual else plan.read_before_write)
    returns, new = level.run(flat, copied)
    if plan.constants:
        before = map_slots(lambda t: t.detach() if t.requires_grad or is_dual else t, before, plan.constants)
    inputs, outputs = pick(before, plan.inputs), derived.outputs_of(operator, returns, new)
    if outputs:
        call, is_transformed = CallRecord.of(plan, before, new, returns, needs), transforms.active()
        # Each extra output would need a tangent, or a wrapper of each transform.
        record, saved, extra = save_call(call, () if is_dual or is_transformed else outputs)
        if (is_dual or is_transformed) and record.takes_untracked:
            saved = _with_anchors(record, saved, inputs)
        backward = Backward(record, is_transformed)
        _function(operator).attach(inputs, outputs + extra, saved, backward, functools.partial(jvp, call, outputs))
    if plan.new:
        mutation.write_back(operator, given, new, copied)
    return returns


def _with_anchors(record: CallRecord, saved: list[torch.Tensor], inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """In place of extra outputs, save the sum of each input. The input itself may be large, or be written to later."""
    if not record.plan.needs_extra_outputs(record.saves_all_arguments()):
        return saved
    anchors, count = (
        [tensor.sum() for tensor in inputs if autograd.is_inexact(tensor)],
        len(record.metas(record.plan.saved)),
    )
    record.anchors = tuple(range(count, count + len(anchors)))
    return [*saved[:count], *anchors, *saved[count:]]


@cached_per_operator
def _function(operator: Operator) -> AutogradFunction:
    return AutogradFunction(operator.title)
