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
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .._dispatch import first_calls, numerics
from .._errors import MissingRuleError
from .._lower.signature import map_distinct, tensors_in
from .._read.definition import Rule
from .._torch import autograd, keys, tracing, transforms
from . import deferred, derived, written_backward, written_jvp
from .call_record import CallRecord
from .function import Gradients, vjp

_LARGE = 64
"""The size of the fixed gradient. A rule that clips its gradient must not pass for a linear one."""


@contextlib.contextmanager
def _plain(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Outside of all transforms. Yields the tensors without their wrappers."""
    hidden = contextlib.nullcontext() if tracing.is_faking() else autograd.unseen_by_modes()
    with hidden, transforms.cleared(), autograd.modes(False, False), keys.without_autocast():
        yield map_distinct(lambda tensor: transforms.first_sample(tensor).detach(), tensors)


def without_transforms(saved: Sequence[Tensor], arguments: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """For a test that may be made when the transforms are over."""
    with _plain([*saved, *arguments]) as tensors:
        return tensors[: len(saved)], tensors[len(saved) :]


def output_probes(record: CallRecord, size: float = 1) -> list[Tensor | None]:
    """A gradient for each output whose gradient the rule takes."""
    plan = record.plan
    ignored = record.metas([at for positions in plan.grads_ignored.values() for at in positions])
    return [None if meta in ignored else size * numerics.probe(meta, i) for i, meta in enumerate(record.outputs())]


def _require(fails: Tensor | bool, error: MissingRuleError) -> Tensor | None:
    if isinstance(fails, Tensor) and tracing.has_no_data([fails]):
        return deferred.zero_or_raise([fails], error)
    if fails:
        raise error
    return None


def _tolerance(record: CallRecord) -> float:
    return max(5e-3, numerics.epsilon(record.wanted() + record.outputs()) ** 0.5)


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
    with _plain([*saved, *arguments]) as tensors:
        fails = _forward_disagrees(record, record.plan.rule, tensors[: len(saved)], tensors[len(saved) :], purpose)
        return _require(fails, _disagrees(record, record.plan.rule, purpose))


def check_closed_over(record: CallRecord, saved: Sequence[Tensor], arguments: Sequence[Tensor]) -> None:
    """Warn if the tensors that a higher-order op's function closes over get the gradients of another function.

    Those gradients come from `forward`, since the written rule speaks only of the operands. So the two are compared on
    the operands. A solver may agree at first and not once it is warm-started, so that is repeated ever more rarely.
    A rule that only reverses the gradient of its operands does so on purpose.
    """
    operator, rule, state = record.operator, record.plan.rule, first_calls.of(record.operator)
    assert rule is not None
    closed = record.metas(rule.derived_slots)
    if not any(meta.requires_grad for meta in closed) or tracing.has_no_data(arguments) or not state.is_next_check():
        return
    record, takes_all = record.map(copy.copy), len(record.wanted()) == sum(meta.requires_grad for meta in closed)
    for slot in record.plan.inputs:
        for meta in record.metas([slot]):
            is_added = takes_all and autograd.is_inexact(meta) and not operator.definition.forward.takes_needs
            meta.requires_grad = slot not in rule.derived_slots and (meta.requires_grad or is_added)
    record.needs = record.needs_from_metas()
    with contextlib.suppress(MissingRuleError), _plain([*saved, *arguments]) as tensors:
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
    grads = output_probes(record, _LARGE)
    if all(grad is None for grad in grads):
        return False
    expected = derived.gradients_of(record, arguments, grads, purpose)
    if rule is record.operator.definition.jvp:
        return _compare_jvp(record, rule, saved, arguments, grads, expected)
    saved = written_backward.with_copied_residuals(record, saved) if rule.consumes else saved
    ours, theirs = (
        _by_tensor(record, arguments, each) for each in (written_backward.run(record, rule, saved, grads), expected)
    )
    if may_reverse and (along := numerics.dot(ours, theirs)) < 0:
        theirs = [grad * along / numerics.dot(theirs, theirs) for grad in theirs]
    tolerance = _tolerance(record)
    # A gradient that is zero in theory is rounding error in practice, on the scale of the other gradients.
    floor = tolerance * (0.1 * numerics.norm(ours) + tolerance**2 * numerics.norm(tensors_in(grads)))
    flags = [numerics.norm([a - b]) > tolerance * numerics.norm([a]) + floor for a, b in zip(ours, theirs)]
    return torch.stack([flag.to(flags[0].device) for flag in flags]).any()


def _compare_jvp(
    record: CallRecord, rule: Rule, saved: list[Tensor], arguments: list[Tensor], grads: Gradients, expected: Gradients
) -> Tensor | bool:
    """`<u, J t> == <Jᵀ u, t>`, with a tangent `t` near `Jᵀ u`, so that the sums do not cancel."""
    totals = iter(_by_tensor(record, arguments, expected))
    tensors, chosen = dict(zip(record.metas(record.plan.tensor_arguments), arguments)), dict[int, Tensor]()
    for meta in record.wanted():
        if id(tensors[meta]) not in chosen:
            chosen[id(tensors[meta])] = (next(totals) / _LARGE + numerics.probe(meta, len(chosen) + 5) / 4).to(
                meta.dtype
            )
    inputs = record.metas(record.plan.inputs)
    tangents = [chosen[id(tensors[meta])] if meta.requires_grad else meta.zeros() for meta in inputs]
    theirs = numerics.dot(expected, [tangent for meta, tangent in zip(inputs, tangents) if meta.requires_grad])
    found = written_jvp.run(record, rule, saved, tangents)
    return _differ(numerics.dot(grads, found), theirs, grads, found, _tolerance(record))


def _differ(first: Tensor, second: Tensor, left: Gradients, right: Gradients, tolerance: float) -> Tensor | bool:
    """Of two inner products, the first of which is that of `left` and `right`."""
    terms = numerics.norm(a * b for a, b in zip(left, right) if a is not None and b is not None)
    floor = tolerance**3 * numerics.norm(a for a in left if a is not None)
    differs: Tensor | bool = abs(first - second) > tolerance * (abs(first) + terms) + floor
    return differs


def check_tangents(
    record: CallRecord, saved: Sequence[Tensor], tangents: Sequence[Tensor], found: Gradients
) -> Tensor | None:
    """`<u, J t> == <Jᵀ u, t>`, for tangents that were `found` by running `forward` once, beside an opaque rule."""
    rule = record.plan.rule
    assert rule is not None
    found = [meta.zeros() if tangent is None else tangent for meta, tangent in zip(record.outputs(), found)]
    with _plain([*saved, *tangents, *tensors_in(found)]) as tensors:
        saved, tangents, found = tensors[: len(saved)], tensors[len(saved) : -len(found)], tensors[-len(found) :]
        grads = output_probes(record, _LARGE)
        ours = written_backward.as_function_of_grads(record, rule, saved, grads)(*tensors_in(grads))
        fails = _differ(numerics.dot(grads, found), numerics.dot(ours, tangents), grads, found, _tolerance(record))
        return _require(fails, _disagrees(record, rule, derived.FORWARD))


def _disagrees(record: CallRecord, rule: Rule, purpose: derived.Purpose) -> MissingRuleError:
    reason = f"{rule.name} cannot give it, and the derivative of forward cannot stand in, since the two disagree"
    return purpose.error(record.operator, reason)


def check_linear(record: CallRecord, rule: Rule, saved: Sequence[Tensor]) -> Tensor | None:
    """That autograd sees `backward` as the linear function of its gradient that it should be."""
    with _plain(saved) as tensors:
        probes = output_probes(record, _LARGE)
        grads, tangents = [g for g in probes if g is not None], [numerics.probe(m, 7) for m in record.wanted()]
        function = written_backward.as_function_of_grads(record, rule, tensors, probes)
        transposed = vjp(function, grads, [True] * len(grads), tangents)
        opposite = function(*(-grad for grad in grads))
        fails = _differ(
            numerics.dot(tangents, opposite), -numerics.dot(transposed, grads), tangents, opposite, _tolerance(record)
        )
        reason = f"{rule.name} is not linear in its gradient, in a way that autograd sees, so it cannot be transposed"
        return _require(fails, derived.FORWARD.error(record.operator, reason))
