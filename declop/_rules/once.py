"""Gradients of a `random` or `effects` op that has no written rule. It must not run twice, so autograd follows its run."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from .._lower.signature import Flat, map_slots, pick
from .._torch import autograd, memory
from . import derived, watch
from .graft import graft, refusing
from .operator import Operator


def under_autograd(operator: Operator, flat: Flat) -> Flat | None:
    """`forward` as plain code. None if it is not such code, and the op may be run again in another way."""
    signature = operator.signature
    inputs = [tensor for tensor in pick(flat, signature.differentiable) if autograd.is_inexact(tensor)]
    written = pick(flat, [slot for slot in signature.mutable if slot in signature.differentiable])
    autograd.bump_versions(pick(flat, signature.mutable))
    before = [(tensor.detach().clone(), tensor.grad_fn, memory.version(tensor)) for tensor in written]
    try:
        with watch.watching(detaching=True) as watcher:
            returns = derived.plainly(operator, flat)
    except Exception as error:
        if not (watch.leaves_torch(error) or watch.needs_data(error)):
            raise
        if operator.definition.options.effects or signature.mutable:
            raise _missing(operator, f"forward is not differentiable torch code ({watch.summary(error)})") from error
        return None
    # A result may be an argument, or saved by autograd; and the caller is free to write to what it gets.
    own = [index for index, column in enumerate(signature.returns) if not column.structural]
    returns = map_slots(torch.clone, returns, own)
    outputs = derived.outputs_of(operator, returns, flat)
    unseen = [
        tensor
        for tensor, (old, node, version) in zip(written, before)
        if tensor.grad_fn is node and _is_tracked(tensor) and derived.differs(old, tensor, version)
        if tensor.requires_grad or watcher.raw
    ]
    lost = [output for output in outputs if not _is_tracked(output)]
    if watcher.raw and not derived.reach_all(outputs, [tensor for tensor in inputs if tensor.requires_grad]):
        lost = outputs
    elif len(lost) < len(outputs) and not watcher.exit:
        lost = []  # constants
    lost = list({id(tensor): tensor for tensor in lost + unseen}.values())
    if not lost:
        return returns
    error_for = functools.partial(_missing, operator, "autograd does not see how forward computes its results")
    anchors = [tensor.clone() if any(tensor is other for other in written) else tensor for tensor in inputs]
    tied = dict(zip(map(id, lost), graft([tensor.clone() for tensor in lost], refusing(error_for), anchors)))
    for tensor in written:
        if id(tensor) in tied:
            tensor.copy_(tied[id(tensor)])
    return map_slots(lambda tensor: tied.get(id(tensor), tensor), returns)


def _missing(operator: Operator, reason: str) -> Exception:
    return operator.missing(derived.REVERSE[0], reason, derived.REVERSE[1])


def _is_tracked(tensor: Tensor) -> bool:
    return tensor.requires_grad or autograd.has_tangent(tensor)
