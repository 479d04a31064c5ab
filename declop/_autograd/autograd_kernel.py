"""What an op does at one level of autograd: plain autograd, or one `torch.func` transform.

It runs the op below that level, and then attaches the results to a node. An op that writes does so in place where
`in_place.py` allows. Elsewhere it runs on a copy, and `copy_` brings the new value back.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from .._compile import saved_before_write
from .._dispatch import backend_kernel, fast_path, first_calls, kernel_checks, mutation, subclasses, undeclared_writes
from .._dispatch.operator import Operator
from .._dtensor import sharding
from .._lower.signature import Flat, fill, map_distinct, map_slots, pick, tensors_in
from .._torch import autograd, callers, compilers, keys, memory, tracing, transforms
from . import derived, in_place, jvp, lost_numbers, overwritten_arguments, single_run
from .backward import Backward
from .call_record import CallRecord
from .first_outputs import FirstOutputs
from .function import function_for, with_room_for_tangent
from .plan import NodePlan, choose_rule, plan_for
from .rerun_checks import FirstRun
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


class _Sharing:
    """For returns that may share memory with the arguments, where a transform or a subclass wraps them anew."""

    def __init__(self, operator: Operator, level: AutogradLevel) -> None:
        self.operator, self.level = operator, level

    def lift(self, flat: Flat) -> Flat:
        return self.level.lift(flat)

    def run(self, flat: Flat, copied: Sequence[bool] = ()) -> tuple[Flat, Flat]:
        from . import transformed_views

        returns, new = self.level.run(flat, copied)
        if self.operator.signature.views:
            returns = transformed_views.at_this_level(self.operator, flat, returns)
        return transformed_views.with_known_residuals(self.operator, flat, returns), new


def at_autograd(operator: Operator, key_set: keys.KeySet, flat: Flat) -> Flat:
    if sharding.concerns(tensors_in(flat)) and (returns := sharding.at_autograd(operator, flat)) is not None:
        from . import transformed_views

        return transformed_views.at_this_level(operator, flat, returns) if operator.signature.views else returns
    level = PlainAutograd(operator, functools.partial(_below_autograd, operator, key_set & keys.after("Autograd")))
    return differentiate(
        operator, flat, level, autograd.in_dual_level() or fast_path.graphs_may_hold_tangents(operator)
    )


def _below_autograd(operator: Operator, key_set: keys.KeySet, flat: Flat) -> Flat:
    backend = None if key_set.has(_PYTHON) else fast_path.direct_backend(operator, key_set)
    if not operator.is_current:  # Another thread has redefined it. The dispatcher would mix the two definitions.
        backend = keys.plain_backend(key_set)
    if backend is not None and tensors_in(flat):
        if operator.signature.mutable:
            autograd.bump_versions(pick(flat, operator.signature.mutable))
        return backend_kernel.run(operator, backend, flat)
    with keys.below_autograd():
        if operator.signature.residuals and subclasses.among(flat):
            return callers.through_subclass(lambda: operator.redispatch(key_set, flat))
        return operator.redispatch(key_set, flat)


def differentiate(operator: Operator, given: Flat, level: AutogradLevel, maybe_dual: bool) -> Flat:
    signature = operator.signature
    flat = level.lift(given)
    may_share = signature.views or signature.residuals
    if (may_share and transforms.active()) or (signature.views and subclasses.among(flat)):
        level = _Sharing(operator, level)
    tensors = pick(flat, signature.differentiable + signature.mutable)
    active = {id(tensor) for tensor in tensors if tensor.requires_grad} if torch.is_grad_enabled() else set()
    is_reverse, is_dual = bool(active), False
    if maybe_dual and autograd.is_forward_enabled():
        with_tangents = {id(tensor) for tensor in tensors if autograd.has_tangent(tensor)}
        active, is_dual = active | with_tangents, bool(with_tangents)
        if is_dual and tracing.has_no_data(tensors):
            fast_path.note_traced_with_tangents(operator)
    if not active:
        if torch.is_grad_enabled() and first_calls.of(operator).may_hold_parameters:  # those may need gradients
            if not tracing.has_no_data(tensors) and single_run.skips_recompute(operator, flat):
                returns = single_run.run(operator, given, False)
                return level.run(flat)[0] if returns is None else returns
            kernel_checks.is_first_call(operator, flat, is_recorded=False)
        return level.run(flat)[0]

    rule = choose_rule(operator, keys.backend_of(tensors_in(flat))) if is_reverse else None
    plan, needs = plan_for(operator, rule), []
    if is_dual or plan.takes_needs:
        slots = ([slot for slot in argument.slots if slot in plan.inputs] for argument in signature.arguments)
        needs = [not active.isdisjoint(map(id, pick(flat, own))) for own in slots]
    if signature.needs is not None:  # a transform further in may have asked for more
        further_in, flat, given = flat[signature.needs] or needs, flat.copy(), given.copy()
        flat[signature.needs] = given[signature.needs] = [here or bool(there) for here, there in zip(needs, further_in)]

    if signature.mutable:
        kernel_checks.warn_of_cut_history(operator, flat, active)
    for tensor in pick(flat, plan.new):
        in_place.protect_saved(transforms.innermost(tensor))
    run_once = functools.partial(single_run.if_needed, plan, given, flat, needs, is_reverse, is_dual)
    if plan.outputs and (returns := lost_numbers.check_single_run(operator, given, run_once)) is not None:
        return returns
    return _record(plan, given, flat, level, needs, is_dual)


def _record(
    plan: NodePlan, given: Flat, flat: Flat, level: AutogradLevel, needs: Sequence[bool], is_dual: bool
) -> Flat:
    operator, before, copied = plan.operator, flat, list[bool]()
    is_first_call = kernel_checks.is_first_call(operator, flat, is_recorded=True)
    direct: _DirectWrites | None = None
    if operator.signature.mutable:
        copied = mutation.tracked(operator, flat, is_dual)
        tracked = [tensor for tensor, flag in zip(pick(flat, plan.new), copied) if flag]
        if tracked and not operator.definition.options.mutates:
            in_place.refuse_forbidden(operator, flat, tracked)
        if tracked and in_place.why_copied(plan, flat, tracked, is_dual) is None:
            direct = _DirectWrites(plan, flat, copied)
        flat = mutation.apart_from_writes(operator, flat, plan.tensor_arguments if is_dual else plan.saved_or_read)
        if is_dual:  # a snapshot would have no tangent
            before = map_slots(torch.clone, flat, plan.new)
        else:
            before = map_slots(saved_before_write.snapshot, flat, plan.read_before_write)
    with undeclared_writes.watching(operator, flat) if is_first_call else contextlib.nullcontext():
        returns, new = direct.run(level, flat, before) if direct else level.run(flat, copied)
    if operator.signature.views and not transforms.active():
        returns = _with_safe_views(operator, flat, returns, is_dual)
    own = [at for at in operator.signature.differentiable_returns if at not in operator.signature.views]
    if operator.signature.handles and not transforms.active():
        # An Opaque residual that held the very result would keep its own node alive.
        returns = map_slots(torch.Tensor.detach, returns, own)
    if is_dual:
        returns = map_slots(with_room_for_tangent, returns, own)
    if plan.constants:
        may_be_followed = is_dual or transforms.active()  # perhaps only by a transform further out
        before = map_distinct(lambda t: t.detach() if t.requires_grad or may_be_followed else t, before, plan.constants)
    inputs, outputs = pick(before, plan.inputs), derived.outputs_of(operator, returns, new)
    if outputs:
        call, is_transformed = CallRecord.of(plan, before, new, returns, needs), transforms.active()
        call.is_first_call = is_first_call
        if first_calls.compares_reruns(operator, is_first_call) and FirstRun.can_check(before, outputs):
            call.first_run = FirstRun(operator, before, outputs, is_first_call)
        # Each extra output would need a tangent, or a wrapper of each transform.
        record, saved, extra = save_call(call, () if is_dual or is_transformed else outputs)
        if (is_dual or is_transformed) and record.takes_untracked:
            saved = with_anchors(record, saved, inputs)
        if plan.rule is None or plan.rule.derived_slots:
            arguments = pick(before, plan.tensor_arguments)
            record.first_outputs = FirstOutputs.of(operator, outputs, arguments, may_wait=is_first_call)
        backward = Backward(record, is_transformed)
        backward.watched = overwritten_arguments.watch(saved) if plan.rule is None else ()
        forward_mode = jvp.ForwardMode(call, outputs)
        declare = direct.declare if direct else None
        function_for(operator).attach(inputs, outputs + extra, saved, backward, forward_mode, declare)
        if forward_mode.constants:
            returns = forward_mode.without_zero_tangents(returns, own)
    if direct:
        direct.finish()
    elif plan.new:
        mutation.write_back(operator, given, new, copied)
    return returns


class _DirectWrites:
    """The steps of `in_place.py`, for the `Mut` tensors of one call that autograd tracks."""

    def __init__(self, plan: NodePlan, flat: Flat, is_tracked: Sequence[bool]) -> None:
        self.plan, self.mutable, self.is_tracked = plan, plan.operator.signature.updated, is_tracked
        self.tensors = pick(flat, self.mutable)
        self.pairs: list[tuple[torch.Tensor, torch.Tensor]] = []
        """Each tracked tensor, and the output of the node that stands for its new value."""

    def run(self, level: AutogradLevel, flat: Flat, before: Flat) -> tuple[Flat, Flat]:
        new = [in_place.begin(tensor) if flag else tensor for tensor, flag in zip(self.tensors, self.is_tracked)]
        returns = level.run(fill(flat, new, self.mutable))[0]
        inputs = set(map(id, pick(before, self.plan.inputs)))
        for index, tensor in enumerate(self.tensors):
            if self.is_tracked[index]:
                if id(tensor) in inputs:
                    new[index] = in_place.as_output(tensor, new[index])
                self.pairs.append((tensor, new[index]))
        return returns, fill(flat, new, self.mutable)

    def declare(self, ctx: Any) -> None:
        for tensor, output in self.pairs:
            in_place.declare(ctx, tensor, output, self.plan.saves_new_values)

    def finish(self) -> None:
        for tensor, output in self.pairs:
            in_place.finish(tensor, output)


def _with_safe_views(operator: Operator, flat: Flat, returns: Flat, is_dual: bool) -> Flat:
    """Copy the `View` results whose derivative torch would replace by that of a plain view.

    Forward mode takes the tangent of a view from its base. AOTAutograd takes a graph's output again from its base, if
    it is a further view of this result. Inductor drops the copy unless it is an output.
    """
    from . import copied_views

    def safe(view: torch.Tensor) -> torch.Tensor:
        is_traced = any(map(compilers.is_functional, memory.parts(view)))
        return copied_views.copy(operator, flat, view) if is_dual or is_traced else view

    signature = operator.signature
    positions = [position for position in signature.views if position in signature.differentiable_returns]
    with autograd.modes(False, False):
        return map_slots(safe, returns, positions)


def with_anchors(record: CallRecord, saved: list[torch.Tensor], inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """In place of extra outputs, save the sum of each input. The input itself may be large, or be written to later."""
    if not record.plan.needs_extra_outputs(record.saves_all_arguments()):
        return saved
    anchors = [tensor.sum() for tensor in inputs if autograd.is_inexact(tensor)]
    count = len(record.metas(record.plan.saved))
    record.anchors = tuple(range(count, count + len(anchors)))
    return [*saved[:count], *anchors, *saved[count:]]
