"""One call as a backward pass sees it, and the values that `backward`, `save` and `jvp` can name.

A node may hold tensors only through `save_for_backward`, or hooks and checkpoints would miss them. So the record that
outlives a call has a `TensorMeta` in the place of each tensor, and `with_tensors` puts the saved ones back.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from .._dispatch.operator import Operator
from .._lower.signature import Flat, map_slots, spread, tensors_in
from .._markers import Shapes
from .._read.definition import Rule, RuleParameter, Source
from .._torch import transforms
from .._types import tree
from .._types.custom import Converted
from .._types.kind import Kind
from .first_outputs import FirstOutputs
from .plan import NodePlan


class TensorMeta:
    """What is known of a tensor without holding it. It is no attrs class, so that a tree takes it for a leaf."""

    __slots__ = ("device", "dtype", "output_index", "requires_grad", "saved_index", "shape")

    def __init__(
        self, shape: Any = None, dtype: Any = None, device: Any = None, saved_index: int | None = None
    ) -> None:
        self.shape, self.dtype, self.device = shape, dtype, device
        self.saved_index = saved_index
        """Its index among the saved tensors, which may count from the end."""
        self.output_index: int | None = None
        """Its index among the outputs that have gradients."""
        self.requires_grad = False
        """It is an input of the node, and its gradient is wanted."""

    @staticmethod
    def of(tensor: Tensor) -> TensorMeta:
        has_shape = not tensor.is_nested or tensor.layout is not torch.strided
        return TensorMeta(tensor.shape if has_shape else None, tensor.dtype, tensor.device)

    def with_shape(self, shape: torch.Size) -> TensorMeta:
        other = TensorMeta(shape, self.dtype, self.device, self.saved_index)
        other.output_index, other.requires_grad = self.output_index, self.requires_grad
        return other

    def zeros(self) -> Tensor:
        return torch.zeros(self.shape, dtype=self.dtype, device=self.device)


@attrs.define(eq=False)
class CallRecord:
    plan: NodePlan
    values: Flat
    """At the positions that the plan refers to."""
    needs: Sequence[bool]
    """For each argument of `forward`, whether it needs a gradient."""
    saved: Any = None
    """What `save` returned."""
    takes_untracked: bool = False
    """The rule takes values whose dependence on the arguments autograd does not know."""
    anchors: Sequence[int] = ()
    """Saved scalars that autograd ties to the inputs, and that stand for such values in a double backward."""
    is_first_call: bool = False
    first_run: Any = None
    """The `FirstRun`, where a second run of `forward` is to be checked against it."""
    first_outputs: FirstOutputs | None = None
    """For the lighter check that any call gets if `forward` reads state."""
    kept: Sequence[object] = ()
    """It keeps `Opaque` residuals alive where the saved tensors may not."""

    @staticmethod
    def of(plan: NodePlan, flat: Flat, new: Flat, returns: Flat, needs: Sequence[bool]) -> CallRecord:
        return CallRecord(plan, [*flat, *(new[slot] for slot in plan.new), *returns], needs)

    @property
    def operator(self) -> Operator:
        return self.plan.operator

    @property
    def flat(self) -> Flat:
        """The arguments before the call."""
        return self.values[: len(self.operator.signature.slots)]

    @property
    def new(self) -> Flat:
        """The arguments after it."""
        flat = self.flat
        for slot, position in self.plan.new.items():
            flat[slot] = self.values[position]
        return flat

    @property
    def returns(self) -> Flat:
        return self.values[self.plan.returns.start :]

    def metas(self, positions: Sequence[int]) -> list[TensorMeta]:
        return tensors_in(map(self.values.__getitem__, positions), TensorMeta)

    def wanted(self) -> list[TensorMeta]:
        """The inputs that get gradients."""
        return [meta for meta in self.metas(self.plan.inputs) if meta.requires_grad]

    def outputs(self) -> list[TensorMeta]:
        return [meta for meta in self.metas(self.plan.outputs) if meta.output_index is not None]

    def needs_from_metas(self) -> list[bool]:
        return [
            any(meta.requires_grad for meta in self.metas(each.slots)) for each in self.operator.signature.arguments
        ]

    def saves_all_arguments(self) -> bool:
        return all(meta.saved_index is not None for meta in self.metas(self.plan.unsaved_arguments))

    def map(self, function: Callable[[Any], Any], kind: type = TensorMeta) -> CallRecord:
        """The record with each `TensorMeta`, or each instance of another `kind`, replaced."""
        saved = self.saved
        if saved is not None:
            saved = tree.map_leaves(lambda leaf: function(leaf) if isinstance(leaf, kind) else leaf, saved)
        values = map_slots(function, self.values, kind=kind)
        return CallRecord(self.plan, values, self.needs, saved, self.takes_untracked, self.anchors)

    def with_tensors(self, saved: Sequence[Tensor]) -> CallRecord:
        return self.map(lambda meta: meta if meta.saved_index is None else saved[meta.saved_index])

    def metas_for(self, want: RuleParameter) -> list[TensorMeta]:
        if want.source is Source.SAVED:
            return [leaf for leaf in tree.leaves(self.saved) if isinstance(leaf, TensorMeta)]
        return self.metas(self.plan.positions(want))

    def value(self, source: Source, argument: int = -1) -> Any:
        signature = self.operator.signature
        if source is Source.ARGUMENT:
            return signature.arguments[argument].rebuild(self.values)
        if source in (Source.NEW, Source.GRAD):
            return signature.arguments[argument].rebuild(self.new, gradient=source is Source.GRAD)
        if source is Source.RESULT:
            return signature.unpack(self.returns, self.new)
        if source is Source.RESIDUALS:
            return signature.unpack_residuals(self.returns)
        if source is Source.NEEDS:
            return signature.read_needs(self.needs)
        if source is Source.SHAPES:
            shapes = map_slots(lambda meta: meta.shape, map_slots(TensorMeta.of, self.flat), kind=TensorMeta)
            arguments = [each for each in signature.arguments if each.parameter.kind.holds_tensors]
            return Shapes(
                **{a.parameter.name: shape_of(a.parameter.kind, [shapes[slot] for slot in a.slots]) for a in arguments}
            )
        kind = self.operator.definition.saved
        return self.saved if kind is None else kind.rebuild(self.saved)

    def _values_for(self, rule: Rule, grads: CallRecord | None) -> list[Any]:
        return [
            (grads if grads and want.source is Source.GRAD else self).value(want.source, want.argument)
            for want in rule.parameters
        ]

    def call(self, rule: Rule, *leading: object, grads: CallRecord | None = None) -> Any:
        """Call a rule with the values that it names. `grads` is this record with gradients in place of the outputs."""
        if self.operator.signature.in_modules:
            from . import module_rules

            slots = module_rules.slots_for(self.operator, rule, self.values, [*self.plan.inputs, *self.plan.outputs])
            values = attrs.evolve(self, values=slots)._values_for(rule, grads)
            return module_rules.run(self.operator, rule, values, lambda: self._call(rule, values, leading, grads))
        return self._call(rule, self._values_for(rule, grads), leading, grads)

    def _call(self, rule: Rule, values: Sequence[Any], leading: Sequence[object], grads: CallRecord | None) -> Any:
        def run(like: Sequence[Tensor]) -> Any:
            own = [cloned(v, like) if want.name in rule.overwrites else v for want, v in zip(rule.parameters, values)]
            first = [cloned(value, like) for value in leading] if "" in rule.overwrites else leading
            args, kwargs = spread([(want.name, want.style) for want in rule.parameters], own)
            return self.operator.call_method(rule.function, self.values, *first, *args, **kwargs)

        try:
            return run(())
        except RuntimeError as error:
            # Under vmap, only a batched tensor can take batched values; but only the others can be branched on.
            if not (rule.overwrites and "vmap" in str(error)):
                raise
        return run(tensors_in(self.values) + (tensors_in(grads.values) if grads else []))


def shape_of(kind: Kind, slots: Sequence[Any]) -> Any:
    """An argument's entry in `shapes`, from its slots with a shape in place of each tensor.

    A module or a registered type cannot be rebuilt around shapes, so it has the form of its gradient.
    """
    return kind.rebuild(slots, gradient=kind.holds_modules or any(isinstance(part, Converted) for part in kind.walk()))


def cloned(value: Any, like: Sequence[Tensor] = ()) -> Any:
    """A value with tensors that a rule may overwrite. They are batched wherever one of `like` is."""
    batched = [
        t for t in like if transforms.is_legacy_batched(t) or any(map(transforms.is_batched, transforms.layers(t)))
    ]

    def clone(leaf: object) -> object:
        if not isinstance(leaf, Tensor):
            return leaf
        copy = leaf.clone()
        for tensor in batched:  # Unlike adding a zero, this batches the copy's tangent too.
            copy = copy.where(tensor.new_ones((), dtype=torch.bool, device=copy.device), copy)
        return copy

    return tree.map_leaves(clone, value)
