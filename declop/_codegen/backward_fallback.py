"""Describing a call that a generated node recorded to the general backward pass, which then takes over."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from .._autograd import call_record, compiled_autograd, derived
from .._autograd.backward import Backward
from .._autograd.call_record import Record, TensorMeta
from .._autograd.check_grads import match_gradients
from .._autograd.function import Gradients
from .._lower.signature import Flat, map_slots, tensors_in
from .._torch import autograd, memory
from . import saving
from .layout import Layout
from .variables import Part, split

Form: TypeAlias = tuple[Any, ...]
"""The shape, dtype and device of a tensor. Of an argument that needs no gradient, the last two are None."""


class Recorded(NamedTuple):
    """What a generated node holds of a call, beside its saved tensors. Calling it runs the general backward pass."""

    layout: Layout
    values: dict[str, Any]
    forms: dict[str, list[Form | None]]
    """For each entry of the parts that the node measured."""
    flags: tuple[bool, ...]
    """For each entry of the inputs, whether it needs a gradient."""
    saving: saving.Saving | None

    @staticmethod
    def of(layout: Layout, ctx: Any) -> Recorded:
        state = dict(zip(layout.state, ctx.state if layout.state else ()))
        flags = ctx.needs_input_grad[len(layout.no_gradient) :]
        forms = {
            part.name: _entries(part, state[layout.measure(part).name]) for part in layout.shaped + layout.described
        }
        recorded = Recorded(layout, {name: state[name] for name in layout.values}, forms, flags, state.get("_d_saving"))
        edges = iter(memory.edge_metadata(ctx))  # autograd has the dtype and the device wherever they matter
        known = recorded.split(layout.inputs, [next(edges) if flag else (None, None) for flag in flags])
        for part in layout.shaped:
            rests = known.get(part.name) or [(None, None)] * len(forms[part.name])
            forms[part.name] = [
                None if shape is None else (shape, *rest) for shape, rest in zip(forms[part.name], rests)
            ]
        return recorded

    def split(self, parts: Iterable[Part], entries: Iterable[Any]) -> dict[str, list[Any]]:
        return split(parts, entries, lambda part: len(self.forms[part.name]))

    def __call__(self, saved: Sequence[Tensor | None], grads: Gradients) -> Gradients:
        if all(grad is None for grad in grads):
            return [None] * len(self.flags)
        call = _Call(self, saved, grads)
        return call.spread(call.backward.inputs, call.backward(call.kept, call.grads))

    def pattern(self) -> tuple[Hashable, Sequence[int]]:
        layout, values = self.layout, dict(self.values)
        op = values.pop("_d_op", None)
        values |= {p.name: p.kind.flatten(values[p.name]) for p in layout.parameters if not p.kind.holds_tensors}
        forms = [form for entries in self.forms.values() for form in entries]
        ranks = tuple(form and (len(form[0]), *form[1:]) for form in forms)
        lengths = tuple(map(len, self.forms.values()))
        pattern = layout, op, repr(values), lengths, ranks, self.flags, call_record.describe(self.saving, {})
        return pattern, [size for form in forms if form for size in form[0]]

    def resized(self, sizes: Sequence[int]) -> Recorded:
        left = iter(sizes)
        forms = {
            name: [form and (torch.Size(next(left) for _ in form[0]), *form[1:]) for form in entries]
            for name, entries in self.forms.items()
        }
        return self._replace(forms=forms)


def _entries(part: Part, slot: Any) -> list[Any]:
    return slot if part.is_list else [slot]


class _Call:
    """All that `keeping.keep` would have made when the call was recorded."""

    def __init__(self, recorded: Recorded, saved: Sequence[Tensor | None], grads: Gradients) -> None:
        self.recorded, self.layout = recorded, recorded.layout
        layout, signature, extra = self.layout, self.layout.operator.signature, recorded.saving
        self.kept: list[Tensor] = []
        self.refs, leaves = self._refer(saved, next(grad for grad in grads if grad is not None))

        incoming = zip(self._all(layout.outputs + layout.hidden), grads)
        given = {ref: grad for ref, grad in incoming if ref is not None and autograd.is_inexact(ref)}
        outputs = [ref for ref in self._all(layout.outputs) if ref in given]
        for position, ref in enumerate(outputs):
            ref.output = position
        self.grads = [*given.values(), *grads[len(self._all(layout.outputs + layout.hidden)) :]]

        flags = recorded.split(layout.inputs, recorded.flags)
        needs = [any(any(flags.get(part.name, ())) for part in slots) for slots in layout.slots]
        flat = self._flat(needs)
        new = flat.copy() if layout.written else flat
        for slot, part in zip(signature.mutable, layout.written):
            new[slot] = self._slot(layout.new[part] if part in layout.copied else part)
            if part not in layout.copied and new[slot] is not None:
                new[slot] = TensorMeta(new[slot].shape, new[slot].dtype, new[slot].device)
        tree = extra and saving.restored(extra, leaves)
        wanted = [flag for ref, flag in zip(self._all(layout.inputs), recorded.flags) if ref is not None]
        call = Record(layout.operator, flat, new, self._returns(), needs, tree)
        backward = self.backward = Backward(call, layout.rule, wanted, len(outputs))
        backward.named_all = all(ref.kept >= 0 for ref in tensors_in(flat, TensorMeta))
        backward.hides = any(ref and autograd.is_inexact(ref) for ref in self._all(layout.secret))
        backward.is_transformed = False
        if extra is not None:
            backward.hides = extra.hides
            backward.anchors = [len(self.kept) - 1] * extra.has_anchor

    def _all(self, parts: Iterable[Part]) -> list[Any]:
        """A `TensorMeta`, or None, for each of their entries."""
        return [ref for part in parts for ref in self.refs[part.name]]

    def _keep(self, tensor: Tensor | None) -> TensorMeta | None:
        if tensor is None:
            return None
        self.kept.append(tensor)
        return TensorMeta.to(tensor, len(self.kept) - 1)

    def _refer(self, saved: Sequence[Tensor | None], some: Tensor) -> tuple[dict[str, list[Any]], list[Any]]:
        """The entries of each part as `TensorMeta`s, and likewise the tensors from `save`."""
        layout, recorded = self.layout, self.recorded
        refs: dict[str, list[Any]] = {
            name: [form and TensorMeta(form[0], form[1] or some.dtype, form[2] or some.device) for form in forms]
            for name, forms in recorded.forms.items()
        }
        if layout.is_single:
            refs[layout.outputs[0].name] = [TensorMeta.to(some)]
        remaining = map(self._keep, saved)
        refs |= recorded.split(layout.kept, remaining)
        leaves: list[Any] = list(remaining)
        unnamed = [ref for part in layout.unnamed for ref in refs[part.name]]
        for ref, place in zip(unnamed, recorded.saving.unnamed if recorded.saving else ()):
            if place is not None:
                ref.kept, ref.dtype, ref.device = leaves[place].kept, leaves[place].dtype, leaves[place].device
        return refs, leaves

    def _slot(self, part: Part) -> Any:
        if not part.column.is_tensor:
            return self.recorded.values[part.name]
        return self.refs[part.name] if part.is_list else self.refs[part.name][0]

    def _flat(self, needs: list[bool]) -> Flat:
        layout, values = self.layout, self.recorded.values
        signature = layout.operator.signature
        slots = [
            list(map(self._slot, parts)) if parts else argument.flatten(values[argument.parameter.name])
            for argument, parts in zip(signature.arguments, layout.slots)
        ]
        flat = signature.place(values.get("_d_op"), slots)
        if signature.needs is not None:
            flat[signature.needs] = needs
        return flat

    def _returns(self) -> Flat:
        """Residuals that the rule does not take are None."""
        layout, signature = self.layout, self.layout.operator.signature
        returns = signature.result.returns([None if p.column.mutable else self._slot(p) for p in layout.result])
        if signature.residuals and layout.residuals:
            returns += signature.residuals.returns(list(map(self._slot, layout.residuals)))
        return map_slots(TensorMeta.to, returns) + [None] * (len(signature.returns) - len(returns))

    def spread(self, refs: Sequence[TensorMeta], found: Gradients) -> Gradients:
        """One gradient for each entry of the node's inputs."""
        by_ref = dict(zip(refs, found))
        return [by_ref.get(ref) for ref in self._all(self.layout.inputs)]


def run_backward(layout: Layout, ctx: Any, grads: Gradients) -> tuple[Tensor | None, ...]:
    return resume(layout, ctx, ctx.saved_tensors, grads)


def resume(layout: Layout, ctx: Any, saved: Sequence[Tensor | None], grads: Gradients) -> tuple[Tensor | None, ...]:
    """A checkpoint lets each saved tensor be read only once."""
    return *layout.no_gradient, *Recorded.of(layout, ctx)(saved, grads)


def probe(layout: Layout, ctx: Any, saved: Sequence[Tensor | None], grads: Gradients) -> None:
    call = _Call(Recorded.of(layout, ctx), saved, grads)
    derived.probe(call.backward.record, call.kept, call.grads, call.backward.wanted)


def prepare_replay(layout: Layout, ctx: Any) -> None:
    compiled_autograd.prepare(ctx, Recorded.of(layout, ctx))


def match(
    layout: Layout, ctx: Any, saved: Sequence[Tensor | None], grads: Gradients, value: object
) -> tuple[Tensor | None, ...]:
    """For what `backward` returned, where that is not plainly one gradient for each argument."""
    assert layout.rule is not None
    call = _Call(Recorded.of(layout, ctx), saved, grads)
    wanted = call.backward.wanted
    return *layout.no_gradient, *call.spread(wanted, match_gradients(call.backward.record, layout.rule, value, wanted))
