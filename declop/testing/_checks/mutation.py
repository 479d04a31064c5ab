"""Nothing is written but what the class marks `Mut`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..._compare.closeness import noise_like
from ..._compare.named import Outputs, Point
from ..._compare.snapshots import Snapshot
from ..._compare.tensors import bytes_of, extent, is_dense, show
from ..._dispatch import aliasing
from ..._torch import memory
from .._derivatives import differentiated, incoming_name, tangent_name, tracked, weights_for
from .._guard import Guard
from .._report import Failed, Finding, Passed
from .._trial import Trial, Way
from .._variants import other_values
from . import check
from ._support import Gradient, Route, runnable, written_gradients

_FENCE = 0x3D
"""Not that of the guard, or a stray copy from one fence to the other would change nothing."""
_OUT_OF_BOUNDS = "an index runs out of bounds, as when the last block of a loop is not masked"


@check(rank=20)
def mutation(trial: Trial) -> Iterator[Finding]:
    clean = []
    for way in runnable(trial):
        failure = _in_kernel(trial, way)
        yield failure or Passed(way.name)
        clean += [] if failure else [way]
    for route, gradient in written_gradients(trial, clean):
        yield _in_backward(trial, route, gradient) or Passed(route.name)
    if trial.definition.jvp and trial.differentiable and clean:
        with contextlib.suppress(Exception):  # the check `jvp` tells why it raises
            yield _in_jvp(trial, clean[0]) or Passed("jvp")


def _in_kernel(trial: Trial, way: Way) -> Failed | None:
    # A write may leave the sample's own values as they are.
    attempts = [(trial.under(needs), trial.point, needs) for needs in trial.needs_patterns]
    attempts += [(f"With {label}: ", point, trial.needs_patterns[0]) for label, point in other_values(trial.point)]
    for label, point, needs in attempts:
        own = trial.fresh(point)
        if point is not trial.point and way not in trial.ways_at(own):
            continue
        written = [own[name] for name in trial.mutable]
        watched = [Snapshot(name, tensor) for name, tensor in own.items() if not _shares(tensor, written)]
        fences = _fence(own)
        guard = Guard()
        try:
            with guard:
                trial.run_on(way, own, needs)
        except Exception:
            with contextlib.suppress(Exception):
                trial.run_on(way, own, needs)
        for snapshot in watched:
            if change := snapshot.change():
                cause = f"an in-place op on {snapshot.name}, or on a view of it, or on what .contiguous() or .to() gave"
                return Failed(way.name, f"{label}it {change}", f"{cause}. Work on a copy, or mark it Mut[...]")
        for name, (start, count) in fences.items():
            if own[name].numel() == count and (changed := int((bytes_of(own[name])[start:] != _FENCE).sum())):
                return Failed(way.name, f"{label}it writes {changed} bytes past the end of {name}", _OUT_OF_BOUNDS)
        if overrun := guard.overrun():
            problem = f"{label}it writes {overrun[1]} bytes past the end of a {show(overrun[0])} that it allocates"
            return Failed(way.name, problem, _OUT_OF_BOUNDS)
    return None


def _shares(tensor: Tensor, written: list[Tensor]) -> bool:
    return any(
        tensor is other or (is_dense(tensor) and is_dense(other) and aliasing.overlap(tensor, other))
        for other in written
    )


def _fence(point: Point) -> dict[str, tuple[int, int]]:
    """Mark the spare bytes after the contiguous arguments. A stray write to another layout is for `layouts` to find."""
    dense = {name: tensor for name, tensor in point.items() if is_dense(tensor)}
    fences = {}
    for name, tensor in dense.items():
        sharing = [t for t in dense.values() if memory.storage_identity(t) == memory.storage_identity(tensor)]
        if all(other.is_contiguous() for other in sharing):
            fences[name] = max(map(extent, sharing)), tensor.numel()
            bytes_of(tensor)[fences[name][0] :] = _FENCE
    return fences


def _in_backward(trial: Trial, route: Route, gradient: Gradient) -> Failed | None:
    assert route.rule is not None
    own, saved = tracked(trial.fresh(trial.point, together=False), gradient.names), list[Tensor]()

    def keep(tensor: Tensor) -> Tensor:
        saved.append(tensor.detach())
        return saved[-1]

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        results = gradient.call(own)
    outputs = {name: value for name, value in differentiated(results, gradient.chosen).items() if value.requires_grad}
    weights = {incoming_name(name): weights_for(name, value) for name, value in outputs.items()}
    watched: Outputs = weights | own | results
    if not route.rule.consumes:
        watched |= {
            f"a tensor that was saved for it ({show(tensor)}, number {index})": tensor
            for index, tensor in enumerate(saved)
        }
    snapshots = [Snapshot(name, value) for name, value in watched.items() if isinstance(value, Tensor)]
    if outputs:
        torch.autograd.grad(
            list(outputs.values()), [own[n] for n in gradient.names], list(weights.values()), allow_unused=True
        )
    for snapshot in snapshots:
        if change := snapshot.change():
            if snapshot.name in weights:
                cause = "it works in place on its gradient, which other branches of the graph may share. Use a copy"
            else:
                cause = "it reuses a saved tensor as scratch space. Use a copy, or residuals annotated Mut[...]"
            return Failed(route.name, f"it {change}", cause)
    return None


def _in_jvp(trial: Trial, way: Way) -> Failed | None:
    own = trial.fresh(trial.point, together=False)
    with forward_ad.dual_level():
        duals = {name: forward_ad.make_dual(own[name], noise_like(own[name], 0)) for name in trial.differentiable}
        watched = {tangent_name(n): forward_ad.unpack_dual(duals[n]).tangent for n in duals if n not in trial.mutable}
        watched |= {name: tensor for name, tensor in own.items() if name not in trial.mutable}
        snapshots = [Snapshot(name, tensor) for name, tensor in watched.items() if tensor is not None]
        trial.caller(way)(own | duals)
        change = next(filter(None, (snapshot.change() for snapshot in snapshots)), None)
    return Failed("jvp", f"it {change}", "it works in place on what it is given. Use a copy") if change else None
