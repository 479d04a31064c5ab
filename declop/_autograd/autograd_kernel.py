"""What an op does at one level of autograd: plain autograd, or one `torch.func` transform."""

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
from . import derived, effects_tape, impure_autograd, jvp
from .backward import choose_rule
from .call_record import Record
from .function import Node
from .plan import Plan, plan_for
from .saved_tensors import keep


class Level(Protocol):
    def lift(self, flat: Flat) -> Flat:
        """The arguments as tensors of this level."""

    def run(self, flat: Flat, copied: Sequence[bool] = ()) -> tuple[Flat, Flat]:
        """Run the op beneath this level, on copies of the `Mut` tensors so flagged. Gives returns and new arguments."""


class Plain:
    def __init__(self, operator: Operator, below: Callable[[Flat], Flat]) -> None:
        self.operator, self.below = operator, below

    def lift(self, flat: Flat) -> Flat:
        return flat

    def run(self, flat: Flat, copied: Sequence[bool] = ()) -> tuple[Flat, Flat]:
        with autograd.modes(False, False):
            flat = mutation.with_copies(self.operator, flat, copied)
            return self.below(flat), flat


_PYTHON = keys.parse("Python")


def at_autograd(operator: Operator, key_set: keys.KeySet, flat: Flat) -> Flat:
    if key_set.has(_PYTHON) and (returns := sharding.at_autograd(operator, flat)) is not None:
        return returns
    level = Plain(operator, functools.partial(_below_autograd, operator, key_set))
    return differentiate(
        operator, flat, level, autograd.in_dual_level() or fast_path.graphs_may_hold_tangents(operator)
    )


def _below_autograd(operator: Operator, key_set: keys.KeySet, flat: Flat) -> Flat:
    """The rest of the dispatcher's way. Where only declop's own rules lie on it, they are called directly."""
    below = key_set & keys.after("Autograd")
    backend = fast_path.direct_backend(operator, below)
    if backend is not None and tensors_in(flat):
        if operator.signature.mutable:
            autograd.bump_versions(pick(flat, operator.signature.mutable))
        return backend_kernel.run(operator, backend, flat)
    with keys.below_autograd():
        return operator.redispatch(below, flat)


def differentiate(operator: Operator, given: Flat, level: Level, maybe_dual: bool) -> Flat:
    signature, definition = operator.signature, operator.definition
    flat = level.lift(given)
    tensors = pick(flat, signature.differentiable + signature.mutable)
    active = {id(tensor) for tensor in tensors if tensor.requires_grad} if torch.is_grad_enabled() else set()
    reverse, dual = bool(active), False
    if maybe_dual and autograd.is_forward_enabled():
        moving = {id(tensor) for tensor in tensors if autograd.has_tangent(tensor)}
        active, dual = active | moving, bool(moving)
        if dual and tracing.has_no_data(tensors):
            fast_path.note_traced_with_tangents(operator)
    if not active:
        return level.run(flat)[0]

    rule = (
        choose_rule(operator, keys.backend_of(tensors_in(flat))) if definition.backward_kernels else definition.backward
    )
    plan, needs = plan_for(operator, rule if reverse else None), []
    if dual or plan.takes_needs:
        needs = [not active.isdisjoint(map(id, pick(flat, slots))) for slots in plan.by_argument]
    if signature.needs is not None:
        outer = flat[signature.needs] or needs
        flat = flat.copy()
        flat[signature.needs] = [here or bool(there) for here, there in zip(needs, outer)]

    rule = choose_rule(operator, keys.backend_of(tensors_in(flat)))
    # torch cannot attach a Python node to a strided nested tensor.
    is_nested = any(tensor.is_nested and tensor.layout is torch.strided for tensor in tensors)
    if plan.runs_once or is_nested:
        written_serve = (rule or not reverse) and (definition.jvp or not dual)
        would_bypass = (reverse and rule) or (dual and definition.jvp) or definition.options.surrogate
        has_outputs = signature.differentiable_returns or set(signature.mutable) & set(signature.differentiable)
        if definition.has_body and has_outputs and not (written_serve or would_bypass):
            arguments = list(given)
            if signature.needs is not None:
                arguments[signature.needs] = flat[signature.needs]
            returns = _run_once(operator, arguments, dual)
            if returns is not None:
                return returns
        if is_nested and has_outputs:
            what = "cannot be differentiated on a strided nested tensor"
            raise operator.missing(what, "torch cannot attach a rule to one", "Use layout=torch.jagged")
    return _record(operator, given, flat, level, plan, needs, dual)


def _run_once(operator: Operator, flat: Flat, is_dual: bool) -> Flat | None:
    definition, tensors = operator.definition, tensors_in(flat)
    if not tracing.has_no_data(tensors):
        has_kernel = kernels.candidates(operator, keys.backend_of(tensors))
        if has_kernel and definition.is_random and autograd.may_be_replaying() and not transforms.active():
            return impure_autograd.replaying(operator, flat)
        return impure_autograd.under_autograd(operator, flat)
    if not definition.options.effects or tensors[0].is_meta:
        return impure_autograd.under_autograd(operator, flat)
    if is_dual or transforms.active() or not effects_tape.can_tape(operator):
        return None
    return effects_tape.run(operator, flat, _node(operator))


def _record(
    operator: Operator, given: Flat, flat: Flat, level: Level, plan: Plan, needs: Sequence[bool], is_dual: bool
) -> Flat:
    signature, before = operator.signature, flat
    mutable = signature.mutable
    copied = mutation.to_copy(operator, flat, is_dual) if mutable else ()
    if mutable and (is_dual or plan.old):
        before = map_slots(torch.clone, flat, mutable if is_dual else plan.old)
    returns, written = level.run(flat, copied)
    if plan.constants:
        before = map_slots(lambda t: t.detach() if t.requires_grad or is_dual else t, before, plan.constants)
    new = before.copy() if mutable else before
    for slot in mutable:
        new[slot] = written[slot]
    inputs, outputs = pick(before, signature.differentiable), derived.outputs_of(operator, returns, new)
    if outputs:
        live = Record(operator, before, new, returns, needs)
        backward, kept, hidden = keep(live, plan, inputs, outputs, not (is_dual or transforms.active()))
        node = _node(operator)
        node.tie(inputs, outputs + hidden, kept, backward, functools.partial(jvp.push, live, outputs))
    if mutable:
        mutation.write_back(operator, given, new, copied)
    return returns


@cached_per_operator
def _node(operator: Operator) -> Node:
    return Node(operator.title)
