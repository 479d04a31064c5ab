"""Timing each kernel of an op on one sample, forward and backward, for `declop bench` and `declop.tune`."""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import torch

from .._dispatch import forcing
from .._errors import ArgumentError
from .._markers import WithResiduals
from .._torch import autograd
from ._checks._support import grad_path
from ._derivatives import differentiated, tracked, weights_for
from ._errors import first_line
from ._state import isolated
from ._trial import Impl, Trial
from ._variants import with_sizes
from ._verification import Verifier

Prepare = Callable[[], Callable[[], object]]
"""Does the setup, which is not timed, and returns the function to time."""


@attrs.frozen
class Timing:
    """Median seconds of one call. None where it cannot be made, and then `note` says why."""

    name: str
    forward: float | None
    backward: float | None
    note: str
    wrong: str | None = None
    """How its results or gradients differ from the reference. What is wrong is not timed."""


def resized(trial: Trial, sizes: Mapping[int, int]) -> Trial:
    for old in sizes:
        if not any(old in tensor.shape for tensor in trial.inputs.values()):
            raise ArgumentError(f"No dimension has the size {old} in {trial}.")
    return Trial(trial.operator, trial.op, trial.flat_of(with_sizes(trial.inputs, sizes)), trial.settings)


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} us" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"


def wait_for(devices: Iterable[torch.device]) -> None:
    """Until these very devices have done their work, whichever one is current."""
    accelerator = torch.accelerator.current_accelerator()
    for device in devices:
        if accelerator is not None and device.type == accelerator.type:
            torch.accelerator.synchronize(device)
        elif device.type != "cpu":
            torch.get_device_module(device).synchronize(device)


def time_once(trial: Trial, prepare: Prepare) -> float:
    named = (slot for slot in trial.flat if isinstance(slot, torch.device))
    devices = [device for device in {*trial.devices, *named} if device.type not in ("cpu", "meta")]
    work = prepare()
    if devices:
        wait_for(devices)
    start = time.perf_counter()
    work()
    if devices:
        wait_for(devices)
    return time.perf_counter() - start


def forward_work(trial: Trial, function: Callable[..., Any], requiring_grad: Sequence[str] = ()) -> Prepare:
    base = tracked(trial.copied(trial.inputs, aliased=False), requiring_grad)

    def prepare() -> Callable[[], object]:
        autograd.bump_versions(list(base.values()))  # A kernel must gain nothing from having seen these values.
        flat = trial.flat_of(base | {name: base[name].clone() for name in trial.mutable})
        args, kwargs = trial.signature.rebuild(flat)
        return functools.partial(function, *args, **kwargs)

    return prepare


def backward_work(trial: Trial, function: Callable[..., Any], requiring_grad: Sequence[str]) -> Prepare:
    base, weights = trial.copied(trial.inputs, aliased=False), dict[str, torch.Tensor]()

    def prepare() -> Callable[[], object]:
        inputs = tracked(base, requiring_grad)
        inputs |= {name: inputs[name].clone() for name in trial.mutable if name not in requiring_grad}
        results = trial.call(inputs, op=functools.partial(_without_residuals, function))
        outputs = differentiated(results, trial.with_gradients.__contains__, tracked_only=True)
        if not outputs:
            raise LookupError("no result has a gradient")
        for name in outputs.keys() - weights.keys():
            weights[name] = weights_for(name, outputs[name])
        # A rule may overwrite the gradient that it is given.
        leaves, grads = [inputs[name] for name in requiring_grad], [weights[name].clone() for name in outputs]
        return functools.partial(torch.autograd.grad, list(outputs.values()), leaves, grads, allow_unused=True)

    return prepare


def _without_residuals(function: Callable[..., Any], /, *args: object, **kwargs: object) -> object:
    result = function(*args, **kwargs)
    return result.result if isinstance(result, WithResiduals) else result


def _median(trial: Trial, prepare: Prepare, seconds: float) -> float:
    time_once(trial, prepare), time_once(trial, prepare)  # these may compile
    end, times = time.perf_counter() + seconds, list[float]()
    while len(times) < 3 or time.perf_counter() < end:
        times.append(time_once(trial, prepare))
    return statistics.median(times)


def _time(
    trial: Trial,
    timing: Timing,
    function: Callable[..., Any],
    seconds: float,
    verify_forward: Callable[[], str | None] = lambda: None,
    verify_backward: Callable[[], str | None] = lambda: None,
) -> Timing:
    """`timing`, with the figures filled in as far as the function runs and is right."""
    try:
        if wrong := verify_forward():
            return attrs.evolve(timing, wrong=wrong)
        timing = attrs.evolve(timing, forward=_median(trial, forward_work(trial, function), seconds))
        prepare = backward_work(trial, function, trial.differentiable)
        time_once(trial, prepare)  # To have no gradient is no fault.
        if wrong := verify_backward():
            return attrs.evolve(timing, wrong=wrong)
        return attrs.evolve(timing, backward=_median(trial, prepare, seconds))
    except Exception as error:
        return attrs.evolve(timing, note=first_line(error))


def _time_kernel(verifier: Verifier, impl: Impl, seconds: float) -> Timing:
    trial, rule = verifier.trial, grad_path(verifier.trial, impl).rule
    name = "the op (forward)" if impl.name == "forward" else impl.name
    timing = Timing(name, None, None, f"gradients from {rule.name if rule else 'forward, run again'}")
    # Under a tuning or a preference, a plain call need not reach the first kernel.
    is_overridden = impl.method is not None and forcing.request_for(trial.operator) != forcing.BY_PRIORITY
    reaching = functools.partial(trial.reaching, impl, is_overridden)
    # These come first, since the reference must not run while another kernel is forced.
    in_results = verifier.kernel_fault(impl)
    in_gradients = None
    if trial.differentiable and not in_results:
        in_gradients = verifier.gradient_fault(impl.name, rule.name if rule else "forward", reaching())
    with reaching():
        return _time(trial, timing, trial.op, seconds, lambda: in_results, lambda: in_gradients)


def _time_compiled(verifier: Verifier, plain: Callable[..., Any], backend: str, seconds: float) -> Timing:
    trial, compiled = verifier.trial, torch.compile(plain, backend=backend, dynamic=False)
    call = functools.partial(trial.call, op=functools.partial(_without_residuals, compiled))
    timing, verify = Timing("compiled forward", None, None, backend), functools.partial(verifier.compiled_fault, call)
    return _time(trial, timing, compiled, seconds, verify, functools.partial(verify, gradients=True))


def timings(trial: Trial, backend: str | None, seconds: float) -> Iterator[Timing]:
    """Kernels are called through the op. `forward` is plain PyTorch code under autograd, as it would be with no op."""
    with isolated(trial.devices, trial.generators):
        verifier = Verifier(trial)
        for impl in trial.impls:
            if impl.name != "forward" or impl == trial.impls[0]:
                yield _time_kernel(verifier, impl, seconds)
        if trial.definition.has_body:
            plain = functools.partial(trial.definition.forward.function, trial.op)
            yield _time(trial, Timing("forward", None, None, "plain code under autograd"), plain, seconds)
            if backend is not None:
                yield _time_compiled(verifier, plain, backend, seconds)
        for name in dict.fromkeys(kernel.method.name for kernel in trial.operator.kernels):
            if all(impl.name != name for impl in trial.impls):
                yield Timing(name, None, None, "it does not take this sample")
