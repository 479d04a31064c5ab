"""Describing a call that a generated node recorded to the general backward pass, which then takes over."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._lower.signature import Flat, tensors_in
from .._rules.derivatives import replay
from .._rules.derivatives.gradients import Backward
from .._rules.derivatives.matching import match_gradients
from .._rules.derivatives.nodes import Gradients
from .._rules.derivatives.record import Record, Ref
from .._torch import memory
from .layout import Layout


def needed(layout: Layout, flags: Sequence[bool]) -> list[bool]:
    """From the node's `needs_input_grad` to a flag for each argument of `forward`."""
    by_name = dict(zip(layout.inputs, flags[len(layout.no_gradient) :]))
    return [by_name.get(parameter.name, False) for parameter in layout.operator.definition.parameters]


def _is_inexact(ref: Ref) -> bool:
    return ref.dtype.is_floating_point or ref.dtype.is_complex


class Recorded(NamedTuple):
    """What a generated node holds of a call, beside its saved tensors. Calling it runs the general backward pass."""

    layout: Layout
    op: object
    plain: Sequence[object]
    tensors: dict[str, tuple[Any, ...]]
    """The shape, dtype and device of each tensor that is not saved. Of an argument, the last two may be unknown."""
    needs: Sequence[bool]

    @staticmethod
    def of(layout: Layout, ctx: Any) -> Recorded:
        state = list(getattr(ctx, "state", ()))
        op = state.pop(0) if layout.op is None else layout.op
        values = dict(zip([*layout.unsaved, *layout.described], state[len(layout.plain) :]))
        tensors = {name: value for name, value in values.items() if value is not None}
        # An argument's dtype and device matter only if it needs a gradient, and then autograd has them.
        edges = iter(memory.edge_metadata(ctx))
        known = {
            name: next(edges)
            for name, flag in zip(layout.inputs, ctx.needs_input_grad[len(layout.no_gradient) :])
            if flag
        }
        for name in tensors.keys() & layout.unsaved:
            tensors[name] = tensors[name], *known.get(name, (None, None))
        return Recorded(layout, op, state[: len(layout.plain)], tensors, needed(layout, ctx.needs_input_grad))

    def __call__(self, saved: Sequence[Tensor | None], grads: Gradients) -> Gradients:
        layout = self.layout
        if all(grad is None for grad in grads):
            return [None] * len(layout.inputs)
        call, by_name = _Call(self, saved, grads), dict(zip(layout.outputs + layout.hidden, grads))
        hidden = [name for name in layout.hidden if name in call.refs and _is_inexact(call.refs[name])]
        return call.spread(call.backward.inputs, call.backward(call.kept, [by_name[n] for n in call.outputs + hidden]))

    def pattern(self) -> tuple[Hashable, Sequence[int]]:
        layout, described = self.layout, self.tensors.items()
        plain = repr([layout.kinds[name].flatten(value) for name, value in zip(layout.plain, self.plain)])
        forms = tuple((name, len(shape), *rest) for name, (shape, *rest) in described)
        sizes = [size for _, (shape, *_) in described for size in shape]
        return (layout, self.op, plain, forms, tuple(self.needs)), sizes

    def resized(self, sizes: Sequence[int]) -> Recorded:
        left = iter(sizes)
        tensors = {n: (torch.Size(next(left) for _ in shape), *rest) for n, (shape, *rest) in self.tensors.items()}
        return self._replace(tensors=tensors)


class _Call:
    def __init__(self, recorded: Recorded, saved: Sequence[Tensor | None], grads: Gradients) -> None:
        layout, op, needs = recorded.layout, recorded.op, recorded.needs
        self.layout, signature = layout, layout.operator.signature
        values = dict(zip(layout.plain, recorded.plain))
        some = next(grad for grad in grads if grad is not None)
        self.kept = [tensor for tensor in saved if tensor is not None]
        self.refs = refs = self._refer(recorded, saved, some)
        self.outputs = [
            name
            for name in layout.outputs
            if name in refs and layout.kinds[name].differentiable and _is_inexact(refs[name])
        ]
        for position, name in enumerate(self.outputs):
            refs[name].output = position

        names = [argument.parameter.name for argument in signature.arguments]
        flat = signature.flatten(op, [values[n] if n in layout.plain else some if n in refs else None for n in names])
        flat = self._with(flat, {name: name for name in layout.tensors})
        new = self._with(flat, layout.new) if layout.new else flat
        returns = [refs.get(name) for name in layout.returns + layout.residuals]
        wanted = [need for name, need in zip(names, needs) if name in layout.inputs and name in refs]
        self.backward = Backward(
            Record(layout.operator, flat, new, returns, needs), layout.rule, wanted, len(self.outputs)
        )
        self.backward.named_all = all(ref.kept >= 0 for ref in tensors_in(flat, Ref))
        self.backward.hides = any(n in layout.kept and n in refs and _is_inexact(refs[n]) for n in layout.residuals)
        self.backward.is_transformed = False

    def _refer(self, recorded: Recorded, saved: Sequence[Tensor | None], some: Tensor) -> dict[str, Ref]:
        """A `Ref` for each tensor that is not absent."""
        layout, described = self.layout, recorded.tensors.items()
        refs = {
            name: Ref(shape, dtype or some.dtype, device or some.device) for name, (shape, dtype, device) in described
        }
        if layout.is_bare:
            refs[layout.outputs[0]] = Ref.to(some)
        present = [(name, tensor) for name, tensor in zip(layout.kept, saved) if tensor is not None]
        for index, (name, tensor) in enumerate(present):
            refs[name] = Ref.to(tensor)
            refs[name].kept = index
        return refs

    def _with(self, flat: Flat, names: dict[str, str]) -> Flat:
        changed = list(flat)
        for argument in self.layout.operator.signature.arguments:
            if argument.parameter.name in names:
                changed[argument.slots[0]] = self.refs.get(names[argument.parameter.name])
        return changed

    def spread(self, refs: Sequence[Ref], found: Gradients) -> Gradients:
        """One gradient for each tensor argument of the node."""
        by_ref: dict[Ref | None, Tensor | None] = dict(zip(refs, found))
        return [by_ref.get(self.refs.get(name)) for name in self.layout.inputs]


def run_backward(layout: Layout, ctx: Any, grads: Gradients) -> tuple[Tensor | None, ...]:
    return *layout.no_gradient, *Recorded.of(layout, ctx)(ctx.saved_tensors, grads)


def prepare_replay(layout: Layout, ctx: Any) -> None:
    replay.prepare(ctx, Recorded.of(layout, ctx))


def match(
    layout: Layout, ctx: Any, saved: Sequence[Tensor | None], grads: Gradients, value: object
) -> tuple[Tensor | None, ...]:
    """For what `backward` returned, where that is not plainly one gradient for each argument."""
    assert layout.rule is not None
    call = _Call(Recorded.of(layout, ctx), saved, grads)
    wanted = call.backward.wanted
    return *layout.no_gradient, *call.spread(wanted, match_gradients(call.backward.record, layout.rule, value, wanted))
