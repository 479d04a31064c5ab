"""A batched call equals a loop over the batch. With `gufunc=`, so does a call that broadcasts."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from ..._compare.closeness import difference_in_form
from ..._compare.named import Inputs, Outputs, after_call
from ..._compare.tensors import is_dense
from .._errors import first_line, is_refusal, lacks_rule, raised
from .._report import Failed, Finding, Passed, Skipped, until_failed
from .._trial import Impl, Trial
from .._variants import contiguous, shrunk
from . import check
from ._broadcasting import broadcasting
from ._sound import sound_impls, unsound
from .determinism import can_compare


@check(rank=60)
def vmap(trial: Trial) -> Iterator[Finding]:
    impls, names = sound_impls(trial), [name for name, tensor in trial.inputs.items() if is_dense(tensor)]
    names = [name for name in names if name not in trial.scratch]
    if not names:
        yield Skipped("no argument is a dense tensor")
    elif not set(trial.updated) <= set(names):
        yield Skipped("it writes to a tensor that is not dense")
    elif not impls or (trial.definition.vmap is None and trial.reference not in impls):
        # A derived rule may batch forward, whichever kernel would run.
        yield unsound(trial, trial.reference.name if impls else None)
    elif (samples := _samples(trial, impls[0])) is None:
        yield Skipped("the shapes of its results vary from call to call")
    else:
        yield from until_failed(_findings(trial, impls, names, samples))


def _findings(trial: Trial, impls: list[Impl], names: list[str], samples: list[Inputs]) -> Iterator[Finding]:
    if trial.definition.options.gufunc is not None and len(names) == len(trial.inputs):
        yield from broadcasting(trial, impls, samples)
    elif trial.definition.options.gufunc is not None:
        yield Skipped("a Scratch or sparse argument cannot be given more leading dimensions", "gufunc=")
    patterns = [names, *([name] for name in names[:6])] if trial.definition.vmap else [names, names[:1]]
    for batched in dict.fromkeys(tuple(n for n in names if n in pattern or n in trial.mutable) for pattern in patterns):
        yield _compare(trial, impls[0], samples, batched)


def _samples(trial: Trial, impl: Impl) -> list[Inputs] | None:
    """A batch, of different samples if possible. No dimension has its size, so a wrong dim cannot broadcast."""
    sizes = {size for tensor in trial.inputs.values() if is_dense(tensor) for size in tensor.shape}
    count, inputs = next(size for size in itertools.count(2) if size not in sizes), contiguous(trial.inputs)
    for samples in ([inputs, *(shrunk(inputs, 10 * i, by=0.5) for i in range(1, count))], [inputs] * count):
        try:
            first, *others = (trial.runner(impl, seed=seed)(sample) for seed, sample in enumerate(samples))
        except Exception:
            continue
        constants = first.keys() - _tensors(first).keys()
        if not any(difference_in_form(one, first, "") or any(one[n] != first[n] for n in constants) for one in others):
            return samples
    return None


def _tensors(outputs: Outputs) -> Outputs:
    return {name: value for name, value in outputs.items() if isinstance(value, Tensor)}


def _compare(trial: Trial, impl: Impl, samples: list[Inputs], batched: tuple[str, ...]) -> Finding:
    definition, call = trial.definition, trial.caller(impl)
    inputs = samples[0] | {name: torch.stack([sample[name] for sample in samples]) for name in batched}

    def loop(inputs: Inputs) -> Outputs:
        rows = [trial.copied(inputs | {name: inputs[name][i].clone() for name in batched}) for i in range(len(samples))]
        found = [_tensors(call(row)) for row in rows]
        return {name: torch.stack([row[name] for row in found]) for name in found[0]}

    def mapped(own: Inputs) -> Outputs:
        written = [after_call(name) for name in trial.mutable]

        def one(*tensors: Tensor) -> tuple[Tensor, Outputs]:
            with trial.reaching(impl):
                found = _tensors(trial.call(own | dict(zip(batched, tensors))))
            return tensors[0], {name: value for name, value in found.items() if name not in written}

        found: Outputs = torch.vmap(one, randomness="different")(*(own[name] for name in batched))[1]
        return found | {after_call(name): own[name] for name in trial.updated}

    method, label = "vmap" if definition.vmap else "forward", f"With {' and '.join(batched)} batched, "
    try:
        expected = trial.against("a loop over the batch", loop, inputs, slack=2, lenient=True)
    except Exception as error:
        return Skipped(f"a loop over the op fails: {first_line(error)}")
    try:
        actual = mapped(trial.copied(inputs))
    except Exception as error:
        if reason := lacks_rule(error) or (is_refusal(error) and f"{method} refuses: {first_line(error)}"):
            return Skipped(reason, f"{' and '.join(batched)} batched")
        return Failed(method, f"{label}it {raised(error)}", _CAUSE)
    difference = expected.difference(actual, values=not definition.is_random and can_compare(trial, impl))
    return Passed() if difference is None else Failed(method, label + difference.text, _CAUSE)


_CAUSE = (
    "a batched argument has the batch as its first dimension, and the others have none: "
    "look for a dim that is not shifted, a reduction over the batch, or a case of `dims` that is not handled"
)
