"""What is kept of one call, and the values that `backward`, `save` and `jvp` can name."""

from __future__ import annotations

import enum
from collections.abc import Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import attrs
import torch
from torch import Tensor

from .._dispatch.operator import Operator
from .._errors import ContractError
from .._lower.signature import Flat, map_slots, pick, spread
from .._markers import Needs
from .._read.definition import Definition, Rule, Source
from .._torch import autograd
from .._types import tree
from .._types.kind import Mismatch

if TYPE_CHECKING:
    from .plan import Plan

_DISCRETE = (int, str, bytes, slice, range, type, enum.Enum, type(None), torch.SymInt, torch.SymBool, Needs)
_HIDES_NOTHING = (Tensor, *_DISCRETE, torch.dtype, torch.device, torch.layout, torch.memory_format)


class TensorMeta:
    """What is known of a tensor without holding it. It is no attrs class, so that a tree takes it for a leaf."""

    __slots__ = ("device", "dtype", "kept", "output", "shape")

    def __init__(self, shape: Any, dtype: torch.dtype, device: torch.device, kept: int = -1, output: int = -1) -> None:
        self.shape, self.dtype, self.device = shape, dtype, device
        self.kept = kept
        """Its position among the saved tensors."""
        self.output = output
        """Its position among the outputs that have gradients."""

    @staticmethod
    def to(tensor: Tensor, kept: int = -1, output: int = -1) -> TensorMeta:
        has_shape = not tensor.is_nested or tensor.layout is not torch.strided
        return TensorMeta(tensor.shape if has_shape else None, tensor.dtype, tensor.device, kept, output)

    def describes(self, tensor: Tensor) -> bool:
        return tensor.dtype is self.dtype and self.shape is not None and tensor.shape == self.shape

    def zeros(self) -> Tensor:
        return torch.zeros(self.shape, dtype=self.dtype, device=self.device)


@attrs.define(eq=False)
class Record:
    """One call. Its slots hold either tensors or, once it has to outlive the call, `TensorMeta`s."""

    operator: Operator
    flat: Flat
    """The arguments before the call."""
    new: Flat
    returns: Flat
    needs: Sequence[bool]
    """For each argument of `forward`."""
    saved: Any = None

    def map(self, function: Any, kind: type) -> Record:
        """The record with each tensor, or each `TensorMeta`, replaced."""
        flat = map_slots(function, self.flat, kind=kind)
        new = flat if self.new is self.flat else map_slots(function, self.new, kind=kind)
        returns = map_slots(function, self.returns, kind=kind)
        return Record(self.operator, flat, new, returns, self.needs, self.map_saved(function, kind))

    def map_saved(self, function: Any, kind: type) -> Any:
        return tree.map_leaves(lambda leaf: function(leaf) if isinstance(leaf, kind) else leaf, self.saved)

    def describe(self) -> tuple[list[TensorMeta], Hashable]:
        """The `TensorMeta`s, and a value that is equal for records that differ only in the sizes of those."""
        refs: dict[TensorMeta, None] = {}
        description = describe([self.flat, self.new, self.returns, self.needs, self.saved], refs)
        return list(refs), description

    def named(self, source: Source, argument: int, kind: type = Tensor) -> list[Any]:
        """The tensors, or `TensorMeta`s, behind one name."""
        signature = self.operator.signature
        if source in (Source.ARGUMENT, Source.NEW):
            return pick(self.flat if source is Source.ARGUMENT else self.new, signature.arguments[argument].slots, kind)
        if source is Source.SAVED:
            return [leaf for leaf in tree.leaves(self.saved) if isinstance(leaf, kind)]
        count = len(signature.result.columns)
        span = {Source.RESULT: range(count), Source.RESIDUALS: range(count, len(self.returns))}.get(source, ())
        found = pick(self.returns, [index for index in span if not signature.returns[index].structural], kind)
        if source is Source.RESULT:
            found += pick(self.new, signature.mutable[: len(signature.result.aliases)], kind)
        return found

    def value(self, source: Source, argument: int) -> Any:
        signature, saved = self.operator.signature, self.operator.definition.saved
        if source is Source.ARGUMENT:
            return signature.arguments[argument].rebuild(self.flat)
        if source is Source.NEW:
            return signature.arguments[argument].rebuild(self.new)
        if source is Source.RESULT:
            return signature.unpack(self.returns, self.new)
        if source is Source.RESIDUALS:
            return signature.unpack_residuals(self.returns)
        if source is Source.NEEDS:
            return signature.read_needs(self.needs)
        return self.saved if saved is None else saved.rebuild(self.saved)

    def call(self, rule: Rule, *leading: object, grads: Flat = ()) -> Any:  # type: ignore[assignment]
        """`grads` is like `new`, with gradients for tensors."""
        arguments = self.operator.signature.arguments
        values = [
            arguments[want.argument].rebuild(grads, gradient=True)
            if want.source is Source.GRAD
            else self.value(want.source, want.argument)
            for want in rule.parameters
        ]
        args, kwargs = spread([(want.name, want.style) for want in rule.parameters], values)
        return self.operator.call_method(rule.function, self.flat, *leading, *args, **kwargs)

    def run_save(self) -> None:
        definition = self.operator.definition
        assert definition.save is not None
        self.saved = as_kept(definition, self.call(definition.save))

    def hidden_tensors(self, plan: Plan) -> list[Tensor]:
        """Tensors that a rule takes, which may depend on the arguments in ways that autograd does not know."""
        found = pick(self.new, plan.secret_new) + pick(self.returns, plan.secret_returns)
        if plan.takes_saved:
            signature = self.operator.signature
            known = pick(self.flat, plan.tensors) + pick(self.returns, signature.differentiable_returns)
            tracked = set(map(id, known + pick(self.new, signature.differentiable)))
            tracked -= {id(t) for t in pick(self.new, [slot for slot in signature.mutable if slot in plan.constants])}
            found += [tensor for tensor in self.named(Source.SAVED, -1) if id(tensor) not in tracked]
        return list({id(tensor): tensor for tensor in found if autograd.is_inexact(tensor)}.values())

    def hides_numbers(self, rule: Rule) -> bool:
        """Whether the rule takes floats, arrays or other objects that may have been computed from the arguments."""
        definition = self.operator.definition
        values = []
        if rule.takes(Source.RESIDUALS) and not all(column.is_tensor for column in self.operator.signature.returns):
            values.append(self.value(Source.RESIDUALS, -1))
        if rule.takes(Source.RESULT) and not all(column.is_tensor for column in definition.result.columns):
            values.append(self.value(Source.RESULT, -1))
        save = definition.save
        if (
            save
            and rule.takes(Source.SAVED)
            and any(self.named(want.source, want.argument) for want in save.parameters)
        ):
            values.append(self.saved)
        return hides_numbers(tree.leaves(values), self.flat)


def as_kept(definition: Definition, saved: object) -> Any:
    """What `save` returned; as slots, where a backward kernel takes it."""
    try:
        return saved if definition.saved is None else definition.saved.flatten(saved)
    except Mismatch as error:
        raise ContractError(
            f"{definition.title}.save did not return what it declares: {error}.\nCorrect the method, or its annotation."
        ) from None


def hides_numbers(leaves: Iterable[object], arguments: object) -> bool:
    """Whether any leaf may be a number that was computed from tensors. One that is among the arguments is not."""
    unknown = [leaf for leaf in leaves if not isinstance(leaf, _HIDES_NOTHING)]
    return bool(unknown) and not set(map(id, tree.leaves(arguments))).issuperset(map(id, unknown))


def anchor(output: Tensor) -> Tensor:
    """A tensor that stands for such numbers among the outputs of a node."""
    return output.new_zeros(()).detach()


def describe(node: Any, refs: dict[TensorMeta, None]) -> tuple[Any, ...]:
    """A value that is equal for trees that differ only in the sizes of their `TensorMeta`s, which are added to `refs`."""
    if isinstance(node, TensorMeta):
        refs[node] = None
        return node.shape and len(node.shape), node.dtype, node.device, node.kept, node.output
    parts = tree.children(node)
    if parts is not None:
        return type(node), *((key, describe(part, refs)) for key, part in parts.items())
    return type(node), repr(node) if isinstance(node, (float, complex, *_HIDES_NOTHING)) else id(node)
