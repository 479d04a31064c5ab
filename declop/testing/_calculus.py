"""Checking a derivative against two oracles: autograd on `forward`, and finite differences.

Either oracle can be wrong: `forward` may hide work from autograd, and finite differences fail at a kink. So a rule is
compared with `forward` first, and finite differences decide which of the two is at fault.
"""

from __future__ import annotations

import abc
import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import attrs
import torch
from torch import Tensor

from .._compare.closeness import EPS32, EPS64, Difference, eps_of, rms, roughly_equal, widened
from .._compare.named import Inputs, Outputs, Run
from .._compare.tensors import numbers, position
from ._derivatives import Selector, gradient_name, jvp_of, tangent_name, vjp_of
from ._differences import Differences, Verdict, directions, typical
from ._trial import Trial
from ._variants import noise_for

_NAN_HINT = "0 * inf or 0 / 0, perhaps in the branch that torch.where does not take"


@attrs.frozen
class Problem:
    """A computation to differentiate. Its functions work on the very tensors that they are given."""

    trial: Trial
    op: Run
    reference: Run | None
    """The same as plain PyTorch code."""
    values: Run
    """What finite differences are taken of."""
    inputs: Inputs
    names: Sequence[str]
    chosen: Selector
    is_continuous: bool = True
    """False in the second order: the function is then a gradient, which jumps at a kink."""


class Claim(NamedTuple):
    """The derivative that the op or `forward` gives, on the inputs where it is most precise."""

    run: Run
    inputs: Inputs
    eps: float
    outputs: Outputs


class Fault(NamedTuple):
    text: str
    hint: str = ""
    in_forward: bool = False
    """Autograd's own derivative of `forward` is wrong in the same way."""
    is_certain: bool = False
    """It cannot be a matter of which one-sided slope to take at a kink."""


class Comparison(NamedTuple):
    verdicts: dict[str, Verdict]
    fault: Fault | None = None
    has_kink: bool = False


class DerivativeCheck(abc.ABC):
    """Checks one derivative against both oracles. A subclass says how to take it: in reverse or in forward mode."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.trial = problem, problem.trial
        self.own: Run = lambda inputs: self.trial.guarded(self.derivative(self.problem.op), inputs, aliased=False)
        self.reference = self.problem.reference
        """None where there is none, or where it has turned out to be wrong."""
        self.eps = max(eps_of(self.problem.inputs.values()), EPS32, self.trial.settings.rtol, self.trial.settings.atol)
        """A rule may compute in the sample's precision, whatever it is given."""
        self.unclear: list[str] = []
        """The inputs on which neither oracle could decide."""

    @abc.abstractmethod
    def derivative(self, run: Run, strict: bool = False) -> Run:
        """With respect to every input at once."""

    @abc.abstractmethod
    def terms(self, claim: Claim, name: str, direction: Tensor, differences: Differences) -> Tensor:
        """Numbers whose sum is the slope of the weighted outputs along a direction of one input."""

    @abc.abstractmethod
    def locate(self, claim: Claim, name: str, direction: Tensor, differences: Differences, step: float) -> str:
        """Where the derivative is furthest from the finite differences."""

    def judge(self, claim: Claim, name: str, along: Tensor, differences: Differences) -> tuple[Verdict, bool, float]:
        return differences.judge(name, along, self.terms(claim, name, along, differences), claim.eps)

    def run(self) -> Fault | None:
        """Raises what the op raises."""
        inputs = self.problem.inputs
        self.own(inputs)
        first = self._at(inputs)
        if first.fault is not None and first.fault.is_certain:
            return first.fault
        verdicts = [first.verdicts]
        if first.fault is not None or first.has_kink:
            # At a kink any slope between the two sides is right. Next to it, only one is.
            with contextlib.suppress(Exception):
                near = self._at(self._nudged(1))
                if near.fault is not None and (first.fault is not None or self._at(self._nudged(2)).fault):
                    return first.fault or near.fault._replace(text=f"Next to the sample, {near.fault.text}")
                verdicts.append(near.verdicts)
            if first.fault is not None and len(verdicts) == 1:
                return first.fault
        self.unclear = [n for n in self.problem.names if all(found.get(n) is not Verdict.AGREES for found in verdicts)]
        return None

    def _nudged(self, seed: int) -> Inputs:
        inputs = dict(self.problem.inputs)
        for index, name in enumerate(self.problem.names):
            tensor = inputs[name]
            size = max(2**-7, 8 * eps_of([tensor]))
            noise = noise_for(tensor, 1000 * seed + index) * noise_for(tensor, 2000 * seed + index).abs()
            moved = torch.where(tensor == 0, noise.abs() * typical(tensor), -tensor * noise.abs()) * size
            inputs[name] = torch.where(tensor.isfinite(), tensor + moved, tensor)
        return inputs

    def _widest(self, run: Run, inputs: Inputs) -> Inputs:
        """The inputs in float64, if the computation gives the same there."""
        wide = widened(inputs)
        with contextlib.suppress(Exception):
            if not self.trial.definition.is_random and roughly_equal(run(inputs), run(wide), inputs):
                return wide
        return inputs

    def _differences(self, inputs: Inputs) -> Differences:
        values = self.trial.on_copies(self.problem.values)
        best = self._widest(values, inputs)
        outputs = values(best)
        eps = max(eps_of([*best.values(), *outputs.values()]), self.trial.inner_eps, EPS64)
        floats = (numbers(v) for v in outputs.values() if isinstance(v, Tensor) and v.is_floating_point())
        if eps < EPS32 and all(torch.equal(n, n.float().double()) for n in floats):
            eps = EPS32  # It may have gone through float32 outside torch.
        return Differences(values, best, self.problem.chosen, min(eps, 2**-7))

    def _evaluate(self, run: Run, inputs: Inputs, eps: float) -> Claim:
        derivative = self.trial.on_copies(self.derivative(run))
        best = self._widest(derivative, inputs)
        return Claim(run, best, max(eps, eps_of(best.values()), self.trial.inner_eps, EPS32 / 16), derivative(best))

    def _against_reference(self, inputs: Inputs) -> Difference | None:
        if self.reference is None:
            return None
        expected = self.trial.on_copies(self.derivative(self.reference, strict=True))
        try:
            reference = self.trial.against("the derivative of forward", expected, inputs, slack=2, lenient=True)
        except Exception:  # forward is no code that autograd can follow
            self.reference = None
            return None
        return reference.difference(self.own(inputs))

    def _at(self, inputs: Inputs) -> Comparison:
        difference = self._against_reference(inputs)
        differences = self._differences(inputs)
        own = functools.cache(lambda: self._against_differences(self.problem.op, inputs, differences))
        if self.reference is None:
            return own()
        theirs = self._against_differences(self.reference, inputs, differences)
        if theirs.fault is not None and difference is None:
            if own().fault is None:  # as where forward gives NaN, and the rule a number
                return own()
            return theirs._replace(fault=theirs.fault._replace(in_forward=True))
        if difference is None:
            fault = self._where_smooth(inputs, differences) if theirs.has_kink else None
            return Comparison(dict.fromkeys(self.problem.names, Verdict.AGREES), fault, theirs.has_kink)
        if theirs.fault is not None and own().fault is None:
            self.reference = None
            return own()
        if theirs.fault is None and self._is_smooth_at_large(inputs, own):
            self.reference = None
            return own()
        is_clear = difference.not_finite or (theirs.fault is None and bool(self._where_smooth(inputs, differences)))
        is_certain = self.problem.is_continuous and is_clear
        return theirs._replace(fault=Fault(difference.text, difference.hint, is_certain=is_certain))

    def _is_smooth_at_large(self, inputs: Inputs, own: Callable[[], Comparison]) -> bool:
        """Whether the rule is right although the shortest finite differences agree with `forward`, and not with it.

        The result of a bisection moves in tiny steps, and autograd gives the slope of one step. Longer differences give
        the slope that matters. They are too coarse to tell nearly equal derivatives apart.
        """
        assert self.reference is not None
        ours, theirs = self.own(inputs), self.trial.on_copies(self.derivative(self.reference))(inputs)
        pairs = [(numbers(ours[name]), numbers(theirs[name])) for name in ours if name in theirs]
        if not any(rms(one - other) > 0.1 * rms(one) for one, other in pairs):
            return False
        found = own()
        return found.fault is None and all(found.verdicts[name] is Verdict.AGREES for name in self.problem.names)

    def _where_smooth(self, inputs: Inputs, differences: Differences) -> Fault | None:
        """Ties stay tied when all elements move together, so that even there the slope is defined."""
        if self.reference is None or not self.problem.is_continuous:
            return None
        own, theirs = self._evaluate(self.problem.op, inputs, self.eps), self._evaluate(self.reference, inputs, 0.0)
        for name in self.problem.names:
            tensor = differences.inputs[name]
            for direction in (tensor.isfinite().to(tensor.dtype) * typical(tensor), next(directions(tensor, 0))):
                verdict, has_kink, step = self.judge(own, name, direction, differences)
                if verdict is not Verdict.DISAGREES or has_kink:
                    continue
                if self.judge(theirs, name, direction, differences)[0] is Verdict.AGREES:
                    hint = "tied elements each get the whole derivative, which they must share"
                    return Fault(self.locate(own, name, direction, differences, step), hint, is_certain=True)
        return None

    def _against_differences(self, run: Run, inputs: Inputs, differences: Differences) -> Comparison:
        claim = self._evaluate(run, inputs, 0.0 if run is self.reference else self.eps)
        verdicts, has_kink = {}, False
        for index, name in enumerate(self.problem.names):
            tensor = differences.inputs[name]
            verdicts[name] = Verdict.UNCLEAR if tensor.numel() else Verdict.AGREES
            # A sum over one direction can hide an error by chance, and the more easily the coarser it is.
            for seed in range(index, index + 100 * (3 if max(claim.eps, differences.eps) > EPS32 else 2), 100):
                for direction in directions(tensor, seed) if tensor.numel() else ():
                    verdict, kink, step = self.judge(claim, name, direction, differences)
                    has_kink |= kink
                    if verdict is Verdict.DISAGREES:
                        text = self.locate(claim, name, direction, differences, step)
                        is_nan = not self.terms(claim, name, direction, differences).isfinite().all()
                        is_certain = is_nan and not kink and self.problem.is_continuous
                        fault = Fault(text, _NAN_HINT if is_nan else "", is_certain=is_certain)
                        return Comparison(verdicts, fault, has_kink)
                    if verdict is Verdict.AGREES:
                        verdicts[name] = verdict
                        break
        return Comparison(verdicts, None, has_kink)


def _worst(what: str, where: str, given: float, wanted: float) -> str:
    largest = f"{abs(given - wanted):.3g}, at {where}: {given:.6g} against {wanted:.6g}"
    return f"{what} differs from finite differences.\nThe largest error found is {largest}"


class ReverseCheck(DerivativeCheck):
    def derivative(self, run: Run, strict: bool = False) -> Run:
        return vjp_of(run, self.problem.names, self.problem.chosen, strict=strict)

    def terms(self, claim: Claim, name: str, direction: Tensor, differences: Differences) -> Tensor:
        along = numbers(direction)
        return (numbers(claim.outputs[gradient_name(name)]) * along).masked_fill(along == 0, 0).flatten()

    def locate(self, claim: Claim, name: str, direction: Tensor, differences: Differences, step: float) -> str:
        along = numbers(direction)

        def compare(indices: Tensor) -> tuple[float, float, float]:
            part = torch.zeros_like(along).flatten().index_copy(0, indices, along.flatten()[indices]).view(along.shape)
            part = (torch.view_as_complex(part) if direction.is_complex() else part).to(direction)
            slope = differences.slope(name, part, step)
            given = self.terms(claim, name, part, differences).sum().item()
            wanted = given if slope is None else slope.terms.sum().item()
            scale = along.flatten()[indices[0]].item() if len(indices) == 1 else 1.0
            return torch.inf if given != given else abs((given - wanted) / scale), given / scale, wanted / scale

        suspects = along.flatten().nonzero().flatten()
        while len(suspects) > 32:
            suspects = max(suspects.chunk(2), key=lambda half: compare(half)[0])
        (_, given, wanted), index = max(((compare(one), int(one)) for one in suspects.split(1)), key=lambda p: p[0][0])
        return _worst(gradient_name(name), position(index, along.shape), given, wanted)


class ForwardCheck(DerivativeCheck):
    def derivative(self, run: Run, strict: bool = False) -> Run:
        inputs = self.problem.inputs
        tangents = {name: noise_for(inputs[name], index) for index, name in enumerate(self.problem.names)}
        return jvp_of(run, tangents, self.problem.chosen, strict)

    def terms(self, claim: Claim, name: str, direction: Tensor, differences: Differences) -> Tensor:
        found = self.trial.on_copies(jvp_of(claim.run, {name: direction}, self.problem.chosen))(claim.inputs)
        return differences.weighted({output: found[tangent_name(output)] for output in differences.outputs})

    def locate(self, claim: Claim, name: str, direction: Tensor, differences: Differences, step: float) -> str:
        slope = differences.slope(name, direction, step)
        assert slope is not None
        given = self.terms(claim, name, direction, differences) / differences.weights
        wanted = slope.terms / differences.weights
        gaps = (given - wanted).abs().nan_to_num(torch.inf).masked_fill(differences.weights == 0, 0)
        index = worst = int(gaps.argmax())
        for output, value in differences.outputs.items():
            shape = numbers(value).shape
            if index < shape.numel():
                what = f"{tangent_name(output)}, for a tangent of {name},"
                return _worst(what, position(index, shape), given[worst].item(), wanted[worst].item())
            index -= shape.numel()
        raise AssertionError("every term belongs to an output")
