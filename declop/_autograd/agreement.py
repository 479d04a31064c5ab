"""Whether one derivative may stand in for another.

A written derivative is the op's derivative. Where it is opaque, forward mode and higher orders can come only from
`forward`, whose derivative may be another: that of a solver's iterations, say. So the two are compared first, on the
call's own arguments and a fixed gradient. Under `vmap` the comparison takes the first sample.

Each test raises, or gives None. In a graph, where there is no data, it gives a zero whose computation raises, and which
the caller must add to its result.
"""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Iterator, Sequence
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from .._dispatch import first_calls, numerics, synchronization
from .._dispatch.escape_detection import ESCAPES
from .._dispatch.mentioned import Mentioned
from .._dispatch.operator import Operator, cached_per_operator
from .._dispatch.reached_state import is_authors
from .._errors import MissingRuleError
from .._lower.signature import map_distinct, tensors_in
from .._read.code import has_while_loop
from .._read.definition import Function, Rule
from .._torch import autograd, distributed, keys, tracing, transforms
from . import deferred, derived, written_backward, written_jvp
from .call_record import CallRecord
from .function import Gradients, TensorFunction, vjp

_DETACHING = {"detach", "data", "no_grad", "set_grad_enabled"}
_READ_VALUES = {Tensor.__bool__, Tensor.__int__, Tensor.allclose, Tensor.equal, torch.allclose, torch.equal, *ESCAPES}


@cached_per_operator
def probe_size(operator: Operator, function: Function) -> int:
    """A large fixed gradient keeps a rule that clips from passing for a linear one. But a rule that iterates until it
    meets an absolute tolerance might never meet it."""
    functions = (each for each in Mentioned(operator.cls, [function]).objects.values() if type(each) is FunctionType)
    authors = (each for each in functions if is_authors(each.__module__))
    return 1 if any(has_while_loop(each.__code__) for each in authors) else 64


class FiniteDifferenceTest:
    """It is needed if `forward` may have the right first derivative and a wrong second one.

    That is so for a solver whose history holds one Newton step: after a detached solve, or since it was started at the
    solution and has left its loop at once. So the signs are that `forward` detaches, or reads the values of a tensor.
    """

    def __init__(self, operator: Operator) -> None:
        names = Mentioned(operator.cls, [operator.definition.forward.function]).names
        self.is_needed = not names.isdisjoint(_DETACHING)

    def note(self, function: derived.ForwardAsFunction) -> None:
        self.is_needed |= not _READ_VALUES.isdisjoint(function.escapes.called)


@contextlib.contextmanager
def outside_transforms(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Outside of all transforms. Yields the tensors without their wrappers."""
    hidden = contextlib.nullcontext() if tracing.is_faking() else autograd.unseen_by_modes()
    with hidden, transforms.cleared(), autograd.modes(False, False), keys.without_autocast():
        yield map_distinct(_whole, tensors)


def _whole(tensor: Tensor) -> Tensor:
    """A DTensor is gathered, since it does not mix with the fixed gradient."""
    sample: Any = transforms.first_sample(tensor).detach()
    whole: Tensor = sample.full_tensor() if distributed.is_dtensor(sample) else sample
    return whole


def without_transforms(saved: Sequence[Tensor], arguments: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """For a test that may be made when the transforms are over."""
    with outside_transforms([*saved, *arguments]) as tensors:
        return tensors[: len(saved)], tensors[len(saved) :]


def output_probes(record: CallRecord, size: float = 1) -> list[Tensor | None]:
    """A gradient for each output whose gradient the rule takes."""
    plan = record.plan
    ignored = record.metas([at for positions in plan.grads_ignored.values() for at in positions])
    return [None if meta in ignored else size * numerics.probe(meta, i) for i, meta in enumerate(record.outputs())]


def require(record: CallRecord, fails: Tensor | bool, error: MissingRuleError) -> Tensor | None:
    if isinstance(fails, Tensor) and tracing.has_no_data([fails]):
        return deferred.zero_or_raise([fails], error)
    synchronization.raise_if(record.operator, fails, error)
    return None


def _tolerance(record: CallRecord) -> float:
    return max(5e-3, numerics.epsilon(record.wanted() + record.outputs()) ** 0.5)


def rounding(record: CallRecord, grads: Gradients, steps: int = 16) -> Any:
    """A derivative that is zero in theory is rounding error in practice, on the scale of the fixed gradients."""
    epsilon = numerics.epsilon(record.wanted() + record.outputs())
    return min(_tolerance(record) ** 3, steps * epsilon) * numerics.norm(tensors_in(grads))


def _by_tensor(record: CallRecord, arguments: Sequence[Tensor], grads: Gradients) -> list[Tensor]:
    """Where one tensor was passed for several arguments, only the sum of their gradients matters."""
    tensors, totals = dict(zip(record.metas(record.plan.tensor_arguments), arguments)), dict[int, Tensor]()
    for meta, grad in zip(record.wanted(), grads):
        key, grad = id(tensors[meta]), meta.zeros() if grad is None else numerics.widened(grad).to(meta.device)
        totals[key] = totals[key] + grad if key in totals else grad
    return list(totals.values())


def check_forward(
    record: CallRecord, saved: Sequence[Tensor], arguments: Sequence[Tensor], purpose: derived.Purpose
) -> Tensor | None:
    """That `forward` has the derivative which the record's rule gives. `arguments` are all the tensor arguments."""
    assert record.plan.rule is not None
    with outside_transforms([*saved, *arguments]) as tensors:
        fails = _forward_disagrees(record, record.plan.rule, tensors[: len(saved)], tensors[len(saved) :], purpose)
        is_higher = purpose.what == derived.HIGHER.what
        if is_higher and isinstance(fails, Tensor) and record.operator.kept(FiniteDifferenceTest).is_needed:
            fails = fails | _second_derivative_is_lost(record, tensors[len(saved) :], purpose)
        return require(record, fails, _disagrees(record, record.plan.rule, purpose))


def check_closed_over(record: CallRecord, saved: Sequence[Tensor], arguments: Sequence[Tensor]) -> None:
    """Warn if the tensors that a higher-order op's function closes over get the gradients of another function.

    Those gradients come from `forward`, since the written rule speaks only of the operands. So the two are compared on
    the operands. A solver may agree at first and not once it is warm-started, so on the CPU that is repeated ever
    more rarely. A rule that only reverses the gradient of its operands does so on purpose.
    """
    operator, rule, state = record.operator, record.plan.rule, first_calls.of(record.operator)
    assert rule is not None
    closed = record.metas(rule.derived_slots)
    if not any(meta.requires_grad for meta in closed) or tracing.has_no_data(arguments):
        return
    if not (synchronization.is_allowed(arguments) and state.is_next_check(synchronization.is_free(arguments))):
        return
    record, takes_all = record.map(copy.copy), len(record.wanted()) == sum(meta.requires_grad for meta in closed)
    for slot in record.plan.inputs:
        for meta in record.metas([slot]):
            is_added = takes_all and autograd.is_inexact(meta) and not operator.definition.forward.takes_needs
            meta.requires_grad = slot not in rule.derived_slots and (meta.requires_grad or is_added)
    record.needs = record.needs_from_metas()
    with contextlib.suppress(MissingRuleError), outside_transforms([*saved, *arguments]) as tensors:
        if _forward_disagrees(record, rule, tensors[: len(saved)], tensors[len(saved) :], derived.REVERSE, True):
            state.warn(
                "closed over",
                rule.place,
                f"{operator.title}.{rule.name} is not the derivative of forward. The tensors that "
                f"{operator.definition.parameters[0].name} closes over get their gradients from forward all the same, "
                f"so those are probably wrong.\nPass them as operands, and return their gradients from {rule.name}.",
            )


def _forward_disagrees(
    record: CallRecord,
    rule: Rule,
    saved: list[Tensor],
    arguments: list[Tensor],
    purpose: derived.Purpose,
    may_reverse: bool = False,
) -> Tensor | bool:
    if not record.wanted() or any(meta.shape is None for meta in record.wanted() + record.outputs()):
        return False
    grads = output_probes(record, probe_size(record.operator, rule.function))
    if all(grad is None for grad in grads):
        return False
    function = derived.function_of(record, purpose)
    expected = derived.gradients_of(record, function, arguments, grads)
    record.operator.kept(FiniteDifferenceTest).note(function)
    if rule is record.operator.definition.jvp:
        return _compare_jvp(record, rule, saved, arguments, grads, expected)
    saved = written_backward.with_copied_residuals(record, saved) if rule.consumes else saved
    ours, theirs = (
        _by_tensor(record, arguments, each) for each in (written_backward.run(record, rule, saved, grads), expected)
    )
    if may_reverse and (along := numerics.dot(ours, theirs)) < 0:
        theirs = [grad * along / numerics.dot(theirs, theirs) for grad in theirs]
    tolerance, epsilon = _tolerance(record), numerics.epsilon(record.wanted() + record.outputs())
    noise = rounding(record, grads)
    floor = 0.1 * tolerance * numerics.norm(ours) + noise
    if may_reverse:  # A solver's result depends on its initial guess a little, for which a rule rightly gives zero.
        floor = floor + (numerics.norm(ours) == 0) * tolerance * numerics.norm(tensors_in(grads))
    flags = [numerics.norm([a - b]) > tolerance * numerics.norm([a]) + floor for a, b in zip(ours, theirs)]
    if not may_reverse and (sizes := [a.abs().max() for a in ours if a.numel()]):
        floor = epsilon**0.6 * sum(sizes) + noise
        flags += [_far_apart(a, b, floor).any() for a, b in zip(ours, theirs) if a.numel()]
    return numerics.any_of(flags)


def _far_apart(first: Tensor, second: Tensor, floor: Tensor | float) -> Tensor:
    """For each element. This finds a wrong one that a norm would hide among larger ones, or among many."""
    sizes = torch.maximum(first.abs(), second.abs())
    return (first - second).abs() > 0.25 * sizes + 0.05 * sizes.median() + floor


def _second_derivative_is_lost(record: CallRecord, arguments: list[Tensor], purpose: derived.Purpose) -> Tensor | bool:
    """Compare the second derivative of `forward` with finite differences of the op's first, where two steps agree."""
    operator, metas, grads = record.operator, record.metas(record.plan.tensor_arguments), output_probes(record)
    moving = {id(tensor): tensor for tensor, meta in zip(arguments, metas) if meta.requires_grad}
    points, epsilon = list(moving.values()), numerics.epsilon(record.wanted() + record.outputs())
    if epsilon > 1e-6 or any(point.layout is not torch.strided or point.is_nested for point in points):
        return False
    forward = derived.ForwardAsFunction(operator, record.flat, purpose)

    def first_derivative(function: TensorFunction, *given: Tensor) -> list[Tensor]:
        def of_points(*own: Tensor) -> Sequence[Tensor]:
            moved = dict(zip(moving, own))
            return function(*(moved.get(id(tensor), tensor) for tensor in arguments))

        found = vjp(of_points, given, wanted, grads)
        return [torch.zeros_like(point) if grad is None else grad for point, grad in zip(given, found)]

    def difference(step: float) -> list[Tensor]:
        ahead, behind = (
            first_derivative(forward.call_op, *(p + s * d for p, d in zip(points, directions))) for s in (step, -step)
        )
        return [numerics.widened(a - b) / (2 * step) for a, b in zip(ahead, behind)]

    wanted, directions = [True] * len(points), [point * numerics.probe(point, 3).real for point in points]
    of_forward = functools.partial(first_derivative, forward)
    second, step = vjp(of_forward, points, wanted, directions), max(epsilon ** (1 / 3), 1e-3)
    try:
        long, short = difference(step), difference(step / 3)
    except Exception:  # The step has left the op's domain, and it may say so with any kind of error.
        return False
    floor = 0.01 * sum(grad.abs().max() for grad in of_forward(*points) if grad.numel())
    flags = [
        (_far_apart(a, 0 * a if own is None else numerics.widened(own), floor) & ((a - b).abs() < 0.01 * a.abs())).any()
        for a, b, own in zip(long, short, second)
        if a.numel()
    ]
    return numerics.any_of(flags)


def _compare_jvp(
    record: CallRecord, rule: Rule, saved: list[Tensor], arguments: list[Tensor], grads: Gradients, expected: Gradients
) -> Tensor | bool:
    """`<u, J t> == <Jᵀ u, t>`, with a tangent `t` near `Jᵀ u`, so that the sums do not cancel."""
    totals, size = iter(_by_tensor(record, arguments, expected)), probe_size(record.operator, rule.function)
    tensors, chosen = dict(zip(record.metas(record.plan.tensor_arguments), arguments)), dict[int, Tensor]()
    for meta in record.wanted():
        if id(tensors[meta]) not in chosen:
            chosen[id(tensors[meta])] = (next(totals) / size + numerics.probe(meta, len(chosen) + 5) / 4).to(meta.dtype)
    inputs = record.metas(record.plan.inputs)
    tangents = [chosen[id(tensors[meta])] if meta.requires_grad else meta.zeros() for meta in inputs]
    theirs = numerics.dot(expected, [tangent for meta, tangent in zip(inputs, tangents) if meta.requires_grad])
    found = written_jvp.run(record, rule, saved, tangents)
    return products_differ(record, grads, found, theirs, rounding(record, grads))


def products_differ(record: CallRecord, left: Gradients, right: Gradients, expected: Tensor, floor: Tensor) -> Tensor:
    """Whether the inner product of `left` and `right` is not the `expected` one. `floor` allows for rounding."""
    product = numerics.dot(left, right)
    terms = numerics.norm(a * b for a, b in zip(left, right) if a is not None and b is not None)
    differs: Tensor = abs(product - expected) > _tolerance(record) * (abs(product) + terms) + floor
    return differs


def check_tangents(
    record: CallRecord, saved: Sequence[Tensor], tangents: Sequence[Tensor], found: Gradients
) -> Tensor | None:
    """`<u, J t> == <Jᵀ u, t>`, for tangents that were `found` by running `forward` once, beside an opaque rule."""
    rule = record.plan.rule
    assert rule is not None
    found = [meta.zeros() if tangent is None else tangent for meta, tangent in zip(record.outputs(), found)]
    with outside_transforms([*saved, *tangents, *tensors_in(found)]) as tensors:
        saved, tangents, found = tensors[: len(saved)], tensors[len(saved) : -len(found)], tensors[-len(found) :]
        grads = output_probes(record, probe_size(record.operator, rule.function))
        ours = written_backward.as_function_of_grads(record, rule, saved, grads)(*tensors_in(grads))
        fails = products_differ(record, grads, found, numerics.dot(ours, tangents), rounding(record, grads))
        return require(record, fails, _disagrees(record, rule, derived.FORWARD))


def _disagrees(record: CallRecord, rule: Rule, purpose: derived.Purpose) -> MissingRuleError:
    reason = f"{rule.name} cannot give it, and the derivative of forward cannot stand in, since the two disagree"
    reason += " (at a kink, they must choose the same side)"
    return purpose.error(record.operator, reason)
