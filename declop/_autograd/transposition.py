"""Whether a written `backward` can be transposed, to give forward mode.

It must be linear in its gradient, and autograd must see all of it. A rule that clips its gradient, or detaches a part
of it, would give a wrong tangent. So each call is tested, until one has shown that no later call can fail.
"""

from __future__ import annotations

import contextlib
import copy
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._dispatch import numerics, synchronization
from .._dispatch.operator import Operator, cached_per_operator
from .._lower.signature import map_distinct, tensors_in
from .._read.definition import Rule
from .._torch import autograd, tracing
from . import agreement, derived, written_backward
from .call_record import CallRecord
from .function import TensorFunction, vjp


@cached_per_operator
def _known_linear(operator: Operator) -> set[tuple[bool, ...]]:
    """For which wanted gradients `backward` needs no more tests."""
    return set()


def check(record: CallRecord, rule: Rule, saved: Sequence[Tensor]) -> Tensor | None:
    """It raises, or gives None or a zero, as the tests of `agreement` do."""
    operator, wanted = record.operator, tuple(meta.requires_grad for meta in record.metas(record.plan.inputs))
    if wanted in _known_linear(operator):
        return None
    reason = f"{rule.name} is not linear in its gradient, in a way that autograd sees, so it cannot be transposed"
    error = derived.FORWARD.error(operator, reason)
    with agreement.outside_transforms(saved) as tensors:
        fails, is_large = _compare(record, rule, tensors)
        # A surrogate may clip only some gradients.
        if operator.definition.options.surrogate or tracing.has_no_data(tensors_in([fails])):
            return agreement.require(record, fails, error)
        if synchronization.ask(operator, fails, error, wanted):
            # The derivative may be all rounding error, as for a saturated softmax. Not every rule takes float64.
            with contextlib.suppress(RuntimeError, TypeError):
                fails = is_large | _compare(record.map(_in_float64), rule, map_distinct(_in_float64, tensors))[0]
            return agreement.require(record, synchronization.ask(operator, fails, error, (wanted, "float64")), error)
        if synchronization.is_allowed(tensors_in([fails])):
            with contextlib.suppress(RuntimeError):  # A rule may refuse a huge gradient.
                if not synchronization.ask(operator, _may_fail_later(record, rule, tensors), error, (wanted, "later")):
                    _known_linear(operator).add(wanted)
        return None


def _compare(record: CallRecord, rule: Rule, saved: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    size = agreement.probe_size(record.operator, rule.function)
    probes = agreement.output_probes(record, size)
    function = written_backward.as_function_of_grads(record, rule, saved, probes)
    return is_not_linear(record, function, tensors_in(probes), size)


def is_not_linear(
    record: CallRecord, function: TensorFunction, probes: Sequence[Tensor], size: float
) -> tuple[Tensor, Tensor]:
    """Whether `<t, function(h)>` differs from `<transposed(t), h>`, and whether by more than rounding ever would.

    The function is transposed at `probes`, whose elements are at most `size`. `h` has the opposite signs and the
    opposite order of sizes. About one `t` in two hundred hides even a large difference, so two are tried.
    """
    others = [-probe.sgn() * (1.5 * size - probe.abs()) for probe in probes]
    found, products = function(*others), []
    for salt in 7, 11:
        weights = [numerics.probe(each, salt) for each in found]
        products.append((weights, numerics.dot(vjp(function, probes, [True] * len(probes), weights), others)))

    def differ(floor: Tensor) -> Tensor:
        first, second = (agreement.products_differ(record, t, found, expected, floor) for t, expected in products)
        return first | second

    # A normalization multiplies its rounding errors by about a thousand where the variance is zero.
    return differ(agreement.rounding(record, probes, steps=4096)), differ(1e-5 * numerics.norm(probes))


def _may_fail_later(record: CallRecord, rule: Rule, saved: Sequence[Tensor]) -> Tensor | bool:
    """A test shows nothing of a gradient that is zero, or that stays under the value at which the rule clips it."""
    size = agreement.probe_size(record.operator, rule.function)
    probes = agreement.output_probes(record, size)
    function = written_backward.as_function_of_grads(record, rule, saved, probes)
    found = [grad for grad in function(*tensors_in(probes)) if grad.numel()]
    flags: list[Tensor | bool] = [numerics.widened(grad).abs().max() == 0 for grad in found]
    if size > 1:
        largest = min(torch.finfo(meta.dtype).max for meta in record.wanted() + record.outputs())
        scale = 2.0 ** min(math.log2(largest) // 4, 64)
        scaled = function(*(scale * grad for grad in tensors_in(probes)))
        flags.append(numerics.differ(found, [grad / scale for grad in scaled if grad.numel()]))
    return numerics.any_of(tensors_in(flags))


def _in_float64(value: Any) -> Any:
    """For a tensor, or a `TensorMeta`. One that `save` returned has no dtype."""
    if value.dtype is None or not autograd.is_inexact(value):
        return value
    dtype = torch.promote_types(value.dtype, torch.float64)
    if isinstance(value, Tensor):
        return value.to(dtype)
    value = copy.copy(value)
    value.dtype = dtype
    return value
