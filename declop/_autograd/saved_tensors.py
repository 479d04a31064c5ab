"""What a node keeps of a call."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from .._dtensor import sharding
from .._lower.signature import map_slots, pick
from .._read.definition import Source
from .._torch import autograd, keys
from .backward import Backward
from .call_record import Record, TensorMeta, anchor
from .plan import Plan


def _save(record: Record) -> object:
    record.run_save()
    return record.saved


def keep(
    live: Record, plan: Plan, inputs: Sequence[Tensor], outputs: Sequence[Tensor], may_add_outputs: bool
) -> tuple[Backward, list[Tensor], list[Tensor]]:
    """The backward pass, the tensors that it needs, and those among them that must be outputs of the node."""
    rule, flat, mutable = plan.rule, live.flat, live.operator.signature.mutable
    named = pick(flat, plan.arguments)
    if plan.new:
        named += pick(live.new, plan.new)
    if plan.returns:
        named += pick(live.returns, plan.returns)
    from_save: list[Tensor] = []
    if plan.takes_saved:
        with autograd.modes(False, False), keys.without_autocast():
            n = len(flat)
            live.saved = sharding.save(
                lambda s: _save(Record(live.operator, s[:n], s[n : 2 * n], s[2 * n :], live.needs)),
                [*flat, *live.new, *live.returns],
            )
        from_save = live.named(Source.SAVED, -1)
    kept = {id(tensor): tensor for tensor in named + from_save}
    places = {identity: index for index, identity in enumerate(kept)}
    ends = {id(tensor): index for index, tensor in enumerate(outputs)}

    def refer(tensor: Tensor) -> TensorMeta:
        return TensorMeta.to(tensor, places.get(id(tensor), -1), ends.get(id(tensor), -1))

    # An argument is not kept merely because the caller passed the same tensor for another that is.
    unnamed = {id(tensor): places[id(tensor)] for tensor in from_save}
    before = map_slots(lambda tensor: TensorMeta.to(tensor, unnamed.get(id(tensor), -1)), flat, plan.unnamed)
    before = new = map_slots(refer, before, plan.arguments)
    if mutable:
        new = before.copy()
        for slot, value in zip(mutable, map_slots(refer, [live.new[slot] for slot in mutable])):
            new[slot] = value
            if slot not in plan.old:  # the tensor may be kept, but with its new value
                for ref in pick(before, [slot], TensorMeta):
                    ref.kept = -1
    saved = live.map_saved(refer, Tensor) if plan.takes_saved else None
    record = Record(live.operator, before, new, map_slots(refer, live.returns), live.needs, saved)
    backward = Backward(record, rule, [tensor.requires_grad for tensor in inputs], len(outputs))
    backward.named_all = all(ref.kept >= 0 for ref in pick(before, plan.tensors, TensorMeta))
    if rule is None or not (plan.secret_new or plan.secret_returns or plan.may_hide_numbers):
        return backward, list(kept.values()), []

    secret, hides_numbers = live.hidden_tensors(plan), plan.may_hide_numbers and live.hides_numbers(rule)
    backward.hides = bool(secret or hides_numbers)
    if not backward.hides or (backward.named_all and plan.can_derive):
        return backward, list(kept.values()), []
    # Nothing can give a higher derivative, so something must notice when one is asked for.
    if may_add_outputs:
        hidden = [tensor.detach() for tensor in secret]
        kept.update(zip(map(id, secret), hidden))
        anchors = [anchor(outputs[0])] if hides_numbers else []
        hidden += anchors
    else:  # a sum stands for an argument, which may be large, or be written to later
        hidden, anchors = [], [tensor.sum() for tensor in inputs if autograd.is_inexact(tensor)]
    backward.anchors = range(len(kept), len(kept) + len(anchors))
    return backward, [*kept.values(), *anchors], hidden
