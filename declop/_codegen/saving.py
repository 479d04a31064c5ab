"""What `save` returned to a generated node: its tensors go to autograd, and the rest stays with the node."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

from .._autograd import call_record
from .._read.definition import Source
from .._torch import autograd
from .._types import tree
from .layout import Layout

Tensors: TypeAlias = Sequence[Tensor | None]


class Place(int):
    """Stands in the tree for the saved tensor at this position."""


class Saving(NamedTuple):
    tree: object
    unnamed: tuple[int | None, ...]
    """For each tensor among the arguments that the rule does not name, its position if `save` returned it."""
    hides: bool
    """Some of it may depend on the arguments in ways that autograd does not know."""
    has_anchor: bool = False
    """The last tensor stands for such numbers."""


class Splitter:
    def __init__(self, layout: Layout) -> None:
        save = layout.operator.definition.save
        assert save is not None
        self.can_derive = layout.can_derive
        self.sees_tensors = bool(layout.named_by(save)) or save.takes(Source.RESIDUALS)

    def __call__(
        self, value: object, unnamed: Tensors, named: Tensors, outputs: Tensors, plain: object
    ) -> tuple[Saving, list[Tensor], list[Tensor]]:
        """Also gives the tensors to save, and those among them that must be outputs of the node.

        The arguments come in three groups: tensors that the rule does not name, those that it does, and all else.
        """
        places: dict[int, int] = {}
        leaves: list[Tensor] = []
        others: list[object] = []

        def replace(leaf: object) -> object:
            if not isinstance(leaf, Tensor):
                others.append(leaf)
                return leaf
            if id(leaf) not in places:
                places[id(leaf)] = len(leaves)
                leaves.append(leaf)
            return Place(places[id(leaf)])

        skeleton = tree.map_leaves(replace, value)
        found = tuple(map(places.get, map(id, unnamed)))
        unknown = places.keys() - map(id, (*unnamed, *named, *outputs))
        secret = sorted(places[key] for key in unknown if autograd.is_inexact(leaves[places[key]])) if unknown else []
        has_numbers = bool(others) and self.sees_tensors and call_record.hides_numbers(others, plain)
        hides = bool(secret) or has_numbers
        if not hides or (self.can_derive and all(t is None or at is not None for t, at in zip(unnamed, found))):
            return Saving(skeleton, found, hides), leaves, []
        for place in secret:
            leaves[place] = leaves[place].detach()
        anchors = [call_record.anchor(next(out for out in outputs if out is not None))] if has_numbers else []
        hidden = [leaves[place] for place in secret] + anchors
        return Saving(skeleton, found, hides, has_numbers), leaves + anchors, hidden


def restored(saving: Saving, leaves: Sequence[object]) -> Any:
    return tree.map_leaves(lambda leaf: leaves[leaf] if type(leaf) is Place else leaf, saving.tree)
