"""Telling a wrong result from another right one, where the reference jumps.

At a tie `topk` may choose either element, and at a kink any slope between the two sides is a gradient. Both show as a
jump in the reference when its inputs move by far less than their rounding.

Where torch documents the answer and nothing was rounded on the way, no other is excused. So `argmax` is the first of
equal maxima, `round` takes halves to the even side, and `>` is not `>=`.
"""

from __future__ import annotations

from collections.abc import Collection

import torch
from torch import Tensor

from ..._compare.closeness import EPS32, Reference, eps_of, gap_between, noise_like, rms, unit
from ..._compare.named import Outputs
from ..._compare.tensors import is_dense, numbers
from .._differences import typical


def _nearby(expected: Reference, names: Collection[str]) -> list[dict[str, Tensor]]:
    """The reference on its inputs, and then next to them. In float32 at least, if it takes that."""
    wide = {name: t.float() if name in names and t.itemsize == 2 else t for name, t in expected.inputs.items()}
    inputs = wide if expected.attempt(wide) else expected.inputs
    runs = [expected.attempt(inputs)]
    for attempt in range(8):
        moved = {}
        for index, name in enumerate(names):
            old = inputs[name]
            step = (8 if attempt % 2 else -8) * max(eps_of([old]), EPS32) * (old.abs() + typical(old))
            seed = 100 * (attempt // 2) + index
            moved[name] = old + step * noise_like(old, seed) * noise_like(old, seed + 50).abs()
        runs.append(expected.attempt(inputs | moved))
    return runs


def is_another_answer(expected: Reference, actual: Outputs, moving: Collection[str], together: bool) -> bool:
    """Whether the differences could come from choosing otherwise at ties of the inputs that are named `moving`.

    Whatever the choice, some totals stay the same: tied maxima share one gradient. That is tested for each output, or
    with `together` for all of them as one.
    """
    base, *others = _nearby(expected, moving)
    names = [name for name, value in actual.items() if isinstance(value, Tensor) and is_dense(value)]
    if not all(name in run for name in names for run in (base, *others)):
        return bool(base)  # Even the shape depends on the choice.
    jumps_somewhere = False
    for group in [names] if together else [[name] for name in names]:
        given = torch.cat([numbers(actual[name]).flatten() for name in group]).double()
        centre, *near = (torch.cat([run[name].flatten() for name in group]).double() for run in (base, *others))
        if (centre.isfinite() & ~given.isfinite()).any():
            return False
        given, centre, *near = (values.nan_to_num(0, 0, 0) for values in (given, centre, *near))
        is_whole = not any(actual[name].is_floating_point() or actual[name].is_complex() for name in group)
        rounding = max(4 * unit(expected.eps), 1e-4)
        step = 0.5 if is_whole else max(0.02, rounding) * max(rms(values) for values in (centre, *near))
        jumps = int(torch.stack([gap_between(values, centre) > step for values in near]).any(0).sum())
        if int((gap_between(given, centre) > step).sum()) > 4 * jumps:
            return False
        allowed = 0.5 if is_whole else rounding * float(max(torch.linalg.vector_norm(v) for v in (centre, *near)))
        is_conserved = all(abs(values.sum() - centre.sum()) <= allowed for values in near)
        if jumps and is_conserved and not is_whole and abs(given.sum() - centre.sum()) > 2 * allowed:
            return False
        jumps_somewhere |= jumps > 0
    return jumps_somewhere
