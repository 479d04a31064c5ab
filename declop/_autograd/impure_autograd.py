"""Gradients of a `random` or `effects` op with no written rule. It must not run twice, so autograd follows its run."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from .._dispatch import escape_detection, numerics, random_state, synchronization
from .._dispatch.operator import Operator
from .._lower.signature import Flat, map_slots, pick, tensors_in
from .._torch import autograd, memory
from . import derived
from .attach_derivative import attach_derivative, refusing


def run_under_autograd(operator: Operator, flat: Flat) -> Flat | None:
    """`forward` as plain code. None if it is not such code, and the op may be run again in another way."""
    signature = operator.signature
    inputs = [tensor for tensor in pick(flat, signature.differentiable) if autograd.is_inexact(tensor)]
    written = pick(flat, [slot for slot in signature.mutable if slot in signature.differentiable])
    autograd.bump_versions(pick(flat, signature.mutable))
    before = [(tensor.detach().clone(), _history(tensor), memory.version(tensor)) for tensor in written]
    rewinding = random_state.restored(tensors_in(flat), tensors_in(flat, torch.Generator), always=False)
    try:
        with rewinding, escape_detection.watching(detaching=True) as watcher:
            returns = derived.run_forward(operator, flat)
    except Exception as error:
        if not escape_detection.is_untraceable(error):
            raise
        if operator.definition.options.effects or signature.mutable:
            raise derived.REVERSE.error(
                operator, f"forward is not differentiable torch code ({escape_detection.summary(error)})"
            ) from error
        return None
    # A result may be an argument, or saved by autograd; and the caller is free to write to what it gets.
    own = [index for index, column in enumerate(signature.returns) if not (column.structural or column.is_view)]
    returns = map_slots(torch.clone, returns, own)
    outputs = derived.outputs_of(operator, returns, flat)
    error_for = functools.partial(
        derived.REVERSE.error, operator, "autograd does not see how forward computes its results"
    )
    unseen = [
        tensor
        for index, (tensor, (old, history, version)) in enumerate(zip(written, before))
        if autograd.is_tracked(tensor)
        if watcher.memory_escape
        or (
            _history(tensor) == history
            and synchronization.ask(operator, derived.was_written(old, tensor, version), error_for(), index)
        )
    ]
    lost = [output for output in outputs if not autograd.is_tracked(output)]
    if watcher.memory_escape and not derived.reach_all(outputs, [tensor for tensor in inputs if tensor.requires_grad]):
        lost = outputs
    elif len(lost) < len(outputs) and not watcher.value_escape:
        lost = []  # constants
    lost = list({id(tensor): tensor for tensor in lost + unseen}.values())
    if not lost:
        return returns
    anchors = [tensor.clone() if any(tensor is other for other in written) else tensor for tensor in inputs]
    tied = dict(
        zip(map(id, lost), attach_derivative([tensor.clone() for tensor in lost], refusing(error_for), anchors))
    )
    for tensor in written:
        if id(tensor) in tied:
            tensor.copy_(tied[id(tensor)])
    return map_slots(lambda tensor: tied.get(id(tensor), tensor), returns)


def replay_for_checkpoint(operator: Operator, flat: Flat) -> Flat | None:
    """A reentrant checkpoint made its first run without gradients, and so with a kernel. `forward` must draw alike."""
    signature, tensors = operator.signature, tensors_in(flat)
    generators = random_state.generators(tensors) + tensors_in(flat, torch.Generator)
    states, first = [generator.get_state() for generator in generators], None
    if not operator.definition.options.effects:
        with torch.no_grad():
            copies = map_slots(torch.clone, flat, signature.mutable)
            first = derived.outputs_of(operator, operator.call(copies), copies)
        for generator, state in zip(generators, states):
            generator.set_state(state)
    returns = run_under_autograd(operator, flat)
    if returns is not None:
        error = operator.missing(
            "cannot be replayed by a reentrant checkpoint",
            "its kernel made the first draw, and forward, which gives the gradients, draws otherwise",
            "Pass use_reentrant=False, or return the draw as a residual and write `backward`",
        )
        second = derived.outputs_of(operator, returns, flat)
        synchronization.raise_if(operator, first is None or _draws_differ(first, second), error)
    return returns


def _draws_differ(first: Sequence[Tensor], second: Sequence[Tensor]) -> Tensor | bool:
    flags = []
    for one, other in zip(first, second):
        if one.shape != other.shape:
            return True
        tolerance = torch.finfo(one.dtype).eps ** 0.5
        flags.append(~torch.isclose(one, other.detach(), tolerance, tolerance, equal_nan=True).all())
    return numerics.any_of(flags)


def _history(tensor: Tensor) -> object:
    """This changes with each write that autograd sees."""
    tangent = autograd.unpack_dual(tensor)[1]
    return tensor.grad_fn, None if tangent is None else memory.version(tangent)
