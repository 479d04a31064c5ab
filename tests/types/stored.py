"""A model that calls an op of every kind. A new process imports this for the ops alone."""

import torch
from torch import Tensor

from declop._types import tree

from .kinds import KINDS, define, squared, t, tensors

torch.manual_seed(0)
VALUES = {name: make() for name, (_, make) in KINDS.items()}


def _settings(value):
    """A number that depends on every part of a value that is not a tensor."""
    return sum(map(ord, repr(tree.map_leaves(lambda leaf: 0 if isinstance(leaf, Tensor) else leaf, value))))


def _define(name, annotation):
    def forward(self, x, value):
        return {"x": x + _settings(value)}, squared(value)

    annotations = {"x": Tensor, "value": annotation, "return": tuple[dict[str, Tensor], annotation]}
    return define(name, forward, "stored", annotations, __qualname__=name)


OPS = {name: _define(name, annotation) for name, (annotation, _) in KINDS.items()}


def _tensors_of(value):
    """`tensors`, in a form that Dynamo traces."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in _tensors_of(item)]
    if isinstance(value, dict):
        return _tensors_of(list(value.values()))
    return _tensors_of([getattr(value, name) for name in getattr(type(value), "__match_args__", ())])


class Everything(torch.nn.Module):
    def forward(self, x):
        return _tensors_of([OPS[name].apply(x, value) for name in OPS for value in VALUES[name]])


def inputs():
    return (t(),)


def expected(x):
    return tensors([OPS[name]().forward(x, value) for name in OPS for value in VALUES[name]])
