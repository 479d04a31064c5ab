"""What an op does at one level of autograd: plain autograd, or one `torch.func` transform."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from .._lower.signature import Flat, map_slots, pick, tensors_in
from .._read.definition import Rule, Source
from .._torch import autograd, keys, tracing, transforms
from . import derived, mutation, once, outline, tangents, taped
from .gradients import Backward, choose_rule
from .nodes import Node
from .operator import Operator
from .record import Record, Ref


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


def at_autograd(operator: Operator, key_set: keys.KeySet, flat: Flat) -> Flat:
    def below(flat: Flat) -> Flat:
        with keys.below_autograd():
            return operator.redispatch(key_set & keys.after("Autograd"), flat)

    return differentiate(operator, flat, Plain(operator, below), autograd.in_dual_level() or operator.met_tangents)


def differentiate(operator: Operator, given: Flat, level: Level, maybe_dual: bool) -> Flat:
    signature, definition = operator.signature, operator.definition
    flat = level.lift(given)
    inputs, written = pick(flat, signature.differentiable), pick(flat, signature.mutable)
    reverse = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs + written)
    dual = set()
    if maybe_dual and autograd.is_forward_enabled():
        dual = {id(tensor) for tensor in inputs + written if autograd.unpack_dual(tensor)[1] is not None}
    if not (reverse or dual):
        return level.run(flat)[0]
    operator.met_tangents |= bool(dual) and tracing.has_no_data(inputs)

    needs = [
        any(
            (reverse and t.requires_grad) or id(t) in dual
            for t in pick(flat, _differentiable(operator, argument.slots))
        )
        for argument in signature.arguments
    ]
    if signature.needs is not None:
        outer = flat[signature.needs] or needs
        flat = flat.copy()
        flat[signature.needs] = [here or bool(there) for here, there in zip(needs, outer)]

    rule = choose_rule(operator, keys.backend_of(tensors_in(flat)))
    if definition.options.effects or definition.draws:
        written_serve = (rule or not reverse) and (definition.jvp or not dual)
        would_bypass = (reverse and rule) or (dual and definition.jvp) or definition.options.surrogate
        has_outputs = signature.differentiable_returns or set(signature.mutable) & set(signature.differentiable)
        if definition.has_body and has_outputs and not (written_serve or would_bypass):
            arguments = list(given)
            if signature.needs is not None:
                arguments[signature.needs] = flat[signature.needs]
            returns = _run_once(operator, arguments, bool(dual))
            if returns is not None:
                return returns
    return _record(operator, given, flat, level, _Wants(reverse, bool(dual), needs, rule))


def _differentiable(operator: Operator, slots: Sequence[int]) -> list[int]:
    return [slot for slot in slots if operator.signature.slots[slot].column.differentiable]


def _run_once(operator: Operator, flat: Flat, is_dual: bool) -> Flat | None:
    tensors = tensors_in(flat)
    if not (operator.definition.options.effects and tracing.has_no_data(tensors)) or tensors[0].is_meta:
        return once.under_autograd(operator, flat)
    if is_dual or transforms.active() or not taped.can_tape(operator):
        return None
    return taped.run(operator, flat, operator.cache.get("node") or _new_node(operator))


class _Wants:
    def __init__(self, reverse: bool, forward: bool, needs: Sequence[bool], rule: Rule | None) -> None:
        self.reverse, self.forward, self.needs, self.rule = reverse, forward, needs, rule


def _record(operator: Operator, given: Flat, flat: Flat, level: Level, wants: _Wants) -> Flat:
    signature, rule = operator.signature, wants.rule
    copied = mutation.to_copy(operator, flat)
    before = mutation.before_call(operator, flat, _readers(operator, wants))
    returns, new = level.run(flat, copied)
    constant = [index for index in range(len(flat)) if index not in signature.differentiable]
    before = map_slots(
        lambda tensor: tensor.detach() if tensor.requires_grad or wants.forward else tensor, before, constant
    )
    if signature.mutable:
        new = [new[index] if index in signature.mutable else value for index, value in enumerate(before)]
    live = Record(operator, before, new if signature.mutable else before, returns, wants.needs)

    inputs, outputs = pick(before, signature.differentiable), derived.outputs_of(operator, returns, new)
    if outputs:
        backward, kept, hidden = _keep(live, rule if wants.reverse else None, inputs, outputs, wants)
        node = operator.cache.get("node") or _new_node(operator)
        node.tie(inputs, outputs + hidden, kept, backward, lambda given: tangents.push(live, outputs, given))
    mutation.write_back(operator, given, new, copied)
    return returns


def _new_node(operator: Operator) -> Node:
    outline.KNOWN[operator.qualname] = operator
    node = operator.cache["node"] = Node(operator.definition.title)
    return node


def _readers(operator: Operator, wants: _Wants) -> list[Rule] | None:
    """The rules that will read this call. None if a derived one will, which reads every argument."""
    definition = operator.definition
    rules = [wants.rule] * wants.reverse + [definition.jvp] * wants.forward
    written = [rule for rule in rules if rule is not None]
    if len(written) < len(rules) or wants.forward:
        return None
    return (
        written + [definition.save] * any(rule.takes(Source.SAVED) for rule in written) if definition.save else written
    )


def _keep(
    live: Record, rule: Rule | None, inputs: Sequence[Tensor], outputs: Sequence[Tensor], wants: _Wants
) -> tuple[Backward, list[Tensor], list[Tensor]]:
    """The backward pass, the tensors that it needs, and those among them that must be outputs of the node."""
    operator, arguments = live.operator, tensors_in(live.flat)
    if rule is not None and rule.takes(Source.SAVED):
        with autograd.modes(False, False), keys.without_autocast():
            live.run_save()
    if rule is not None:
        named = [tensor for want in rule.wants for tensor in live.named(want.source, want.argument)]
    else:
        named = arguments if wants.reverse and not derived.obstacle(operator) else []
    kept = {id(tensor): tensor for tensor in named}
    named_all = all(id(tensor) in kept for tensor in arguments)

    secret = live.hidden_tensors(rule) if rule else []
    hides_numbers = rule is not None and live.hides_numbers(rule)
    hidden: list[Tensor] = []
    anchors: list[Tensor] = []
    if (secret or hides_numbers) and not (named_all and not derived.obstacle(operator)):
        # Nothing can give a higher derivative, so something must notice when one is asked for.
        if transforms.active() or wants.forward:
            anchors = [tensor for tensor in inputs if autograd.is_inexact(tensor)]
        else:
            kept.update((id(tensor), tensor.detach()) for tensor in secret)
            anchors = [outputs[0].new_empty(0).detach()] if hides_numbers else []
            hidden = [kept[id(tensor)] for tensor in secret] + anchors
        kept.update((id(tensor), tensor) for tensor in anchors)

    places = {identity: index for index, identity in enumerate(kept)}
    ends = {id(tensor): index for index, tensor in enumerate(outputs)}

    def refer(tensor: Tensor) -> Ref:
        ref = Ref.to(tensor)
        ref.kept, ref.output = places.get(id(tensor), -1), ends.get(id(tensor), -1)
        return ref

    backward = Backward(live.map(refer, Tensor), rule, [tensor.requires_grad for tensor in inputs], len(outputs))
    backward.named_all, backward.hides = named_all, bool(secret or hides_numbers)
    backward.anchors = [places[id(tensor)] for tensor in anchors]
    return backward, list(kept.values()), hidden
