"""Which dimensions of a sample's tensors must change their size together, and the sample at other sizes.

An *axis* is a set of such dimensions, such as the two inner ones of a matrix product. Axes are found by trial: a set of
equal dimensions is one if `forward` still works when they all grow and when they all shrink.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, TypeAlias

import torch

from ..._compare.named import Inputs
from ..._compare.tensors import is_dense
from .._trial import Trial
from .contract import Contract
from .domains import Content, domains_of

Dimension: TypeAlias = tuple[str, int]
"""The name of a tensor, and a position in its shape."""
Sizes: TypeAlias = Mapping[Dimension, int]

_PROBES = 64


class SampleAxis(NamedTuple):
    size: int
    dimensions: tuple[Dimension, ...]
    """Those that have this size."""
    related: tuple[tuple[Dimension, int, int], ...] = ()
    """Others, each with a factor and an offset: one may be twice as long, or longer by one."""
    step: int = 1
    """`forward` takes only multiples of this."""

    def at(self, size: int) -> dict[Dimension, int]:
        related = {dimension: size * factor + offset for dimension, factor, offset in self.related}
        return dict.fromkeys(self.dimensions, size) | related

    def describe(self, size: int) -> str:
        name, dim = self.dimensions[0]
        return f"{name}.shape[{dim}] = {size}"


def dimensions_of(trial: Trial) -> dict[Dimension, int]:
    dense = {name: tensor for name, tensor in trial.inputs.items() if is_dense(tensor)}
    return {(name, dim): size for name, tensor in dense.items() for dim, size in enumerate(tensor.shape)}


def with_counts(trial: Trial, changes: Mapping[int, int], fields: bool) -> Trial:
    """An integer that equals a size, such as `num_classes`, follows that size."""
    count = len(trial.values) if fields else len(trial.signature.arguments)
    for position, value in enumerate(trial.values[:count]):
        if type(value) is int and value > 1 and value in changes:
            trial = trial.derive_with(position, changes[value])
        elif fields and type(value) in (tuple, list) and any(type(n) is int and n in changes for n in value):
            trial = trial.derive_with(position, type(value)(changes.get(n, n) if type(n) is int else n for n in value))
    return trial


def _candidates(sample: Trial, sizes: Sizes) -> Iterator[Trial]:
    """Guesses at a valid input of these sizes, with the most demanding first."""
    domains, old = sample.kept(domains_of), dimensions_of(sample)
    changes = {old[dimension]: size for dimension, size in sizes.items() if size != old[dimension]}
    indices = [name for name, domain in domains.items() if domain.content is Content.INDICES]
    generator = torch.Generator().manual_seed(sum(sizes.values()))
    values = {}
    for name, domain in domains.items():
        shape = [sizes.get((name, dim), size) for dim, size in enumerate(domain.values.shape)]
        values[name] = domain.values if shape == list(domain.values.shape) else domain.resized(shape, generator)
    is_counted = any(type(value) is int and value in changes for value in _flattened(sample.values))
    for spread in (True, False) if indices else (False,):
        moved = {name: domains[name].reindexed(values[name], changes, generator, spread) for name in indices}
        trial = sample.derive({name: domains[name].restore(tensor) for name, tensor in (values | moved).items()})
        yield with_counts(trial, changes, fields=False) if is_counted else trial
        if is_counted:
            yield from (with_counts(trial, changes, fields=True), trial)


def _flattened(values: Iterable[object]) -> list[object]:
    return [item for value in values for item in (value if isinstance(value, tuple | list) else [value])]


def resized(sample: Trial, sizes: Sizes) -> Trial | None:
    """The sample at other sizes, with new values of the same kind. None if `forward` takes no such input."""
    contract, candidates = sample.kept(Contract), _candidates(sample, sizes)
    try:
        return next((trial for trial in candidates if contract.expected(trial) is not None), None)
    except Exception:  # The values cannot keep their properties in that shape, or a validator refuses a field.
        return None


def cropped(trial: Trial, sizes: Sizes, start: int = 0) -> Inputs:
    """The tensors cut down to these sizes, with the values that they have."""
    inputs = dict(trial.inputs)
    for (name, dim), size in sizes.items():
        inputs[name] = inputs[name].narrow(dim, start, size)
    return {name: t if t is trial.inputs[name] else t.contiguous() for name, t in inputs.items()}


def _subsets(dimensions: list[Dimension]) -> Iterator[tuple[Dimension, ...]]:
    """The smallest first."""
    every = (itertools.combinations(dimensions, count) for count in range(1, len(dimensions)))
    return itertools.islice(itertools.chain.from_iterable(every), _PROBES)


def _accepted(sample: Trial, axis: SampleAxis, must_shrink: bool) -> SampleAxis | None:
    """`gather` takes an input that has more rows than its index, but that does not make those rows an axis."""
    taken = set(dimensions_of(sample).values())
    grown = next(size for size in itertools.count(axis.size + 1) if size not in taken and size % 2)
    divisors = sorted({2, *(v for v in sample.flat if type(v) is int and v > 1), *taken, axis.size} - {0, 1})
    steps = [1, *(step for step in divisors if axis.size % step == 0)]
    # The last step is the likeliest to work, and if it does not then none will.
    if len(steps) > 1 and not resized(sample, axis.at(axis.size * (3 if 2 * axis.size in taken else 2))):
        return None
    for step in steps:
        size = grown if step == 1 else axis.size + step
        if resized(sample, axis.at(size)):
            smaller = axis.size - step
            return (
                axis._replace(step=step)
                if not must_shrink or not smaller or resized(sample, axis.at(smaller))
                else None
            )
    return None


def _of_equal(sample: Trial, size: int, equal: list[Dimension]) -> list[SampleAxis]:
    whole = _accepted(sample, SampleAxis(size, tuple(equal)), must_shrink=False)
    found: list[SampleAxis] = []
    for subset in _subsets(equal):
        is_free = all(set(axis.dimensions).isdisjoint(subset) for axis in found)
        if is_free and (axis := _accepted(sample, SampleAxis(size, subset), must_shrink=True)):
            found.append(axis)
    return [*found, whole] if whole else found


def _of_ones(sample: Trial, ones: list[Dimension]) -> Iterator[SampleAxis]:
    """Some of these may be there to broadcast, and almost any part of them can grow. So only the largest part does."""
    for dim in sorted({dim for _, dim in ones}):
        alike = [dimension for dimension in ones if dimension[1] == dim]
        largest = max(sample.inputs[name].numel() for name, _ in alike)
        if largest == max(sample.inputs[name].numel() for name, _ in dimensions_of(sample)) or len(alike) > 1:
            subsets = [tuple(alike), *reversed(list(_subsets(alike)))][:8]
            yield from itertools.islice(filter(None, (_accepted(sample, SampleAxis(1, s), False) for s in subsets)), 1)


def _of_related(sample: Trial, groups: Mapping[int, list[Dimension]], placed: set[Dimension]) -> Iterator[SampleAxis]:
    """Dimensions that cannot change alone may be a multiple of others, or one longer."""
    left = {size: [d for d in equal if d not in placed] for size, equal in groups.items() if size > 1}
    for small, large in itertools.combinations(sorted(size for size in left if left[size]), 2):
        if large % small == 0 or large == small + 1:
            factor, offset = (1, 1) if large % small else (large // small, 0)
            related = tuple((dimension, factor, offset) for dimension in left[large])
            if axis := _accepted(sample, SampleAxis(small, tuple(left[small]), related), must_shrink=False):
                yield axis


def axes_of(sample: Trial) -> list[SampleAxis]:
    contract, sizes = sample.kept(Contract), dimensions_of(sample)
    groups: dict[int, list[Dimension]] = {}
    for dimension, size in sizes.items():
        if size and dimension[0] not in contract.unread:
            groups.setdefault(size, []).append(dimension)
    if not contract.validates:
        return _batch_axis(sample, sizes)
    found = [axis for size, equal in groups.items() if size > 1 for axis in _of_equal(sample, size, equal)]
    found += _of_related(sample, groups, {dimension for axis in found for dimension in axis.dimensions})
    return [*found, *_of_ones(sample, groups.get(1, []))]


def _batch_axis(sample: Trial, sizes: Sizes) -> list[SampleAxis]:
    """Native code may crash on sizes that it is not meant for. Only a leading dimension is safe to guess."""
    shapes = {tensor.shape for tensor in sample.inputs.values() if is_dense(tensor)}
    first = next(iter(sample.inputs.values()), None)
    if first is None or not (is_dense(first) and first.dim() and first.numel()):
        return []
    has_counts = any(type(value) is int and value > 1 for value in _flattened(sample.flat))
    has_indices = any(domain.content is Content.INDICES for domain in sample.kept(domains_of).values())
    equal = tuple(dimension for dimension, size in sizes.items() if size == len(first))
    is_batch = all(dim == 0 for _, dim in equal) and (first.dim() > 1 or len(shapes) == 1)
    return [SampleAxis(len(first), equal)] if is_batch and not (has_counts or has_indices) else []


def count_elements(sample: Trial, sizes: Sizes) -> int:
    shapes: dict[str, list[int]] = {}
    for dimension, size in dimensions_of(sample).items():
        shapes.setdefault(dimension[0], []).append(sizes.get(dimension, size))
    return sum(map(math.prod, shapes.values()))
