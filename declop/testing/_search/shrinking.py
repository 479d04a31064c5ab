"""Making an input on which a kernel fails small and plain, and writing it as code."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Callable, Iterator

import attrs
import torch
from torch import Tensor

from ..._compare.named import Inputs
from ..._compare.tensors import is_dense
from ..._types import tree
from .._report import Failed
from .._trial import Trial, Verbatim
from .axes import SampleAxis, axes_of, cropped, dimensions_of
from .case import Case
from .domains import Content, Domain, domains_of

_LISTED = 40
"""So many elements of a tensor are written out."""


class _Shrinker:
    def __init__(self, sample: Trial, case: Case, failure: Failed, judge: Callable[[Case], Failed | None]) -> None:
        self.sample, self.case, self.failure, self.judge = sample, case, failure, judge
        self.domains: dict[str, Domain] = sample.kept(domains_of)

    def still_fails(self, inputs: Inputs) -> bool:
        """If so, these inputs replace the case's. An error is not traded for a wrong value, or the reverse."""
        with contextlib.suppress(Exception):
            case = attrs.evolve(self.case, trial=self.case.trial.derive(inputs))
            failure = self.judge(case)
            if failure is not None and ("it raises" in failure.problem) == ("it raises" in self.failure.problem):
                self.case, self.failure = case, failure
                return True
        return False

    def _cut(self, axis: SampleAxis, size: int, start: int = 0) -> bool:
        trial, sizes = self.case.trial, axis.at(size)
        inputs, old = cropped(trial, sizes, start), dimensions_of(trial)[axis.dimensions[0]]
        for name, domain in self.domains.items():
            if domain.content is Content.INDICES and inputs[name].numel() and size <= inputs[name].max() <= old:
                if not domain.checks_indices or domain.properties:
                    return False
                inputs[name] = torch.where(inputs[name] >= size, inputs[name] % size, inputs[name])
            elif domain.properties and inputs[name] is not trial.inputs[name] and domain.content is Content.NUMBERS:
                with contextlib.suppress(ValueError):
                    inputs[name] = domain.project(domain.load(inputs[name])).to(inputs[name])
        return self.still_fails(inputs)

    def shorten(self, axis: SampleAxis) -> None:
        size = dimensions_of(self.case.trial)[axis.dimensions[0]]
        if size <= axis.step:
            return
        starts = range(size) if size <= 8 and axis.step == 1 and not axis.related else [0]
        if any(self._cut(axis, axis.step, start) for start in starts):
            return
        # A fault of the last block shows at scattered sizes, and one of a limit at every size above it.
        low, high = 1, size // axis.step
        if any(self._cut(axis, count * axis.step) for count in (2, 3) if count < high):
            return
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if self._cut(axis, middle * axis.step) else (middle, high)

    def _plainer(self, tensor: Tensor) -> Iterator[Tensor]:
        if tensor.numel() > 8:
            yield torch.ones_like(tensor)
        if tensor.numel() <= _LISTED and tensor.is_floating_point():
            for digits in (1, 3):
                rounded = [float(f"{value:.{digits}g}") for value in tensor.flatten().tolist()]
                yield tensor.new_tensor(rounded).view(tensor.shape)

    def simplify(self) -> None:
        for name, domain in self.domains.items():
            if domain.content is Content.NUMBERS and not domain.properties and name in self.case.trial.inputs:
                any(self.still_fails({name: plain}) for plain in self._plainer(self.case.trial.inputs[name]))


def shrunk_case(
    sample: Trial, case: Case, failure: Failed, judge: Callable[[Case], Failed | None]
) -> tuple[Case, Failed]:
    """A smaller case on which `judge` still finds the fault, and what it finds there."""
    shrinker = _Shrinker(sample, case, failure, judge)
    if dimensions_of(case.trial).keys() == dimensions_of(sample).keys():
        for axis in sample.kept(axes_of):
            sizes = dimensions_of(shrinker.case.trial)
            if all(sizes[dimension] == size for dimension, size in axis.at(sizes[axis.dimensions[0]]).items()):
                shrinker.shorten(axis)
    shrinker.simplify()
    return shrinker.case, shrinker.failure


def _number(value: float, dtype: torch.dtype) -> Verbatim:
    """With the fewest digits that give the same number in this dtype."""
    if value != value or abs(value) == torch.inf:
        return Verbatim(f"float('{value}')")
    options = (float(f"{value:.{digits}g}") for digits in range(1, 18))
    return Verbatim(repr(next(option for option in options if torch.tensor(option, dtype=dtype).item() == value)))


def _code(leaf: object) -> object:
    if isinstance(leaf, enum.Enum):
        return Verbatim(f"{type(leaf).__name__}.{leaf.name}")
    if not isinstance(leaf, Tensor):
        return leaf
    if not is_dense(leaf):
        raise ValueError("it has no short form")
    options = "" if leaf.dtype is torch.float32 else f", dtype={leaf.dtype}"
    options += "" if leaf.is_cpu else f", device='{leaf.device}'"
    if (leaf == 1).all():
        return Verbatim(f"torch.ones({list(leaf.shape)}{options})")
    if leaf.numel() > _LISTED:
        raise ValueError("it has no short form")
    values = leaf.tolist()
    if leaf.numel() and leaf.dtype in (torch.int64, torch.bool) and leaf.is_cpu:
        options = ""
    if leaf.is_floating_point():
        values = tree.map_leaves(lambda value: _number(value, leaf.dtype), values)
    return Verbatim(f"torch.tensor({values!r}{options})")


def as_code(trial: Trial) -> str | None:
    """The call as a Python expression, if its tensors are small or plain enough to write out."""
    try:
        args, kwargs = trial.signature.rebuild(trial.flat)
        words = [repr(tree.map_leaves(_code, value)) for value in args]
        words += [f"{name}={tree.map_leaves(_code, value)!r}" for name, value in kwargs.items()]
    except Exception:
        return None
    return f"{trial.op!r}({', '.join(words)})"
