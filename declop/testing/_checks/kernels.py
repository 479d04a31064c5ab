"""Every kernel that can run here, and every other spelling, computes what `forward` computes."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from ..._compare.closeness import difference_in_form, eps_of
from ..._compare.named import Inputs, Outputs
from ..._compare.tensors import numbers, position
from ..._errors import ContractError
from ..._torch import keys
from .._derivatives import TRACKINGS, Tracking
from .._errors import first_line, is_refusal, raised
from .._report import Failed, Finding, Passed, Skipped
from .._spellings import compare_spellings
from .._trial import Impl, Trial
from . import check
from .determinism import can_compare, determinism


@check(rank=10)
def kernels(trial: Trial) -> Iterator[Finding]:
    yield from _out_of_reach(trial)
    working = trial.runnable()
    yield from (_why_not(trial, impl) for impl in trial.impls if impl not in working)
    reference = trial.reference
    if len(trial.impls) == 1 and working:
        lacking = "" if trial.definition.has_body else ", and forward has no body"
        yield Skipped(f"{reference.name} is the only kernel here{lacking}", unless_covered=True)
    elif reference.name in trial.blamed(determinism):
        yield Skipped(f"{reference.name} fails the check determinism")
    elif reference in working:
        yield from (compare_with_reference(trial, impl) for impl in working[:-1])
    for impl in working if trial.differentiable and trial.stand_in in (None, trial) else ():
        if failure := _when_tracked(trial, impl):
            yield failure
    if reference in working:
        yield from compare_spellings(trial)


def _when_tracked(trial: Trial, impl: Impl) -> Failed | None:
    """Compiled code and `torch.func` give a kernel tensors that do not require gradients, though they get some."""
    if trial.definition.options.effects or not trial.definition.options.recompute:
        return None
    for tracking, words in TRACKINGS.items():

        def run(inputs: Inputs, tracking: Tracking = tracking) -> Outputs:
            return trial.run_on(impl, tracking(inputs, trial.differentiable))

        try:
            actual = trial.guarded(run, trial.inputs)
        except Exception:  # The check `backward` tells why it raises.
            continue
        difference = trial.against("a call without gradients", trial.runner(impl)).difference(actual)
        if difference and impl.name not in trial.blamed(determinism):
            cause = (
                "it asks for requires_grad, is_leaf or grad_fn, which in compiled code and under torch.func do not say "
                "whether a gradient is needed. Give forward the parameter `*, needs: Needs = Needs()`, and ask that"
            )
            return Failed(impl.name, f"With arguments that {words}: {difference.text}", cause)
    return None


def _out_of_reach(trial: Trial) -> Iterator[Skipped]:
    reached = {impl.name for impl in trial.impls}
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


def _why_not(trial: Trial, impl: Impl) -> Finding:
    error = trial.error_from(impl)
    if error is None:
        return Failed(impl.name, "raises in some runs and not in others", "it keeps state between calls")
    if isinstance(error, ContractError):
        return Failed(impl.name, raised(error), "it returns another structure or type than forward's annotation")
    if impl == trial.reference and is_refusal(error):
        return Skipped(f"{impl.name} refuses the sample: {first_line(error)}")
    remedy = "if it is not meant for such arguments, say so with @declop.kernel(..., when=...)"
    return Failed(impl.name, raised(error), f"another kernel takes this sample; {remedy}")


def compare_with_reference(trial: Trial, impl: Impl) -> Finding:
    """Whether one kernel computes on this sample what the reference does."""
    reference = trial.reference
    is_random = trial.kept(Trial.draws, reference)
    is_comparable = can_compare(trial, reference) and can_compare(trial, impl)
    for needs in trial.needs_patterns:
        try:
            actual = trial.runner(impl, needs)(trial.inputs)
        except Exception as error:
            return Failed(impl.name, trial.needs_label(needs) + raised(error), "a branch on `needs` is wrong")
        expected = trial.against(reference.name, trial.runner(reference, needs))
        difference = expected.difference(actual, values=is_comparable and not is_random)
        if is_random and difference is not None and not _has_fixed_form(trial, reference):
            return Skipped("the shape of its result is random", impl.name)
        if difference is not None:
            cause = difference.hint or f"{impl.name} does not compute what {reference.name} does"
            if difference.name.startswith("residuals"):
                cause = f"all kernels must agree on the residuals, which backward reads; {cause}"
            return Failed(impl.name, trial.needs_label(needs) + difference.text, cause)
    if not is_comparable:
        return Skipped("its effects change its results, so only their shapes and dtypes are compared", impl.name)
    if is_random and (problem := _in_distribution(trial, impl, reference)):
        return Failed(impl.name, problem, "it may draw other numbers, but from the same distribution: check its scale")
    return Passed(impl.name)


def _has_fixed_form(trial: Trial, impl: Impl) -> bool:
    first, *others = (trial.runner(impl, seed=seed)(trial.inputs) for seed in range(8))
    return not any(difference_in_form(other, first, "") for other in others)


def _moments(trial: Trial, impl: Impl, seeds: range) -> dict[tuple[str, str], tuple[Tensor, Tensor]]:
    """For each result, the mean and the variance of its value and of its size, over many draws."""
    sums: dict[tuple[str, str], Tensor] = {}
    for seed in seeds:
        for name, value in trial.run_on(impl, trial.copied(trial.inputs), seed=seed).items():
            if isinstance(value, Tensor) and not name.startswith("residuals"):
                drawn = numbers(value).double().nan_to_num(0, 0, 0)
                for key, values in (((name, "mean"), drawn), ((name, "mean size"), drawn.abs())):
                    sums[key] = torch.stack([values, values.square()]) + sums.get(key, 0)
    means = {key: total / len(seeds) for key, total in sums.items()}
    return {key: (mean, (square - mean.square()).clamp(min=0)) for key, (mean, square) in means.items()}


def _draws_the_same(trial: Trial, impl: Impl, reference: Impl) -> bool:
    """Whether it gives the same values from the same seeds, which takes far fewer runs to tell than a distribution."""
    pairs = (
        (trial.against("", trial.runner(reference, seed=seed)), trial.runner(impl, seed=seed)) for seed in range(12)
    )
    return all(expected.difference(run(trial.inputs), closely=True) is None for expected, run in pairs)


def _in_distribution(trial: Trial, impl: Impl, reference: Impl) -> str | None:
    if _draws_the_same(trial, impl, reference) or not _has_fixed_form(trial, reference):
        return None
    count = 256 if sum(tensor.numel() for tensor in trial.inputs.values()) < 2**16 else 16
    ours, theirs = _moments(trial, impl, range(count)), _moments(trial, reference, range(count, 2 * count))
    rounding = 4 * max(eps_of(trial.inputs.values()), 2**-16) + trial.settings.rtol
    for (name, moment), (mean, variance) in ours.items():
        expected, expected_variance = theirs[name, moment]
        spread = (variance + expected_variance) / count + (rounding * expected.abs() + trial.settings.atol).square()
        scores = ((mean - expected).square() / spread).nan_to_num(0, 1e4)
        # By chance the mean score is about 1. Even if one draw decides every element, it passes 36 once in 10^8.
        if scores.numel() and scores.mean() > 36:
            worst = int(scores.argmax())
            problem = f"over {count} draws, the {moment} of {name} differs from that under {reference.name}"
            values = f"{mean.flatten()[worst]:.4g} against {expected.flatten()[worst]:.4g}"
            return f"{problem}.\nThe clearest case is at {position(worst, mean.shape)}: {values}"
    return None
