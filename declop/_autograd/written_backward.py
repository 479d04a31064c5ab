"""Calling a written `backward`, or one of its kernels, with the values that it names."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import attrs
from torch import Tensor

from .._dispatch import (
    current_device,
    declarations,
    escape_detection,
    fast_path,
    first_calls,
    forcing,
    kernel_options,
    kernels,
)
from .._lower.signature import map_slots
from .._read.code import may_fall_off_its_end
from .._read.definition import BackwardKernel, Function, Rule, Source
from .._torch import autograd, guards, keys, tracing, transforms
from .._types.kind import Arity
from .._types.leaves import Nothing
from . import deferred, requires_grad, serialized_backward
from .call_record import CallRecord, TensorMeta, cloned
from .check_grads import in_result_structure, match_grads
from .function import Gradients, TensorFunction
from .plan import plan_for, runs_autograd


def _with_grads(record: CallRecord, rule: Rule, grads: Gradients) -> tuple[list[object], CallRecord]:
    """What a rule takes before the values that it names, and the record with gradients in place of the outputs."""
    signature, plan = record.operator.signature, plan_for(record.operator, rule)

    def grad_of(meta: TensorMeta) -> Tensor:
        grad = None if meta.output_index is None else grads[meta.output_index]
        return meta.zeros() if grad is None else grad

    taken = [position for position in plan.grads_taken if position in plan.outputs]
    with_grads = CallRecord(plan, map_slots(grad_of, record.values, taken, TensorMeta), record.needs)
    if signature.result.is_plain and signature.differentiable_returns:
        first = with_grads.returns[:1]
    else:
        first = [] if isinstance(signature.result.kind, Nothing) else [in_result_structure(with_grads, rule.width)]
    if rule.derived_slots:
        wanted = [meta.requires_grad for meta in record.metas(rule.derived_slots)]
        first.insert(0, (wanted, [grad is not None for grad in grads], record))
    return first, with_grads


def run_rule(record: CallRecord, rule: Rule, saved: Sequence[Tensor], grads: Gradients) -> Gradients:
    """Gives a gradient, or None, for each input that wants one."""
    first, with_grads = _with_grads(record, rule, grads)
    call = record.with_tensors(saved)
    with requires_grad.as_in_eager_mode(record, rule, saved):
        if not (fast_path.DEBUG or record.is_first_call):
            return match_grads(record, rule, call.call(rule, *first, grads=with_grads))
        with _checking_writes(record, rule, _read_only(record, rule, saved, grads)):
            value = call.call(rule, *first, grads=with_grads)
    if value is None and may_fall_off_its_end(rule.function):
        message = f"{record.operator.title}.{rule.name} has ended without a `return`, which makes every gradient zero."
        first_calls.of(record.operator).warn("no return", rule.place, f"{message}\nReturn the gradients, or None.")
    return match_grads(record, rule, value)


def run(record: CallRecord, rule: Rule, saved: Sequence[Tensor], grads: Gradients) -> Gradients:
    """`run_rule`, such that anything may be watching: a backward kernel then runs inside the op `<name>_backward`."""
    operator, tensors = record.operator, [*saved, *(grad for grad in grads if grad is not None)]
    if rule is not operator.definition.backward:
        # The backward op would work on copies, and a profiler should not change what a backward pass allocates.
        if (rule.consumes or not guards.is_watched()) and guards.are_plain(tensors):
            with autograd.modes(False, False):
                chosen = _choose(record, rule, saved, grads) if rule.kernels else rule
                if chosen is not None:
                    return current_device.call(tensors, run_rule, record, chosen, saved, grads)
        assert operator.backward_op is not None
        return list(operator.backward_op.call(serialized_backward.serialize(record, saved, grads))[0])
    if runs_autograd(operator, rule):
        return _run_hidden(record, rule, saved, grads)
    # Under `functionalize`, NumPy would read memory that is not the tensor's, with no error.
    is_functionalized = transforms.active() and "Functionalize" in transforms.kinds()
    try:
        with escape_detection.watching() if is_functionalized else contextlib.nullcontext():
            return run_rule(record, rule, saved, grads)
    except (RuntimeError, TypeError) as error:
        reason = f"backward is not plain torch code ({escape_detection.summary(error)})"
        if "does not require grad" in str(error):
            reason = "backward runs autograd on a tensor that has no history here"
            remedy = "Use torch.func.vjp, or differentiate `x.detach().requires_grad_()` in place of `x`"
            raise operator.missing("cannot be differentiated here", reason, remedy) from error
        if escape_detection.reads_batched_value(error):
            reason = "backward reads a value or branches on one, which vmap cannot do for a batch"
        elif not escape_detection.is_untraceable(error):
            raise
        raise operator.missing(
            "cannot be differentiated here",
            reason,
            f"Name it backward_{keys.method_name(keys.backend_of(tensors))}, so that nothing looks inside",
        ) from error


def _run_hidden(record: CallRecord, rule: Rule, saved: Sequence[Tensor], grads: Gradients) -> Gradients:
    """Run a `backward` that needs plain tensors. Tracers and transforms see only the op `declop::opaque_backward`."""
    with autograd.modes(False, False):
        if guards.are_plain([*saved, *(grad for grad in grads if grad is not None)]):
            return run_rule(record, rule, saved, grads)
        if not deferred.fits_in_graph(record):
            reason = "backward runs autograd on a module, and takes `saved`, whose type is unknown"
            raise record.operator.missing("cannot be differentiated here", reason, "Annotate the result of save")
        return deferred.in_graph("opaque_backward", record, saved, grads)


def _choose(record: CallRecord, joined: Rule, saved: Sequence[Tensor], grads: Gradients) -> Rule | None:
    """One of the kernels that a rule stands for. With None, the backward op derives the gradients or raises."""
    backward_op = record.operator.backward_op
    assert backward_op is not None
    is_tuned = forcing.request_for(backward_op).chooser is not None
    flat = serialized_backward.serialize(record, saved, grads) if is_tuned else None
    for kernel in kernels.ranked(backward_op, joined.kernels[0].target, flat):
        own = kernel.backward
        if own is not None and refusal(record, own, kernel.when, saved, grads) is None:
            return None if own.method.name == "forward" else kernel_options.wrap_backward(record.operator, own)
    return None


def refusal(
    record: CallRecord, kernel: BackwardKernel, when: Function | None, saved: Sequence[Tensor], grads: Gradients
) -> str | None:
    """Why a backward kernel does not take a backward pass, or None if it does."""
    rule, plan = kernel.method, plan_for(record.operator, kernel.method)
    if reason := unsaved(record, rule):
        return reason
    dtypes = [
        ("its gradient", meta.dtype) for meta in record.metas([at for at in plan.grads_taken if at in plan.outputs])
    ]
    for want in rule.parameters:
        if want.source in (Source.ARGUMENT, Source.NEW):
            dtypes += [(want.name, meta.dtype) for meta in record.metas_for(want)]
    if (reason := declarations.unmet(kernel.declared, dtypes)) or when is None:
        return reason
    first, with_grads = _with_grads(record, rule, grads)
    asking = attrs.evolve(rule, function=current_device.following_arguments(when), overwrites=frozenset())
    return kernels.read_answer(record.operator, when, record.with_tensors(saved).call(asking, *first, grads=with_grads))


def unsaved(record: CallRecord, rule: Rule) -> str | None:
    """A kernel that was added after the forward pass, or after a program was exported, may name what was not saved."""
    for want in rule.parameters:
        if want.source in (Source.NEEDS, Source.SAVED):
            is_there = bool(record.needs) if want.source is Source.NEEDS else record.saved is not None
        else:
            columns, positions = record.plan.columns, record.plan.positions(want)
            has_gaps = any(record.values[at] is None and columns[at].arity is not Arity.MAYBE for at in positions)
            metas = record.metas([at for at in positions if not columns[at].structural])
            is_there = want.source is Source.GRAD or not (has_gaps or any(meta.saved_index is None for meta in metas))
        if not is_there:
            return f"it takes {want.name}, which the forward pass did not save"
    return None


def as_function_of_grads(record: CallRecord, rule: Rule, saved: Sequence[Tensor], like: Gradients) -> TensorFunction:
    """The rule as a function from the gradients that are present in `like` to those of the inputs that want one."""

    def function(*given: Tensor) -> list[Tensor]:
        remaining = iter(given)
        own = with_copied_residuals(record, saved, given) if rule.consumes else saved
        found = run(record, rule, own, [None if grad is None else next(remaining) for grad in like])
        return [meta.zeros() if grad is None else grad.to(meta.dtype) for meta, grad in zip(record.wanted(), found)]

    return function


@contextlib.contextmanager
def _checking_writes(record: CallRecord, rule: Rule, tensors: dict[str, Tensor]) -> Iterator[None]:
    if fast_path.DEBUG:
        from .._dispatch import debug_checks

        with debug_checks.around_backward(record.operator, rule, tensors):
            yield
        return
    versions = {name: tracing.version_of(tensor) for name, tensor in tensors.items()}
    yield
    for name in (name for name, tensor in tensors.items() if tracing.version_of(tensor) != versions[name]):
        first_calls.of(record.operator).warn(
            "overwrites",
            rule.place,
            f"{record.operator.title}.{rule.name} writes to {name}, which other nodes may still need.\n"
            "Work on a copy, or annotate that parameter Mut[Tensor].",
        )


def _read_only(record: CallRecord, rule: Rule, saved: Sequence[Tensor], grads: Gradients) -> dict[str, Tensor]:
    """The tensors that a rule must not write to, by name."""
    found = {f"its gradient {index}" if len(grads) > 1 else "its gradient": g for index, g in enumerate(grads)}
    for want in rule.parameters:
        if not (want.source is Source.RESIDUALS and rule.consumes):
            tensors = [saved[meta.saved_index] for meta in record.metas_for(want) if meta.saved_index is not None]
            found |= {f"{want.name}[{i}]" if len(tensors) > 1 else want.name: t for i, t in enumerate(tensors)}
    return {name: tensor for name, tensor in found.items() if tensor is not None}


def with_copied_residuals(record: CallRecord, saved: Sequence[Tensor], like: Sequence[Tensor] = ()) -> list[Tensor]:
    """The saved tensors, with residuals that a rule may overwrite. They are batched wherever one of `like` is."""
    copied = list(saved)
    for meta in record.metas(record.plan.returns[len(record.operator.signature.result.columns) :]):
        if meta.saved_index is not None:
            copied[meta.saved_index] = cloned(saved[meta.saved_index], like)
    return copied
