"""Derivatives of a computation, as computations of their own."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._compare.closeness import noise_like
from .._compare.named import Outputs, Point, Run
from .._compare.tensors import is_dense, is_inexact

Chooser = Callable[[str], bool]
"""Whether the output with this name is differentiated."""


class NotTracked(Exception):
    """No output depends on the inputs in a way that autograd sees."""


def gradient_name(name: str) -> str:
    return f"the gradient of {name}"


def incoming_name(name: str) -> str:
    return f"the incoming gradient of {name}"


def tangent_name(name: str) -> str:
    return f"the tangent of {name}"


def differentiated(outputs: Outputs, chosen: Chooser) -> dict[str, Tensor]:
    return {name: value for name, value in outputs.items() if chosen(name) and is_inexact(value) and is_dense(value)}


def weights_for(name: str, output: Tensor) -> Tensor:
    """The gradient that is fed into an output: the same in every dtype, and zero where the output is masked."""
    output = output.detach()
    noise = noise_like(output, zlib.crc32(name.encode()))
    return noise if output.itemsize == 1 else noise.masked_fill(~output.isfinite(), 0)


def tracked(point: Point, names: Collection[str]) -> Point:
    return point | {
        name: point[name] if point[name].requires_grad else point[name].detach().requires_grad_() for name in names
    }


def pullback(run: Run, names: Sequence[str], chosen: Chooser, create_graph: bool = False, strict: bool = False) -> Run:
    """The gradients of some inputs. The point may bring the incoming gradients, under `incoming_name`.

    With `strict`, it raises where autograd has lost track of every output; otherwise that means zero.
    """

    def gradients(point: Point) -> Outputs:
        point = tracked(point, names)
        inputs = [point[name] for name in names]
        outputs = {name: value for name, value in differentiated(run(point), chosen).items() if value.requires_grad}
        if strict and not outputs:
            raise NotTracked
        weights = [point.get(incoming_name(name)) for name in outputs]
        weights = [
            weights_for(*item) if given is None else given.to(item[1].dtype)
            for item, given in zip(outputs.items(), weights)
        ]
        found: Sequence[Tensor | None] = [None] * len(inputs)
        if outputs:
            found = torch.autograd.grad(
                list(outputs.values()), inputs, weights, allow_unused=True, create_graph=create_graph
            )
        return {
            gradient_name(name): torch.zeros_like(tensor) if grad is None else _dense(grad)
            for name, tensor, grad in zip(names, inputs, found)
        }

    return gradients


def _dense(gradient: Tensor) -> Tensor:
    return gradient if gradient.layout is torch.strided else gradient.to_dense()


def pushforward(run: Run, tangents: Point, chosen: Chooser, strict: bool = False) -> Run:
    def pushed(point: Point) -> Outputs:
        with forward_ad.dual_level():
            duals = {
                name: forward_ad.make_dual(point[name].clone(), tangent.to(point[name].dtype, copy=True))
                for name, tangent in tangents.items()
            }
            pairs = {name: forward_ad.unpack_dual(v) for name, v in differentiated(run(point | duals), chosen).items()}
            if strict and all(pair.tangent is None for pair in pairs.values()):
                raise NotTracked
            return {
                tangent_name(name): torch.zeros_like(primal) if tangent is None else tangent.to(primal.dtype, copy=True)
                for name, (primal, tangent) in pairs.items()
            }

    return pushed
