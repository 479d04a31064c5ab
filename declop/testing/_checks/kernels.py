"""Every kernel that can run here computes what `forward` computes."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from ..._compare.closeness import difference_in_form, eps_of
from ..._compare.tensors import numbers, position
from ..._torch import keys
from .._errors import first_line, is_refusal, raised
from .._report import Failed, Finding, Passed, Skipped
from .._trial import Trial, Way
from . import OWN_FAULTS, check
from ._support import runnable
from .determinism import determinism, is_repeatable


@check(rank=10)
def kernels(trial: Trial) -> Iterator[Finding]:
    yield from _out_of_reach(trial)
    working = list(runnable(trial))
    for way in trial.ways:
        if way not in working:
            yield _why_not(trial, way)
    reference = trial.reference
    if len(trial.ways) == 1 and working:
        lacking = "" if trial.definition.has_body else ", and forward has no body"
        yield Skipped(f"{reference.name} is the only kernel here{lacking}", unless_covered=True)
    elif reference.name in trial.blamed(determinism):
        yield Skipped(f"{reference.name} fails the check determinism")
    elif reference in working:
        for way in working[:-1]:
            yield from _compare(trial, way, reference)


def _out_of_reach(trial: Trial) -> Iterator[Skipped]:
    reached = {way.name for way in trial.ways}
    for kernel in trial.operator.kernels:
        target = kernel.target
        if isinstance(target, type):
            reason = f"no sample is a {target.__name__}" if issubclass(target, Tensor) else "it is a mode's kernel"
        elif keys.covers(target, trial.backend):
            reason = "its `when` holds for no sample"
        else:
            reason = f"no sample is on {keys.method_name(target)}" if target in keys.BACKENDS else f"it serves {target}"
        if kernel.method.name not in reached:
            yield Skipped(reason, kernel.method.name, unless_covered=True)


def _why_not(trial: Trial, way: Way) -> Finding:
    try:
        trial.runner(way)(trial.point)
    except OWN_FAULTS as error:
        return Failed(way.name, raised(error), "it returns another structure or type than forward's annotation")
    except Exception as error:
        if way == trial.reference and is_refusal(error):
            return Skipped(f"{way.name} refuses the sample: {first_line(error)}")
        remedy = "if it is not meant for such arguments, say so with @declop.kernel(..., when=...)"
        return Failed(way.name, raised(error), f"another kernel takes this sample; {remedy}")
    return Failed(way.name, "raises in some runs and not in others", "it keeps state between calls")


def _compare(trial: Trial, way: Way, reference: Way) -> Iterator[Finding]:
    definition = trial.definition
    is_comparable = not definition.options.effects or (is_repeatable(trial, reference) and is_repeatable(trial, way))
    for needs in trial.needs_patterns:
        try:
            actual = trial.runner(way, needs)(trial.point)
        except Exception as error:
            yield Failed(way.name, trial.under(needs) + raised(error), "a branch on `needs` is wrong")
            return
        expected = trial.against(reference.name, trial.runner(reference, needs))
        if definition.is_random or not is_comparable:
            difference = difference_in_form(actual, expected.outputs, reference.name)
            if definition.is_random and difference is not None and not _has_fixed_form(trial, reference):
                yield Skipped("the shape of its result is random", way.name)
                return
        else:
            difference = expected.difference(actual)
        if difference is not None:
            cause = difference.hint or f"{way.name} does not compute what {reference.name} does"
            if difference.name.startswith("residuals"):
                cause = f"all kernels must agree on the residuals, which backward reads; {cause}"
            yield Failed(way.name, trial.under(needs) + difference.text, cause)
            return
    if not is_comparable:
        yield Skipped("its effects change its results, so only their shapes and dtypes are compared", way.name)
    elif definition.is_random and (problem := _in_distribution(trial, way, reference)):
        yield Failed(way.name, problem, "it may draw other numbers, but from the same distribution: check its scale")
    else:
        yield Passed(way.name)


def _has_fixed_form(trial: Trial, way: Way) -> bool:
    first, *others = (trial.runner(way, seed=seed)(trial.point) for seed in range(8))
    return not any(difference_in_form(other, first, "") for other in others)


def _moments(trial: Trial, way: Way, seeds: range) -> dict[tuple[str, str], tuple[Tensor, Tensor]]:
    """For each result, the mean and the variance of its value and of its size, over many draws."""
    sums: dict[tuple[str, str], Tensor] = {}
    for seed in seeds:
        for name, value in trial.run_on(way, trial.fresh(trial.point), seed=seed).items():
            if isinstance(value, Tensor) and not name.startswith("residuals"):
                drawn = numbers(value).double().nan_to_num(0, 0, 0)
                for key, values in (((name, "mean"), drawn), ((name, "mean size"), drawn.abs())):
                    sums[key] = torch.stack([values, values.square()]) + sums.get(key, 0)
    means = {key: total / len(seeds) for key, total in sums.items()}
    return {key: (mean, (square - mean.square()).clamp(min=0)) for key, (mean, square) in means.items()}


def _in_distribution(trial: Trial, way: Way, reference: Way) -> str | None:
    if not _has_fixed_form(trial, reference):
        return None
    count = 256 if sum(tensor.numel() for tensor in trial.point.values()) < 2**16 else 16
    ours, theirs = _moments(trial, way, range(count)), _moments(trial, reference, range(count, 2 * count))
    rounding = 4 * max(eps_of(trial.point.values()), 2**-16) + trial.settings.rtol
    for (name, moment), (mean, variance) in ours.items():
        expected, expected_variance = theirs[name, moment]
        spread = (variance + expected_variance) / count + (rounding * expected.abs() + trial.settings.atol).square()
        scores = ((mean - expected).square() / spread).nan_to_num(0, 1e4)
        # By chance the mean score is about 1. Even if one draw decides every element, it passes 36 once in 10^8.
        if scores.numel() and scores.mean() > 36:
            worst = int(scores.argmax())
            return (
                f"over {count} draws, the {moment} of {name} differs from that under {reference.name}.\n"
                f"The clearest case is at {position(worst, mean.shape)}: "
                f"{mean.flatten()[worst]:.4g} against {expected.flatten()[worst]:.4g}"
            )
    return None
