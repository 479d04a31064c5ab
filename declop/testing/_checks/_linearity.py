"""The promise of `linear=`: the op is linear in that argument, and `backward` is its adjoint."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from ..._autograd.plan import linear_slots
from ..._compare import named
from ..._compare.closeness import noise_like, rms
from ..._compare.named import Inputs, Outputs
from ..._compare.tensors import numbers
from .._derivatives import differentiated, gradient_name, weights_for
from .._errors import raised
from .._report import Failed, Finding, Passed
from .._trial import Impl, Trial
from ._support import Gradient, GradPath, written_gradients

_CAUSE = "declop takes derivatives by calling the op on tangents, so they would be wrong"


def linearity(trial: Trial, impls: list[Impl]) -> Iterator[Finding]:
    own = named.arguments(trial.signature, trial.flat, linear_slots(trial.operator))
    names = [name for name in own if name in trial.differentiable]
    if not names:
        return
    failures = [found for impl in impls if (found := _not_linear(trial, impl, list(own), names))]
    for path, gradient in written_gradients(trial, impls) if not failures else ():
        if set(names) <= set(gradient.names) and (found := _not_adjoint(trial, path, gradient, list(own), names)):
            failures.append(found)
    yield from failures
    if not failures:
        yield Passed("linear=")


def _noise(trial: Trial, own: list[str], names: list[str]) -> Inputs:
    """Other values for the linear argument, with zeros for any integer tensors in it."""
    zeros = {name: torch.zeros_like(trial.inputs[name]) for name in own}
    return zeros | {name: noise_like(trial.inputs[name], 17 + index) for index, name in enumerate(names)}


def _not_linear(trial: Trial, impl: Impl, own: list[str], names: list[str]) -> Failed | None:
    argument, call = trial.definition.options.linear, trial.on_copies(trial.caller(impl))
    remedy = f"Remove linear={argument!r}, or move that part out of the op"
    zeros = {name: torch.zeros_like(trial.inputs[name]) for name in own}
    other = {f"another {name}": tensor for name, tensor in _noise(trial, own, names).items() if name in names}

    def results(inputs: Inputs) -> dict[str, Tensor]:
        return differentiated(call(inputs), trial.with_gradients.__contains__)

    def combined(inputs: Inputs) -> Outputs:
        first, second = results(inputs), results(inputs | {name: inputs[f"another {name}"] for name in names})
        return {name: 2 * second[name] - 0.5 * first[name] for name in first}

    base = trial.inputs | {name: zeros[name] for name in own if name not in names}
    try:
        at_zero = results(base | zeros)
        expected = trial.against("the same sum of two results", combined, base | other, slack=8)
        actual = results(base | {name: 2 * other[f"another {name}"] - 0.5 * base[name] for name in names})
    except Exception as error:
        cause = f"with linear={argument!r}, the op is called on tangents, which may have any values"
        return Failed(impl.name, f"On other values of {argument}, it {raised(error)}", cause)
    for name, value in at_zero.items():
        if not (sizes := numbers(value).abs()).le(trial.settings.atol).all():
            problem = (
                f"It is not linear in {argument}: where that is zero, {name} has an element of size {sizes.max():.3g}"
            )
            return Failed(impl.name, problem, f"it has a constant term, or is affine. {_CAUSE}. {remedy}")
    if difference := expected.difference(dict(actual)):
        problem = f"It is not linear in {argument}. On a weighted sum of two values, {difference.text}"
        return Failed(impl.name, problem, f"{_CAUSE}. {remedy}")
    return None


def _products(pairs: Iterable[tuple[Tensor, Tensor]]) -> Tensor:
    """The terms of a real inner product."""
    terms = [(numbers(first).double() * numbers(second).double()).flatten() for first, second in pairs]
    return torch.cat([torch.zeros(1, dtype=torch.float64, device="cpu"), *terms])


def _not_adjoint(trial: Trial, path: GradPath, gradient: Gradient, own: list[str], names: list[str]) -> Failed | None:
    """The dot-product test."""
    vector, grads = _noise(trial, own, names), gradient.guarded(trial.inputs)
    outputs = differentiated(trial.on_copies(gradient.call)(trial.inputs | vector), gradient.chosen)
    forward = _products((weights_for(name, value), value.detach()) for name, value in outputs.items())
    adjoint = _products((grads[gradient_name(name)], vector[name]) for name in names)
    relative = max(trial.settings.rtol, trial.eps**0.5)
    allowed = sum((relative * rms(terms) + trial.settings.atol) * len(terms) ** 0.5 for terms in (forward, adjoint))
    if abs(forward.sum() - adjoint.sum()) <= allowed:
        return None
    problem = (
        f"It fails the dot-product test. For a gradient u and a value v of {trial.definition.options.linear}, "
        f"<u, op(v)> is {forward.sum():.6g}, but <{path.name}(u), v> is {adjoint.sum():.6g} ({allowed:.2g} is allowed)"
    )
    cause = f"{path.name} is not the adjoint: look for a missing transpose, conjugate or factor, or for an inverse"
    return Failed(path.name, problem, cause)
