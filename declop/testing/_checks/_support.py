"""Finding the op's gradient, and the code that computes it. Several checks need that."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from ..._compare.named import Inputs, Outputs, Run, after_call
from ..._functions import prefer
from ..._read.definition import Rule
from .._derivatives import Selector, differentiated, incoming_name, vjp_of, weights_for
from .._errors import lacks_rule, succeeds
from .._guard import MemoryGuard
from .._trial import Impl, Trial


class GradPath(NamedTuple):
    """An impl, and the rule that gives the gradients of its calls. With no rule, they are derived from `forward`."""

    impl: Impl
    rule: Rule | None

    @property
    def name(self) -> str:
        return self.rule.name if self.rule else "forward"


def grad_path(trial: Trial, impl: Impl) -> GradPath:
    """Forcing `forward` also turns off the backward kernels."""
    is_forced = impl.name == "forward" and impl != trial.impls[0]
    kernel = None if is_forced else trial.definition.backward_kernels.get(trial.backend)
    return GradPath(impl, kernel or trial.definition.backward)


def kernels_in(rule: Rule) -> list[Rule]:
    """Where a backend has several backward kernels, or one with conditions, its rule only chooses among them."""
    return [kernel.method for kernel in rule.kernels if kernel.method.name not in ("backward", "forward")] or [rule]


def grad_paths(trial: Trial, impls: list[Impl]) -> Iterator[GradPath]:
    """Each path that can give other gradients. A derived rule reads nothing that a kernel made, so one is enough."""
    found, backward = [grad_path(trial, impl) for impl in impls], trial.definition.backward
    for path in [path for path in found if path.rule] + [path for path in found if path.rule is None][:1]:
        yield from (GradPath(path.impl, rule) for rule in kernels_in(path.rule)) if path.rule else [path]
        if path.impl.name == "forward" and backward and path.rule is not backward:  # a backward kernel hides it
            yield GradPath(path.impl, backward)


class Gradient(NamedTuple):
    """As much of the op's gradient as it has a rule for."""

    trial: Trial
    call: Run
    names: list[str]
    chosen: Selector
    left_out: dict[str, str]
    """What has no rule, and why."""
    kernel: str | None = None
    """The backward kernel to run, where there is a choice."""

    def choosing(self) -> contextlib.AbstractContextManager[object]:
        """A block for backward passes. Unlike `use`, it asks the kernel's `when`, and raises if that is false."""
        return prefer(self.kernel, strict=True) if self.kernel else contextlib.nullcontext()

    def run(self, inputs: Inputs) -> Outputs:
        with self.choosing():
            return vjp_of(self.call, self.names, self.chosen)(inputs)

    def guarded(self, inputs: Inputs, poison: bool = False) -> Outputs:
        return self.trial.guarded(self.run, inputs, MemoryGuard(poison), aliased=False)

    def incoming(self, inputs: Inputs) -> Inputs:
        """The gradients that flow into the outputs, as further inputs."""
        outputs = differentiated(self.trial.on_copies(self.call)(inputs), self.chosen)
        return {incoming_name(name): weights_for(name, value) for name, value in outputs.items()}


def _whole_gradient(trial: Trial, path: GradPath) -> Gradient:
    usual = grad_path(trial, path.impl).rule
    is_chosen = usual is not None and path.rule is not usual and path.rule in kernels_in(usual)
    call = trial.caller(path.impl, force=path.rule is not usual and not is_chosen)
    every = trial.with_gradients.__contains__
    return Gradient(trial, call, trial.differentiable, every, {}, path.name if is_chosen else None)


def gradient_for(trial: Trial, path: GradPath, model: Gradient) -> Gradient:
    """For an input that is derived from a sample, as much of the gradient as `model` has for that sample."""
    names = [name for name in trial.differentiable if name not in model.left_out]
    return _whole_gradient(trial, path)._replace(names=names, chosen=model.chosen, left_out=model.left_out)


def gradient_of(trial: Trial, path: GradPath) -> Gradient:
    """Raises what the op raises, if no part of the gradient can be had."""
    return trial.kept(_gradient_of, path)


def _gradient_of(trial: Trial, path: GradPath) -> Gradient:
    gradient, written = _whole_gradient(trial, path), {after_call(name) for name in trial.mutable}
    call, every = gradient.call, gradient.chosen

    def results(name: str) -> bool:
        return every(name) and name not in written

    def works(names: list[str], chosen: Selector) -> bool:
        with gradient.choosing():
            return succeeds(lambda: trial.on_copies(vjp_of(call, names, chosen, strict=True))(trial.inputs))

    try:
        gradient.guarded(trial.inputs)
    except Exception as error:
        reason = lacks_rule(error)
        if reason and written and works(gradient.names, results):
            return gradient._replace(chosen=results, left_out={"the written arguments": reason})
        names = [name for name in gradient.names if reason and works([name], every)]
        if not (reason and names and works(names, every)):
            raise
        return gradient._replace(names=names, left_out={name: reason for name in gradient.names if name not in names})
    return gradient


def written_gradients(trial: Trial, impls: list[Impl]) -> Iterator[tuple[GradPath, Gradient]]:
    """The gradients from written rules that do not raise. The check `backward` reports those that do."""
    for path in grad_paths(trial, impls) if trial.differentiable else ():
        if path.rule is not None:
            with contextlib.suppress(Exception):
                yield path, gradient_of(trial, path)
