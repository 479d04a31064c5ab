"""The loops and the recomputation that remain for a call, each with the declaration that removes it.

The decisions are those of `_transforms/vmap.py` and `_autograd/plan.py`. Whether code can be batched shows only when it
runs, and `explain` runs none. So it quotes the last attempt, or else goes by the names that the code mentions.
"""

from __future__ import annotations

from collections.abc import Iterator

from .._autograd import single_run
from .._autograd.function import may_differentiate
from .._autograd.plan import choose_rule, plan_for
from .._dispatch import kernels
from .._dispatch.mentioned import Mentioned
from .._dispatch.operator import Operator
from .._lower.signature import Flat, pick, tensors_in
from .._read.definition import Method, Rule
from .._torch import keys, transforms
from .._transforms import attempts, batch_dims
from .._transforms.vmap import Batch

_LEAVING_TORCH = ("numpy", "data_ptr", "item", "tolist")
_GUFUNC = "Pass gufunc= if its kernels broadcast over leading dimensions"


def repeats_in(operator: Operator, flat: Flat) -> list[tuple[str, str]]:
    """What runs more than once, and the remedy. The loops are those under `vmap`, whether or not the call is in one."""
    tensors = tensors_in(flat)
    if not tensors or operator.python_call or operator.definition.identity.existing:
        return []
    backend, plan = keys.backend_of(tensors), plan_for(operator, None)
    differentiated = bool(plan.outputs) and may_differentiate(pick(flat, plan.inputs))
    is_ours = differentiated and not kernels.replaces_autograd(operator, backend)
    rule = choose_rule(operator, backend)
    found = list(_recomputation(operator, flat)) if is_ours and rule is None else []
    if not (operator.is_foreign("FuncTorchBatched") or kernels.candidates(operator, "FuncTorchBatched")):
        found += _loops(_batch_of(operator, flat), differentiated, rule if is_ours else None)
    return found


def _recomputation(operator: Operator, flat: Flat) -> Iterator[tuple[str, str]]:
    if plan_for(operator, None).can_rerun and not single_run.skips_recompute(operator, flat):
        helps = single_run.could_skip_recompute(operator, flat)
        remedy = "Write `backward`, or pass recompute=False" if helps else "Write `backward`"
        yield "recomputation: the backward pass runs forward again", remedy


def _batch_of(operator: Operator, flat: Flat) -> Batch:
    level = transforms.TransformLevel() if transforms.active() else None
    if level is None or level.kind != "Vmap":
        return Batch(operator, flat, [False for _ in tensors_in(flat)], 2, "different")
    with level.lowered():
        return Batch(operator, *batch_dims.in_front(flat, level.unbatch), level.batch_size, level.randomness)


def _loops(batch: Batch, differentiated: bool, rule: Rule | None) -> Iterator[tuple[str, str]]:
    operator, definition = batch.operator, batch.operator.definition
    batches_methods = definition.vmap is None and not batch.broadcasts()
    reason = batch.why_loops(differentiated, needs_residuals=differentiated)
    if reason is None and batches_methods:
        reason = _why_not_batched(operator, definition.forward) if definition.has_body else "forward has no body"
    if reason is not None:
        yield f"a loop: under vmap it runs once for each sample, since {reason}", _remedy(batch)
    if rule is None:
        return
    if rule is definition.backward:
        if batches_methods and (reason := _why_not_batched(operator, rule)):
            yield f"a loop: after vmap, backward runs once for each sample, since {reason}", _remedy(batch)
        return
    loop = f"a loop: for per-sample gradients and Jacobians, {rule.name} runs once for each sample"
    if definition.options.gufunc is None:
        yield loop, _GUFUNC
        return
    from .._gufunc import backward

    if reason := backward.why_loops(operator):
        yield f"{loop}, since {reason}", "Return those values as residuals"


def _remedy(batch: Batch) -> str:
    definition = batch.operator.definition
    if definition.vmap is None and batch.operator.signature.scratch:
        return "Write `vmap`"
    if definition.vmap is None:
        return f"{_GUFUNC}, or write `vmap`" if definition.options.gufunc is None else "Write `vmap`"
    replace = "Remove `vmap`" if definition.options.gufunc is not None else f"{_GUFUNC}, in place of `vmap`"
    drops = attempts.of(batch.operator).rule_drops_residuals
    return f"{replace}, or let it return WithResiduals" if drops else replace


def _why_not_batched(operator: Operator, method: Method | Rule) -> str | None:
    if failure := attempts.of(operator).failures.get(method.name):
        return f"{method.name} could not be batched ({failure})"
    names = Mentioned(operator.cls, [method.function]).names
    return next((f"{method.name} uses .{name}()" for name in _LEAVING_TORCH if name in names), None)
