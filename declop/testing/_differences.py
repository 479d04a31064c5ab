"""Finite differences that estimate their own error, so that a derivative is rejected only on clear evidence.

`gradcheck` has one step size and one tolerance, and needs float64. This tries several steps along random directions,
notices kinks, and may answer that it cannot tell.
"""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .._compare.closeness import EPS32, rms, unit
from .._compare.named import Inputs, Run
from .._compare.tensors import numbers
from ._derivatives import Selector, differentiated, weights_for
from ._variants import noise_for


class Verdict(enum.Enum):
    AGREES = enum.auto()
    UNCLEAR = enum.auto()
    DISAGREES = enum.auto()


class Slope(NamedTuple):
    """The derivative of the weighted sum of the outputs, along one direction, from one step."""

    terms: Tensor
    """One for each element of each output."""
    error: float
    is_steady: bool
    """Halving the step changed little, so that the step is short enough to mean something."""
    has_kink: bool


def _norm(values: Tensor) -> float:
    return float(rms(values) * values.numel() ** 0.5)


def typical(tensor: Tensor) -> float:
    sizes = tensor.detach().abs().cpu().double().flatten()
    sizes = sizes[sizes.isfinite() & (sizes > 0)]
    return sizes.median().item() if sizes.numel() else 1.0


def directions(tensor: Tensor, seed: int) -> Iterator[Tensor]:
    """One direction that moves every element, and one that keeps each element's sign, for ops with a domain."""
    noise, size = noise_for(tensor, seed), tensor.abs().nan_to_num(0, 0)
    yield noise * size.clamp(min=typical(tensor)) * tensor.isfinite()
    yield noise * size


class Differences:
    """The finite differences of one run around some inputs. `eps` is the precision to which the run computes."""

    def __init__(self, run: Run, inputs: Inputs, chosen: Selector, eps: float) -> None:
        self.run, self.inputs, self.chosen, self.eps = run, inputs, chosen, eps
        self.outputs = {name: value.detach() for name, value in differentiated(run(inputs), chosen).items()}
        self.weights = self.joined({name: weights_for(name, value) for name, value in self.outputs.items()})
        self.centre = self._masked(self.joined(self.outputs))
        self.level = _norm(self.weights * self.centre)
        sizes = (2**-20, 2**-13, 2**-9, 2**-6, 2**-3)
        self.steps = [step for step in sizes if step >= min(256 * eps, 2**-3)]

    def joined(self, values: dict[str, Tensor]) -> Tensor:
        parts = [numbers(values[name]).flatten() for name in self.outputs]
        return torch.cat(parts) if parts else torch.zeros(0, dtype=torch.float64, device="cpu")

    def _masked(self, values: Tensor) -> Tensor:
        return values.masked_fill(self.weights == 0, 0)

    def weighted(self, values: dict[str, Tensor]) -> Tensor:
        return self.weights * self._masked(self.joined(values))

    def _at(self, name: str, direction: Tensor, step: float) -> Tensor:
        tensor = self.inputs[name]
        return self._masked(self.joined(self.run(self.inputs | {name: tensor + direction.to(tensor.dtype) * step})))

    def slope(self, name: str, direction: Tensor, step: float) -> Slope | None:
        """None where a step leaves the op's domain, or changes the shape of its result."""
        with contextlib.suppress(Exception):
            up, down, half_up, half_down = (self._at(name, direction, step * part) for part in (1, -1, 0.5, -0.5))
            coarse, fine = (up - down) / (2 * step), (half_up - half_down) / step
            # Curvature halves with the step and a kink does not, so this keeps only the jump in slope.
            jump = (4 * (half_up + half_down) - (up + down) - 6 * self.centre) / step
            if jump.isfinite().all():
                rounding = 2 * self.eps * self.level / step
                drift, kink, size = (_norm(self.weights * values) for values in (fine - coarse, jump, fine))
                terms = self.weights * (4 * fine - coarse) / 3
                error = 4 * (drift + kink / 2 + rounding)
                return Slope(terms, error, drift <= 0.05 * size + rounding, kink > 1e-3 * size + 16 * rounding)
        return None

    def judge(self, name: str, direction: Tensor, claimed: Tensor, eps: float) -> tuple[Verdict, bool, float]:
        """Compare the terms that a rule claims for a slope, at precision `eps`. One step that agrees closely is enough.

        Returns the verdict, whether the slope that it rests on has a kink, and the step of that slope.
        """
        verdict = no_slope = Verdict.UNCLEAR, False, 0.0
        sharp = 0.01 if max(eps, self.eps) <= 2 * EPS32 else 0.25
        refuting = None
        for step in self.steps:
            slope = self.slope(name, direction, step)
            if slope is None:
                continue
            magnitude = _norm(claimed) + _norm(slope.terms)
            allowed = slope.error + 4 * unit(eps) * magnitude + min(eps, EPS32) * 4 * self.level
            if abs(claimed.sum() - slope.terms.sum()) <= allowed:
                # If the true slope is zero, the size of the outputs gives the scale.
                size = max(_norm(slope.terms), _norm(claimed), 0.01 * self.level)
                # A solver's result moves in tiny stairs. A short step measures one stair, and a long one the slope.
                is_stair = refuting is not None and slope.is_steady and _norm(refuting - slope.terms) > 0.1 * size
                if allowed <= (0.25 if is_stair else sharp) * size:
                    return Verdict.AGREES, slope.has_kink, step
                verdict = (Verdict.UNCLEAR, slope.has_kink, step) if verdict is no_slope else verdict
            elif slope.is_steady and verdict[0] is Verdict.UNCLEAR:
                verdict, refuting = (Verdict.DISAGREES, slope.has_kink, step), slope.terms
        return verdict
