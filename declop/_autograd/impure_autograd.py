"""Running `forward` once under autograd, and watching that autograd follows it.

That gives the gradients of a `random` or `effects` op with no written rule, which must not run twice.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from .._dispatch import escape_detection, numerics, random_state, synchronization
from .._dispatch.operator import Operator
from .._lower.signature import Flat, map_slots, pick, tensors_in
from .._torch import autograd, guards, memory, tracing, transforms, writes
from . import derived, lost_outputs, plain_code


def run_under_autograd(operator: Operator, flat: Flat) -> Flat | None:
    """`forward` as plain code. None if it is not such code, and the op may be run again in another way."""
    signature, definition = operator.signature, operator.definition
    inputs = [tensor for tensor in pick(flat, signature.differentiable) if autograd.is_inexact(tensor)]
    written = pick(flat, signature.differentiable_updated)
    autograd.bump_versions(pick(flat, signature.mutable))
    before = {
        index: (tensor.detach().clone(), _history(tensor), memory.version(tensor))
        for index, tensor in enumerate(written)
        # A functionalized tensor has no memory through which a write could bypass autograd.
        if autograd.is_tracked(tensor) and not transforms.is_functionalized(tensor)
    }
    rewinding = random_state.restored(tensors_in(flat), tensors_in(flat, torch.Generator), always=False)
    try:
        with rewinding, escape_detection.watching(detaching=True) as watcher:
            returns = derived.run_forward(operator, flat)
    except Exception as error:
        if not escape_detection.is_untraceable(error):
            raise
        if definition.options.effects or signature.mutable:
            raise derived.REVERSE.error(
                operator, f"forward is not differentiable torch code ({escape_detection.summary(error)})"
            ) from error
        return None
    if definition.is_pure and not definition.options.recompute:
        # Most calls of such an op go through `plain_code`, and a selective checkpoint expects the same ops from all.
        returns = plain_code.without_aliases(operator, returns, flat)
    else:
        own = [index for index, column in enumerate(signature.returns) if not (column.structural or column.is_view)]
        # Once a constant is detached, any other holder of it, such as a global, counts as a user of its memory.
        returns = map_slots(lambda tensor: tensor if autograd.is_tracked(tensor) else tensor.detach(), returns, own)
        returns = map_slots(functools.partial(_writable, set(map(id, tensors_in(flat)))), returns, own)
    returns, outputs = lost_outputs.with_known_views(operator, returns, flat)
    if not any(map(autograd.is_tracked, inputs)):
        return returns
    error_for = functools.partial(
        derived.REVERSE.error, operator, "autograd does not see how forward computes its results"
    )
    unseen = [tensor for tensor in written if watcher.memory_escape and autograd.is_tracked(tensor)] or [
        written[index]
        for index, (old, history, version) in before.items()
        if _history(written[index]) == history
        and synchronization.ask(operator, derived.was_written(old, written[index], version), error_for(), index)
    ]
    lost = [output for output in outputs if not autograd.is_tracked(output)]
    if watcher.memory_escape and not derived.reach_all(outputs, [tensor for tensor in inputs if tensor.requires_grad]):
        lost = outputs
    elif len(lost) < len(outputs) and not watcher.value_escape:
        lost = []  # constants
    lost = list({id(tensor): tensor for tensor in lost + unseen}.values())
    return lost_outputs.refuse_derivative(operator, returns, lost, inputs, error_for, written) if lost else returns


def _writable(taken: set[int], result: Tensor) -> Tensor:
    """The caller is free to write to a result, so it is copied if it is an argument, or autograd may have saved it."""
    is_followed = transforms.active() or autograd.in_dual_level() or writes.has_saved_tensor_hooks()
    is_dense = type(result) is Tensor and result.layout is torch.strided and not result.is_nested
    is_new = id(result) not in taken and not (result.is_leaf and result.requires_grad)
    taken.add(id(result))
    if is_followed or not (is_dense and is_new and guards.are_plain([result])) or memory.is_expanded(result):
        return result.clone()
    return result if memory.is_sole_owner(result) and not tracing.is_recording() else result.clone()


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
    """This changes with each write that any level of autograd sees."""
    nodes = [layer.grad_fn for layer in transforms.layers(tensor)]
    tangents = (transforms.LegacyVmapLevel().unbatch(tangent)[0] for tangent in autograd.tangents_of(tensor))
    return nodes, list(map(memory.version, tangents))
