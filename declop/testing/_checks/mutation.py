"""Nothing is written but what the class marks `Mut`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence

import attrs
import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..._compare.closeness import noise_like
from ..._compare.named import Inputs, Outputs
from ..._compare.snapshots import TensorSnapshot
from ..._compare.tensors import show
from .._derivatives import (
    TRACKINGS,
    Tracking,
    differentiated,
    incoming_name,
    tangent_name,
    tracked,
    untracked,
    weights_for,
)
from .._guard import MemoryGuard
from .._report import Failed, Finding, Passed
from .._trial import Impl, Trial
from .._variants import LAYOUTS, differs, laid_out, mapped, other_values, transposed
from .._writes import WriteWatch
from . import check
from ._support import Gradient, GradPath, written_gradients

_LARGE = 2**20
"""A larger sample is a real call that is verified before it is timed. It is run only in its own layout."""


@check(rank=20)
def mutation(trial: Trial) -> Iterator[Finding]:
    clean = []
    for impl in trial.runnable():
        failure = _in_kernel(trial, impl)
        yield failure or Passed(impl.name)
        clean += [] if failure else [impl]
    for path, gradient in written_gradients(trial, clean):
        yield _in_backward(trial, path, gradient) or _in_transposed(trial, path, gradient) or Passed(path.name)
    if trial.definition.jvp and trial.differentiable and clean:
        with contextlib.suppress(Exception):  # the check `jvp` tells why it raises
            yield _in_jvp(trial, clean[0]) or Passed("jvp")


def _attempts(trial: Trial) -> Iterator[tuple[str, Inputs, Sequence[bool], Tracking]]:
    every = trial.needs_patterns[0]
    for needs in trial.needs_patterns:
        yield trial.needs_label(needs), trial.inputs, needs, untracked
    # A write such as relu_ may happen not to change the values of the sample.
    for label, inputs in other_values(trial.inputs):
        yield f"With {label}: ", inputs, every, untracked
    if trial.elements > _LARGE:
        return
    forms = {f"{layout} arguments": laid_out(trial.inputs, layout, trial.mutable) for layout in LAYOUTS}
    forms = {label: inputs for label, inputs in forms.items() if differs(inputs, trial.inputs)}
    for label, inputs in forms.items():
        yield f"With {label}: ", inputs, every, untracked
    for tracking, words in TRACKINGS.items() if trial.differentiable else ():
        yield f"With arguments that {words}: ", trial.inputs, every, tracking
        for label, inputs in list(forms.items())[:1]:
            yield f"With {label} that {words}: ", inputs, every, tracking


def _in_kernel(trial: Trial, impl: Impl) -> Failed | None:
    for label, inputs, needs, tracking in _attempts(trial):
        if inputs is not trial.inputs and impl not in trial.impls_for(inputs):
            continue
        own = tracking(trial.copied(inputs), trial.differentiable)
        watch = WriteWatch(own, trial.mutable, MemoryGuard())
        try:
            with watch.guard:
                trial.run_on(impl, own, needs)
        except Exception:
            with contextlib.suppress(Exception):
                trial.run_on(impl, own, needs)
        if found := watch.stray_write():
            return Failed(impl.name, label + found[0], found[1])
    return None


def _in_transposed(trial: Trial, path: GradPath, gradient: Gradient) -> Failed | None:
    with contextlib.suppress(Exception):  # the check `layouts` tells why it raises
        if failure := _in_backward(trial, path, gradient, transposed):
            return attrs.evolve(failure, problem=f"With transposed arguments and gradients: {failure.problem}")
    return None


def _in_backward(
    trial: Trial, path: GradPath, gradient: Gradient, layout: Callable[[Tensor], Tensor] = lambda tensor: tensor
) -> Failed | None:
    inputs = mapped(trial.inputs, layout)
    if path.rule is None or path.impl not in trial.impls_for(inputs):
        return None
    own, saved = tracked(trial.copied(inputs, aliased=False), gradient.names), list[Tensor]()

    def keep(tensor: Tensor) -> Tensor:
        saved.append(tensor.detach())
        return saved[-1]

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        results = gradient.call(own)
    outputs = differentiated(results, gradient.chosen, tracked_only=True)
    weights = {incoming_name(name): layout(weights_for(name, value)) for name, value in outputs.items()}
    watched: Outputs = weights | own | results
    if not path.rule.consumes:
        for index, tensor in enumerate(saved):
            watched[f"a tensor that was saved for it ({show(tensor)}, number {index})"] = tensor
    snapshots = [TensorSnapshot(name, value) for name, value in watched.items() if isinstance(value, Tensor)]
    if outputs:
        leaves = [own[name] for name in gradient.names]
        with gradient.choosing():
            torch.autograd.grad(list(outputs.values()), leaves, list(weights.values()), allow_unused=True)
    for snapshot in snapshots:
        if change := snapshot.change():
            if snapshot.name in weights:
                cause = "it works in place on its gradient, which other branches of the graph may share. Use a copy"
            else:
                cause = "it reuses a saved tensor as scratch space. Use a copy, or residuals annotated Mut[...]"
            return Failed(path.name, f"it {change}", cause)
    return None


def _in_jvp(trial: Trial, impl: Impl) -> Failed | None:
    own = trial.copied(trial.inputs, aliased=False)
    with forward_ad.dual_level():
        duals = {name: forward_ad.make_dual(own[name], noise_like(own[name], 0)) for name in trial.differentiable}
        watched = {tangent_name(n): forward_ad.unpack_dual(duals[n]).tangent for n in duals if n not in trial.mutable}
        watched |= {name: tensor for name, tensor in own.items() if name not in trial.mutable}
        snapshots = [TensorSnapshot(name, tensor) for name, tensor in watched.items() if tensor is not None]
        trial.caller(impl)(own | duals)
        change = next(filter(None, (snapshot.change() for snapshot in snapshots)), None)
    return Failed("jvp", f"it {change}", "it works in place on what it is given. Use a copy") if change else None
