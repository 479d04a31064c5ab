"""Cutting a large sample down to a small one of the same kind, for checks that run the op hundreds of times."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping

import torch

from .._trial import Trial
from .axes import cropped, dimensions_of, with_counts
from .contract import has_finite_values, uses_pointers

SMALL = 2**11
"""A sample with no more elements than this is left as it is."""


def _cut(trial: Trial, changes: Mapping[int, int]) -> Iterator[Trial]:
    """With every dimension whose size is a key cut to its value. Indices that point past the end wrap around."""
    sizes = {dimension: changes[size] for dimension, size in dimensions_of(trial).items() if size in changes}
    inputs = cropped(trial, sizes)
    for name, tensor in inputs.items():
        if tensor.dtype in (torch.int32, torch.int64) and tensor.numel():
            top = int(tensor.max())
            for old, new in sorted(changes.items()):
                if top == old:
                    inputs[name] = (tensor * new + old - 1) // old
                elif new <= top < old:
                    inputs[name] = torch.where(tensor >= new, tensor % new, tensor)
    smaller = trial.derive(inputs)
    yield smaller
    if any(type(value) is int and value in changes for value in trial.flat):
        with contextlib.suppress(Exception):  # a validator
            yield with_counts(smaller, changes, fields=True)


def _changes(trial: Trial) -> Iterator[dict[int, int]]:
    """The largest dimensions first, each alone and then with those that it is a multiple of."""
    sizes = sorted(set(dimensions_of(trial).values()), reverse=True)
    for size in sizes:
        smaller = [new for new in (5, 6, 7, 8, 12, 16, 32, 64, 128, 256) if 2 * new <= size]
        for new in sorted(smaller, key=lambda new: new in sizes)[:7]:
            yield {size: new}
        for other in (other for other in sizes if 4 <= other < size and size % other == 0):
            for factor in (factor for factor in (16, 4, 2) if other % factor == 0 and other > factor):
                yield {size: size // factor, other: other // factor}


def _smaller(trial: Trial, is_finite: bool) -> Trial | None:
    for changes in _changes(trial):
        for other in _cut(trial, changes):
            with contextlib.suppress(Exception):
                if not set(trial.impls) <= set(other.impls):
                    continue
                if has_finite_values(other.run_on(other.reference, other.copied(other.inputs))) or not is_finite:
                    return other
    return None


def reduced(trial: Trial) -> Trial:
    """A corner of the sample that `forward` takes, and that still reaches each of its kernels."""
    if trial.elements <= SMALL or not trial.impls or trial.reference.name != "forward":
        return trial
    if trial.error_from(trial.reference) or uses_pointers(trial, functools.partial(trial.run_on, trial.reference)):
        return trial
    is_finite = has_finite_values(trial.runner(trial.reference)(trial.inputs))
    while trial.elements > SMALL and (smaller := _smaller(trial, is_finite)):
        trial = smaller
    return trial
