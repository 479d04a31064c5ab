"""What the values of one tensor of a sample say about the values that it may have.

A kernel may rely on a property that `forward` does not check: that edges are sorted, that rows are probabilities, that
a matrix is positive definite. No sample has such a property by chance, so derived inputs keep it. A sample may well be
positive by chance, so signs and magnitudes are not kept.

Offsets, log-probabilities, unit vectors, and symmetric and triangular matrices are kept too. Indices stay distinct if
`forward` stores values at them.
"""

from __future__ import annotations

import enum
import math
import re
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ..._compare.closeness import eps_of
from ..._compare.tensors import is_dense
from .._trial import Trial
from .contract import Contract

_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


class Content(enum.Enum):
    NUMBERS = enum.auto()
    """Floating or complex numbers, of any size."""
    MASK = enum.auto()
    """Two values, such as true and false, or 0 and minus infinity."""
    INDICES = enum.auto()
    """Whole numbers that may be positions, lengths or labels."""
    INTEGERS = enum.auto()
    """Whole numbers that are data, such as quantized weights."""
    OTHER = enum.auto()


def _content(name: str, tensor: Tensor, trial: Trial, contract: Contract) -> Content:
    if tensor.dtype is torch.bool:
        return Content.MASK
    if not tensor.numel() or name in trial.scratch:
        return Content.OTHER
    if tensor.is_complex():
        return Content.NUMBERS
    if not (tensor.dtype in _INTEGERS or (tensor.is_floating_point() and tensor.itemsize > 1)):
        return Content.OTHER
    values = tensor.cpu().double().unique()
    is_binary = values.tolist() == [0, 1] or ("mask" in name and values.tolist() in ([0], [1]))
    is_additive = len(values) == 2 and values[0] <= -1e4 and values[1] == 0
    if tensor.is_floating_point():
        if is_binary or is_additive:
            return Content.MASK
        if not values.isfinite().all():
            return Content.OTHER
        is_whole = len(values) > 1 and not values.frac().any()
        return Content.INDICES if is_whole and name not in trial.differentiable else Content.NUMBERS
    if is_binary and "mask" in name:
        return Content.MASK
    is_packed = tensor.itemsize < 4 and values.abs().max() >= 16
    is_data = contract.reads_all and not contract.has_indices
    is_arithmetic = all(t.dtype in _INTEGERS and t.dim() == tensor.dim() for t in trial.inputs.values())
    return Content.INTEGERS if is_packed or (is_arithmetic and is_data) else Content.INDICES


class Domain:
    """It works on the CPU, with real numbers in float64. `restore` gives the tensor's own dtype and device."""

    def __init__(self, name: str, trial: Trial, contract: Contract) -> None:
        self.name, self.tensor = name, trial.inputs[name]
        self.content = _content(name, self.tensor, trial, contract)
        self.values = self.load(self.tensor)
        self.properties: list[str] = []
        self.special = [value for value in trial.flat if type(value) is int]
        """Entries with these values may be markers, as `ignore_index` is."""
        self.checks_indices = contract.checks_indices
        if self.content in (Content.NUMBERS, Content.INDICES) and self.tensor.dim() and self.tensor.shape[-1] > 1:
            self._find_properties(is_alone=len(trial.inputs) == 1)
        if self.content is Content.INDICES:
            is_permutation = re.search("perm|order", name) is not None
            rows = self.values.reshape(-1, self.values.shape[-1] if self.values.dim() else 1).sort().values
            is_distinct = not ((rows.diff() == 0) & (rows[:, 1:] >= 0)).any()
            if is_distinct and (is_permutation or contract.needs_distinct_indices):
                self.properties.append("distinct")

    def load(self, tensor: Tensor) -> Tensor:
        if self.content is Content.NUMBERS:
            return tensor.cpu().to(torch.complex128 if tensor.is_complex() else torch.float64).resolve_conj()
        return tensor.cpu().long() if self.content in (Content.INDICES, Content.INTEGERS) else tensor.cpu()

    def restore(self, values: Tensor) -> Tensor:
        return values.to(self.tensor.dtype).to(self.tensor.device).contiguous()

    def _find_properties(self, is_alone: bool) -> None:
        values, found = self.values, self.properties
        if (values == values.flatten()[0]).all():
            return
        if not values.is_complex() and not is_alone and (values.shape[-1] > 2 or values.numel() > 15):
            is_offsets = self.content is Content.INDICES and values.dim() == 1
            if (values.diff() >= 0).all() and (values.numel() > 3 or is_offsets):
                found.append("sorted")
        if self.content is not Content.NUMBERS:
            return

        def is_near(sums: Tensor, wanted: float) -> bool:
            return bool(((sums - wanted).abs() < max(eps_of([self.tensor]), 1e-5)).all())

        if not values.is_complex() and (values >= 0).all() and is_near(values.sum(-1), 1):
            found.append("probabilities")
        elif not values.is_complex() and is_near(values.logsumexp(-1), 0):
            found.append("log-probabilities")
        elif is_near(values.abs().square().sum(-1), 1):
            found.append("unit rows")
        if values.dim() > 1 and values.shape[-1] == values.shape[-2]:
            if torch.allclose(values, values.mH, rtol=1e-4, atol=1e-6 * float(values.abs().max())):
                found.append("definite" if (torch.linalg.eigvalsh(values) > 0).all() else "symmetric")
            elif torch.equal(values, values.tril()) or torch.equal(values, values.triu()):
                found.append("lower" if torch.equal(values, values.tril()) else "upper")

    @property
    def is_matrix(self) -> bool:
        return not {"definite", "symmetric", "lower", "upper"}.isdisjoint(self.properties)

    def project(self, values: Tensor) -> Tensor:
        """Numbers near these that have the sample's properties. Raises if their shape rules that out."""
        has = self.properties.__contains__
        if self.is_matrix and values.shape[-1] != values.shape[-2]:
            raise ValueError("the matrix must stay square")
        if has("definite") or has("symmetric"):
            values = (values + values.mH) / 2
        elif has("lower") or has("upper"):
            values = values.tril() if has("lower") else values.triu()
        if self.is_matrix and not has("symmetric"):
            # A dominant diagonal makes the matrix definite and well conditioned.
            rest = values - values.diagonal(0, -2, -1).diag_embed()
            values = rest + values.abs().sum(-1).diag_embed()
        if has("probabilities"):
            values = values.abs() / values.abs().sum(-1, keepdim=True)
        elif has("log-probabilities"):
            values = values.log_softmax(-1)
        elif has("unit rows"):
            values = values / torch.linalg.vector_norm(values, dim=-1, keepdim=True)
        if has("sorted"):
            values = values.sort().values
        if self.content is Content.NUMBERS and not self.restore(values).isfinite().all():
            raise ValueError("the values are out of range")
        return values

    def resized(self, shape: Sequence[int], generator: torch.Generator) -> Tensor:
        """New values from the sample's range, in another shape."""
        values, count = self.values, math.prod(shape)
        if self.content is Content.OTHER or not (values.numel() and count):
            for dim, size in enumerate(shape):
                values = values.index_select(dim, torch.arange(size) % values.shape[dim])
            return values
        if self.content is not Content.NUMBERS or values.is_complex():
            drawn = values.flatten()[torch.randint(values.numel(), shape, generator=generator)]
            if self.content is Content.NUMBERS:
                drawn = drawn * torch.rand(shape, generator=generator, dtype=torch.float64).add(3).div(4)
            return self.project(drawn) if self.content is Content.NUMBERS else drawn
        # Points between the sample's sorted values have its distribution, and neither repeat nor form a pattern.
        ordered = values.flatten().sort().values
        if ordered[0] == ordered[-1]:
            ordered = torch.stack([ordered[0] * 0.5, ordered[0] if ordered[0] else ordered[0] + 1])
        place = torch.rand(shape, generator=generator, dtype=torch.float64) * (len(ordered) - 1)
        drawn = torch.lerp(ordered[place.long()], ordered[place.long() + 1], place.frac())
        if len(shape) > 1 and shape[-1] == shape[-2] > values.shape[-1] == values.shape[-2]:
            drawn *= values.shape[-1] / shape[-1]  # A contraction stays one.
        return self.project(drawn)

    def reindexed(self, values: Tensor, sizes: Mapping[int, int], generator: torch.Generator, spread: bool) -> Tensor:
        """Indices that are valid after dimensions have changed their size, from each key of `sizes` to its value.

        Nothing says which dimension they index. Smaller ones are always safe. Larger ones are tried, with `spread`,
        only if the reference would raise for those that are out of bounds.
        """
        if not (values.numel() and self.values.numel()):
            return values

        def are_markers(tensor: Tensor) -> Tensor:
            return (tensor < 0) | torch.isin(
                tensor, torch.tensor([v for v in self.special if v > 99], dtype=torch.long)
            )

        top = int(self.values.masked_fill(are_markers(self.values), 0).max())
        bound, moved = top + 1, values
        for old, new in sizes.items():
            if top == old:  # lengths or offsets
                bound, moved = new + 1, (values * new + old - 1) // old
            elif top < old and (new < bound or (spread and self.checks_indices and new > old)):
                bound, moved = max(new, 1), torch.randint(max(new, 1), values.shape, generator=generator)
                moved.view(-1)[-1] = bound - 1
        if "distinct" in self.properties:
            count = max(bound, values.numel() if self.values.unique().numel() == self.values.numel() else 0)
            count = max(count, values.shape[-1] if values.dim() else 1)
            moved = torch.randperm(count, generator=generator)
            moved = moved[torch.arange(values.numel()) % count].view(values.shape)
        moved = torch.where(are_markers(values), values, moved)
        if "sorted" in self.properties:
            moved = moved.sort().values
            if self.values.dim() == 1 and self.values[0] == 0 and "distinct" not in self.properties:
                moved[-1], moved[0] = bound - 1, 0
        return moved


def domains_of(trial: Trial) -> dict[str, Domain]:
    contract = trial.kept(Contract)
    return {name: Domain(name, trial, contract) for name, tensor in trial.inputs.items() if is_dense(tensor)}
