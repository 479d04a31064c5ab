"""Nothing is written but what the class marks `Mut`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..._compare.closeness import noise_like
from ..._compare.named import Inputs, Outputs
from ..._compare.snapshots import TensorSnapshot
from ..._compare.tensors import bytes_of, extent, is_dense, show
from ..._dispatch import aliasing
from ..._torch import memory
from .._derivatives import differentiated, incoming_name, tangent_name, tracked, weights_for
from .._guard import MemoryGuard
from .._report import Failed, Finding, Passed
from .._trial import Impl, Trial
from .._variants import other_values
from . import check
from ._support import Gradient, GradPath, written_gradients

_FENCE = 0x3D
"""It differs from the guard's byte, so that a stray copy from one fence to the other shows."""
_OUT_OF_BOUNDS = "an index runs out of bounds, as when the last block of a loop is not masked"


@check(rank=20)
def mutation(trial: Trial) -> Iterator[Finding]:
    clean = []
    for impl in trial.runnable():
        failure = _in_kernel(trial, impl)
        yield failure or Passed(impl.name)
        clean += [] if failure else [impl]
    for path, gradient in written_gradients(trial, clean):
        yield _in_backward(trial, path, gradient) or Passed(path.name)
    if trial.definition.jvp and trial.differentiable and clean:
        with contextlib.suppress(Exception):  # the check `jvp` tells why it raises
            yield _in_jvp(trial, clean[0]) or Passed("jvp")


def _in_kernel(trial: Trial, impl: Impl) -> Failed | None:
    # Other values are tried too, since a write such as relu_ may happen not to change those of the sample.
    attempts = [(trial.needs_label(needs), trial.inputs, needs) for needs in trial.needs_patterns]
    attempts += [(f"With {label}: ", inputs, trial.needs_patterns[0]) for label, inputs in other_values(trial.inputs)]
    for label, inputs, needs in attempts:
        own = trial.copied(inputs)
        if inputs is not trial.inputs and impl not in trial.impls_for(own):
            continue
        written = [own[name] for name in trial.mutable]
        watched = [TensorSnapshot(name, tensor) for name, tensor in own.items() if not _shares(tensor, written)]
        fences = _fence(own)
        guard = MemoryGuard()
        try:
            with guard:
                trial.run_on(impl, own, needs)
        except Exception:
            with contextlib.suppress(Exception):
                trial.run_on(impl, own, needs)
        for snapshot in watched:
            if change := snapshot.change():
                cause = f"an in-place op on {snapshot.name}, or on a view of it, or on what .contiguous() or .to() gave"
                return Failed(impl.name, f"{label}it {change}", f"{cause}. Work on a copy, or mark it Mut[...]")
        for name, (start, count) in fences.items():
            if own[name].numel() == count and (changed := int((bytes_of(own[name])[start:] != _FENCE).sum())):
                return Failed(impl.name, f"{label}it writes {changed} bytes past the end of {name}", _OUT_OF_BOUNDS)
        if overrun := guard.overrun():
            problem = f"{label}it writes {overrun[1]} bytes past the end of a {show(overrun[0])} that it allocates"
            return Failed(impl.name, problem, _OUT_OF_BOUNDS)
    return None


def _shares(tensor: Tensor, written: list[Tensor]) -> bool:
    dense = [other for other in written if is_dense(other)] if is_dense(tensor) else []
    return any(tensor is other for other in written) or any(aliasing.overlap(tensor, other) for other in dense)


def _fence(inputs: Inputs) -> dict[str, tuple[int, int]]:
    """Mark the spare bytes after the contiguous arguments. A stray write to another layout is for `layouts` to find."""
    dense = {name: tensor for name, tensor in inputs.items() if is_dense(tensor)}
    fences = {}
    for name, tensor in dense.items():
        sharing = [t for t in dense.values() if memory.storage_identity(t) == memory.storage_identity(tensor)]
        if all(other.is_contiguous() for other in sharing):
            fences[name] = max(map(extent, sharing)), tensor.numel()
            bytes_of(tensor)[fences[name][0] :] = _FENCE
    return fences


def _in_backward(trial: Trial, path: GradPath, gradient: Gradient) -> Failed | None:
    assert path.rule is not None
    own, saved = tracked(trial.copied(trial.inputs, aliased=False), gradient.names), list[Tensor]()

    def keep(tensor: Tensor) -> Tensor:
        saved.append(tensor.detach())
        return saved[-1]

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        results = gradient.call(own)
    outputs = differentiated(results, gradient.chosen, tracked_only=True)
    weights = {incoming_name(name): weights_for(name, value) for name, value in outputs.items()}
    watched: Outputs = weights | own | results
    if not path.rule.consumes:
        for index, tensor in enumerate(saved):
            watched[f"a tensor that was saved for it ({show(tensor)}, number {index})"] = tensor
    snapshots = [TensorSnapshot(name, value) for name, value in watched.items() if isinstance(value, Tensor)]
    if outputs:
        leaves = [own[name] for name in gradient.names]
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
