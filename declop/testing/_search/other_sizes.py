"""A sample at other sizes: each axis at 1, around the usual block sizes and far beyond, and all axes at once.

Long axes are also combined with negative, large and tied values, and with bfloat16. Last come an empty dimension, an
argument that broadcasts, a size that divides another as with shared attention heads, and one more leading dimension.
For these a kernel may raise any error, but must not give a wrong result.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

import attrs
import torch

from ..._compare.named import Inputs
from ..._compare.tensors import is_dense
from .._trial import Trial
from . import other_values
from .axes import Dimension, SampleAxis, axes_of, count_elements, cropped, dimensions_of, resized
from .case import Case
from .contract import Contract
from .domains import domains_of

_LADDER = (1, 2, 7, 8, 17, 33, 64, 129, 257, 1025, 4097, 8193, 65537)
"""Tried in this order, for as long as the op is fast enough."""
_BETWEEN = (3, 9, 16, 31, 32, 65, 100, 127, 128, 256, 513, 1024, 2049)
_ELEMENTS = 140_000

_BLOCKS = "the last, partial block is dropped or not masked, or a loop stops after a fixed number of elements"
_ONE = "a dimension of size 1 is squeezed away or taken for one that broadcasts, or it divides by the size minus 1"
_SUMS = "it sums in the dtype of its arguments. Accumulate in float32, or name the kernel's `dtypes`"
_SHAPES = "it assumes shapes that forward does not require. Handle these too, or raise an error for them in forward"

Affordable = Callable[[float], bool]
"""Whether there is time and memory for an input that is so many times larger than the last one."""


def _at(sample: Trial, sizes: dict[SampleAxis, int]) -> Case | None:
    """Where that would be too large, the other axes are made small."""
    wanted = {axis: size + -size % axis.step for axis, size in sizes.items()}
    chosen = {dimension: size for axis, new in wanted.items() for dimension, size in axis.at(new).items()}
    others = [axis for axis in sample.kept(axes_of) if chosen.keys().isdisjoint(axis.at(1)) and axis.size > 2]
    for axis in sorted(others, key=lambda axis: -axis.size):
        if count_elements(sample, chosen) > _ELEMENTS // 16:
            chosen = axis.at(max(2, axis.step)) | chosen
    trial = resized(sample, chosen) if count_elements(sample, chosen) <= _ELEMENTS else None
    if trial is None:
        return None
    label, largest = " and ".join(axis.describe(size) for axis, size in wanted.items()), max(wanted.values())
    return Case(
        label,
        trial,
        _ONE if largest == 1 else _BLOCKS,
        is_mild=largest in (1, 7, 33, 129),
        has_gradients=largest < 10_000,
    )


def _with_other_values(sample: Trial, case: Case) -> Iterator[Case]:
    """Some faults need both several blocks and certain values, as when the last block is padded with zeros."""
    prefix = f"{case.label} and "
    for change in (other_values.NEGATIVE, other_values.LARGE, other_values.TIES):
        for other in other_values.changed_numbers(sample, case.trial, change, prefix):
            yield attrs.evolve(other, cause=f"{_BLOCKS}, or blocks are combined wrongly", is_mild=False)
    yield from (attrs.evolve(c, is_mild=False) for c in other_values.other_masks(sample, case.trial, prefix))


def _long_sum(sample: Trial, case: Case) -> Iterator[Case]:
    """A sum of positive terms in bfloat16 stops growing at 256 times their size."""
    base, prefix = other_values.in_dtype(case.trial, torch.bfloat16), f"{case.label} and "
    prefix += "" if base is None else "bfloat16 and "
    for other in other_values.changed_numbers(sample, base or case.trial, other_values.POSITIVE, prefix):
        yield attrs.evolve(other, cause=_SUMS, is_mild=False)


def _along(sample: Trial, axis: SampleAxis, is_affordable: Affordable, is_thorough: bool) -> Iterator[Case]:
    limit = axis.size if sample.kept(Contract).unread else _LADDER[-1]
    reached: dict[int, Case] = {}
    for size in _LADDER:
        if size > limit or (reached and size > 33 and not is_affordable(size / max(reached))):
            break
        if case := _at(sample, {axis: size}):
            yield case
            reached[size] = case
    if reached and is_thorough:
        top = max(reached)
        yield from _with_other_values(
            sample, reached[max(size for size in reached if size <= 257 or size == min(reached))]
        )
        yield from _long_sum(sample, reached[max(size for size in reached if size <= 4097 or size == min(reached))])
        yield from filter(
            None, (_at(sample, {axis: size}) for size in _BETWEEN if 4 * size <= max(top, 128) <= 4 * limit)
        )


def _independent(axes: list[SampleAxis]) -> list[SampleAxis]:
    chosen: list[SampleAxis] = []
    for axis in axes:
        if all(axis.at(1).keys().isdisjoint(other.at(1)) for other in chosen):
            chosen.append(axis)
    return chosen


def _together(sample: Trial, axes: list[SampleAxis]) -> Iterator[Case]:
    """Equal sizes hide mixed-up dimensions from shape checks, and tiles are only combined where two axes are long."""
    for size in (1, 4, 16, 32) if len(axes) > 1 else ():
        if case := _at(sample, dict.fromkeys(axes, size)):
            yield attrs.evolve(case, is_mild=False)
    for sizes in ((131, 67, 35), (35, 67, 131), (19, 35, 11), (5, 7, 3)) if len(axes) > 1 else ():
        if case := _at(sample, {axis: sizes[index % 3] for index, axis in enumerate(axes)}):
            yield case


def _with_properties(sample: Trial, tensors: Inputs) -> Trial | None:
    """Cutting or flipping a tensor can leave it unsorted or indefinite. None if its new shape cannot be mended."""
    domains = sample.kept(domains_of)
    try:
        mended = {name: domains[name].project(domains[name].load(tensor)) for name, tensor in tensors.items()}
    except ValueError:
        return None
    return sample.derive({name: domains[name].restore(values) for name, values in mended.items()})


def _other_shapes(sample: Trial, axes: list[SampleAxis]) -> Iterator[Case]:
    """Shapes that `forward` may take only because torch's functions are general."""
    dense = {name: tensor for name, tensor in sample.inputs.items() if is_dense(tensor) and tensor.numel()}
    for axis in axes:
        if trial := resized(sample, axis.at(0)):
            yield Case(axis.describe(0), trial, "it does not expect an empty dimension", True, True)
    sizes, shapes = dimensions_of(sample), [tensor.shape for tensor in dense.values()]
    broadcast: list[Dimension] = []
    for (name, dim), size in sizes.items():
        if name in dense and name not in sample.mutable and size > 1 and shapes.count(dense[name].shape) > 1:
            broadcast.append((name, dim))
    # The spare memory behind each copy is enough for a kernel that overlooks the broadcast, if the sample is small.
    is_small = all(tensor.numel() * tensor.itemsize <= 4096 for tensor in dense.values())
    for name, dim in broadcast[:8]:
        if trial := _with_properties(sample, {name: cropped(sample, {(name, dim): 1})[name]}):
            yield Case(f"{name} broadcast along dimension {dim}", trial, _SHAPES, True, not is_small, is_mild=True)
    # One size may have to divide another, as that of shared attention heads does. With 1 or all, any grouping is right.
    shared = [(name, dim) for (name, dim), size in sizes.items() if name in dense and size == 1]
    shared += [dimension for dimension in broadcast if sizes[dimension] > 2 and sizes[dimension] % 2 == 0]
    for name, dim in shared[:8]:
        if trial := resized(sample, {(name, dim): 2}):
            yield Case(f"{name}.shape[{dim}] = 2", trial, _SHAPES, True, True, is_mild=True)
    first = next(iter(dense.values()), None)
    if first is not None and first.dim():
        alike = [name for name, t in dense.items() if t.dim() and t.shape == first.shape[: t.dim()]]
        for names in dict.fromkeys([tuple(n for n in alike if dense[n].shape == first.shape), tuple(alike)]):
            if trial := _with_properties(sample, {n: torch.stack([dense[n], dense[n].flip(0)]) for n in names}):
                yield Case(f"one more dimension in {', '.join(names)}", trial, _SHAPES, True, True, is_mild=True)


def other_sizes(sample: Trial, is_affordable: Affordable) -> Iterator[Case]:
    contract, axes = sample.kept(Contract), sample.kept(axes_of)
    independent = _independent(axes)
    for axis in axes[:8]:
        yield from _along(sample, axis, is_affordable, is_thorough=axis in independent)
    if contract.validates and not contract.unread:
        yield from _together(sample, independent)
        yield from _other_shapes(sample, independent)
