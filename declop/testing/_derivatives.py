"""The vjp and the jvp of a run, each as a run of its own, so that checks compare them as they compare results."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._compare.closeness import noise_like
from .._compare.named import Inputs, Outputs, Run
from .._compare.tensors import is_dense, is_inexact

Selector = Callable[[str], bool]
"""Whether the output with this name is differentiated."""


def gradient_name(name: str) -> str:
    return f"the gradient of {name}"


def incoming_name(name: str) -> str:
    return f"the incoming gradient of {name}"


def tangent_name(name: str) -> str:
    return f"the tangent of {name}"


def differentiated(outputs: Outputs, chosen: Selector, tracked_only: bool = False) -> dict[str, Tensor]:
    found = {name: value for name, value in outputs.items() if chosen(name) and is_inexact(value) and is_dense(value)}
    return {name: value for name, value in found.items() if value.requires_grad or not tracked_only}


def weights_for(name: str, output: Tensor) -> Tensor:
    """The gradient that is fed into an output: the same in every dtype, and zero where the output is masked."""
    output = output.detach()
    noise = noise_like(output, zlib.crc32(name.encode()))
    return noise if output.itemsize == 1 else noise.masked_fill(~output.isfinite(), 0)


def tracked(inputs: Inputs, names: Collection[str]) -> Inputs:
    return inputs | {name: inputs[name].detach().requires_grad_() for name in names if not inputs[name].requires_grad}


def untracked(inputs: Inputs, names: Collection[str]) -> Inputs:
    return inputs


def as_intermediates(inputs: Inputs, names: Collection[str]) -> Inputs:
    """The same memory, as results of other operations. Unlike a clone, that keeps every layout."""
    leaves = tracked(inputs, names)
    return inputs | {name: _Intermediate.apply(leaves[name]) for name in names}  # type: ignore[no-untyped-call]


class _Intermediate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object, leaf: Tensor) -> Tensor:
        return leaf.data

    @staticmethod
    def backward(ctx: object, *grads: Tensor) -> Tensor:
        return grads[0]


Tracking = Callable[[Inputs, Collection[str]], Inputs]
TRACKINGS: dict[Tracking, str] = {
    tracked: "are leaves and require gradients",
    as_intermediates: "come from other operations and require gradients",
}


def vjp_of(run: Run, names: Sequence[str], chosen: Selector, create_graph: bool = False, strict: bool = False) -> Run:
    """The gradients of some inputs. The inputs may include the incoming gradients, under `incoming_name`.

    With `strict`, it raises where autograd has lost track of every output; otherwise that means zero.
    """

    def gradients(inputs: Inputs) -> Outputs:
        inputs = tracked(inputs, names)
        outputs = differentiated(run(inputs), chosen, tracked_only=True)
        if strict and not outputs:
            raise LookupError("no output depends on the inputs in a way that autograd sees")
        given = [(name, value, inputs.get(incoming_name(name))) for name, value in outputs.items()]
        weights = [weights_for(name, value) if grad is None else grad.to(value.dtype) for name, value, grad in given]
        leaves = [inputs[name] for name in names]
        found: Sequence[Tensor | None] = [None] * len(leaves)
        if outputs:
            found = torch.autograd.grad([*outputs.values()], leaves, weights, None, create_graph, allow_unused=True)
        grads = [torch.zeros_like(leaf) if grad is None else grad.to_dense() for leaf, grad in zip(leaves, found)]
        return dict(zip(map(gradient_name, names), grads))

    return gradients


def jvp_of(run: Run, tangents: Inputs, chosen: Selector, strict: bool = False) -> Run:
    def pushed(inputs: Inputs) -> Outputs:
        with forward_ad.dual_level():
            copied = {name: tangent.to(inputs[name].dtype, copy=True) for name, tangent in tangents.items()}
            duals = {name: forward_ad.make_dual(inputs[name].clone(), tangent) for name, tangent in copied.items()}
            pairs = {name: forward_ad.unpack_dual(v) for name, v in differentiated(run(inputs | duals), chosen).items()}
            if strict and all(pair.tangent is None for pair in pairs.values()):
                raise LookupError("no output depends on the inputs in a way that autograd sees")
            return {
                tangent_name(name): torch.zeros_like(primal) if tangent is None else tangent.to(primal.dtype, copy=True)
                for name, (primal, tangent) in pairs.items()
            }

    return pushed
