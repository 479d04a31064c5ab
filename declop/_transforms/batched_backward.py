"""`vmap` and then a backward pass, for an op with a written `backward`: one node for the whole batch.

Autograd lies outside `vmap` here, so it would follow a batched `forward` and bypass the written rule. So the values are
computed with autograd off, and are then attached to a node whose backward pass is the op's own, run under `vmap`.

The node's `CallRecord` describes one sample. So the usual `Backward` serves it, with all its checks and its higher
derivatives, and can just as well run once for each sample where the rule turns out not to be batchable.

Under further transforms the code recurses outwards: each `grad` gets a node, and each `vmap` one more batch dimension.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import attrs
import torch
from torch import Tensor

from .._autograd import autograd_kernel, opaque_backward
from .._autograd.attach_derivative import to_front
from .._autograd.backward import Backward
from .._autograd.call_record import CallRecord
from .._autograd.compiled_autograd import Run
from .._autograd.function import Gradients, function_for
from .._autograd.plan import NodePlan, choose_rule, plan_for
from .._autograd.saved_tensors import save_call
from .._dispatch import escape_detection, fast_path, first_calls, kernel_checks, kernels, subclasses
from .._dispatch.mentioned import Mentioned
from .._dispatch.operator import Operator, cached_per_operator
from .._errors import ContractError
from .._lower.signature import Flat, fill, map_distinct, map_slots, pick, tensors_in
from .._torch import autograd, keys, tracing, transforms
from .._types import handles
from . import attempts, batch_dims


def obstacle(operator: Operator, flat: Flat) -> str | None:
    """Why a differentiated call under `vmap` cannot have one node, if it cannot."""
    definition, tensors = operator.definition, tensors_in(flat)
    backend = keys.backend_of(tensors)
    if operator.python_call or kernels.replaces_autograd(operator, backend):
        return "its derivative is not a `backward` of the class alone"
    if (rule := choose_rule(operator, backend)) is None or rule is not definition.backward:
        return f"its gradient comes from {rule.name if rule else 'jvp'}, which cannot be batched"
    if definition.mutates or definition.options.effects:
        return "it must not run twice"
    if definition.is_random:  # It could not repeat a draw that was made for the whole batch.
        return "its backward may draw the same random numbers again"
    if _reads_autograd_state(operator):
        return "it reads requires_grad, which a batched tensor denies"
    is_dual = autograd.in_dual_level() or fast_path.graphs_may_hold_tangents(operator)
    if is_dual or not {"Vmap", "Grad"}.issuperset(transforms.kinds()):
        return "its backward is not batched in forward mode, or under functionalize"
    if subclasses.among([transforms.innermost(tensor) for tensor in tensors]):
        return "its backward is not batched for a Tensor subclass"
    return None


@cached_per_operator
def _reads_autograd_state(operator: Operator) -> bool:
    """Such an op might not keep what `backward` needs, if it ran on batched tensors."""
    definition = operator.definition
    methods = [definition.forward, definition.save, *(kernel.method for kernel in operator.kernels)]
    names = Mentioned(operator.cls, [method.function for method in methods if method is not None]).names
    return not names.isdisjoint({"requires_grad", "grad_fn", "is_leaf"})


def run(
    operator: Operator, flat: Flat, batched: Sequence[bool], size: int, compute: Callable[[Flat], Flat]
) -> Flat | None:
    """The returns that `compute` gives for the batch, with the op's derivative. None if it takes a loop over the op."""
    signature, plan = operator.signature, plan_for(operator, operator.definition.backward)
    is_first_call = torch.is_grad_enabled() and kernel_checks.is_first_call(operator, flat, is_recorded=True)
    if first_calls.of(operator).checks_kernel:  # that check needs a plain call
        return None
    if signature.needs is not None:
        flat, needs = flat.copy(), _needs(plan, flat, autograd.is_tracked)
        flat[signature.needs] = [here or there for here, there in zip(needs, flat[signature.needs] or needs)]
    with autograd.modes(False, False):
        returns = compute(flat)
    if not torch.is_grad_enabled():
        return returns

    stacked = [index for index, column in enumerate(signature.returns) if not column.structural]
    arguments = tensors_in(map_distinct(lambda t: t.detach() if autograd.is_tracked(t) else t, flat, plan.constants))
    results = pick(returns, stacked)

    def with_tensors(tensors: Sequence[Any]) -> Flat:
        return fill(flat, tensors) + fill(returns, tensors[len(arguments) :], stacked)

    tensors = [*arguments, *results]
    numbers = with_tensors(range(len(tensors)))
    inputs = pick(numbers, plan.inputs, int)
    outputs = [index for index in pick(numbers, plan.outputs, int) if autograd.is_inexact(tensors[index])]
    if not outputs:
        return returns
    call = _BatchedCall(plan, with_tensors, len(arguments), inputs, outputs, is_first_call)
    try:
        attached = call.under_vmap([*batched, *(True for _ in results)], size).attach(tensors)
    except Exception as error:
        if not (plan.takes_saved and _may_work_unbatched(error)):
            raise
        return None
    return fill(returns, attached, stacked)


def _needs(plan: NodePlan, values: Flat, is_wanted: Callable[[Any], bool], kind: type = Tensor) -> list[bool]:
    arguments = plan.operator.signature.arguments
    return [any(map(is_wanted, pick(values, [s for s in each.slots if s in plan.inputs], kind))) for each in arguments]


def _may_work_unbatched(error: Exception) -> bool:
    """If the code is wrong as well, the loop says so."""
    return not (isinstance(error, Warning) or autograd.stops_recomputation(error))


class _Vmap(NamedTuple):
    batched: Sequence[bool]
    """For each tensor of the call, whether its first dimension is this batch."""
    size: int


@attrs.frozen
class _BatchedCall:
    """A call as a list of tensors, the arguments and then the returns, inside one or more levels of `vmap`."""

    plan: NodePlan
    with_tensors: Callable[[Sequence[Any]], Flat]
    """From such a list to the values that the plan refers to."""
    argument_count: int
    inputs: Sequence[int]
    outputs: Sequence[int]
    is_first_call: bool
    vmaps: Sequence[_Vmap] = ()
    """The outermost first."""

    def under_vmap(self, batched: Sequence[bool], size: int) -> _BatchedCall:
        return attrs.evolve(self, vmaps=(_Vmap(batched, size), *self.vmaps))

    def attach(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """The returns, with a node at every level of autograd."""
        arguments, results = tensors[: self.argument_count], tensors[self.argument_count :]
        if not transforms.active():
            live = [transforms.unwrap_if_dead(tensor) for tensor in arguments]
            return self._attach_at_this_level(live, [result.detach() for result in results])
        level = transforms.TransformLevel()
        if level.kind == "Vmap":
            return self._attach_outside_vmap(level, arguments, results)
        lifted = map_distinct(level.lift, tensors)
        inner = map_distinct(level.unwrap, lifted)
        with level.lowered():
            results = self.attach(inner)
        return self._attach_at_this_level(lifted[: len(arguments)], [level.wrap(result) for result in results])

    def _attach_outside_vmap(
        self, level: transforms.TransformLevel, arguments: Sequence[Tensor], results: Sequence[Tensor]
    ) -> Sequence[Tensor]:
        with level.lowered():
            inner, batched = batch_dims.in_front(arguments, level.unbatch)
            if not any(batched):
                return self.attach([*inner, *results])
            inner += [to_front(*level.unbatch(result), level.batch_size) for result in results]
            attached = self.under_vmap([*batched, *(True for _ in results)], level.batch_size).attach(inner)
        return [level.batch(result) for result in attached]

    def _attach_at_this_level(self, arguments: Sequence[Tensor], results: Sequence[Tensor]) -> Sequence[Tensor]:
        tensors = [*arguments, *results]
        inputs, outputs = [tensors[index] for index in self.inputs], [tensors[index] for index in self.outputs]
        wanted = [tensor.requires_grad for tensor in inputs]
        if torch.is_grad_enabled() and any(wanted):
            record, saved, replay = self._save(tensors, wanted, self.vmaps)
            function_for(self.plan.operator).attach(inputs, outputs, saved, _BatchBackward(record, replay), _no_jvp)
        return results

    def _save(
        self, tensors: Sequence[Tensor], wanted: Sequence[bool], vmaps: Sequence[_Vmap]
    ) -> tuple[CallRecord, Sequence[Tensor], Run]:
        """The record of one sample, the tensors to save for the batch, and the backward pass of the batch."""
        if not vmaps:
            return *self._save_sample(tensors, wanted), Backward.replay
        with transforms.entering_vmap(vmaps[0].size) as level:
            samples = batch_dims.as_samples(tensors, vmaps[0].batched, level.batch)
            record, saved, replay = self._save(samples, wanted, vmaps[1:])
            unbatched = [level.unbatch(tensor) for tensor in saved]
        # A saved result must be the node's output itself. A view of it, made before the node, would have no history.
        saved = [tensor.movedim(dim, 0) if dim else tensor for tensor, dim in unbatched]
        batched = tuple(dim is not None for _, dim in unbatched)
        return record, saved, _UnderVmap(replay, batched, tuple(vmaps[0].batched[i] for i in self.inputs))

    def _save_sample(self, tensors: Sequence[Tensor], wanted: Sequence[bool]) -> tuple[CallRecord, list[Tensor]]:
        plan, values = self.plan, self.with_tensors(tensors)
        needs = _needs(plan, fill(values, wanted, plan.inputs), bool, bool) if plan.takes_needs else []
        record, saved, _ = save_call(CallRecord(plan, values, needs, is_first_call=self.is_first_call), ())
        for meta, is_wanted in zip(record.metas(plan.inputs), wanted):
            meta.requires_grad = is_wanted
        if record.takes_untracked:
            saved = autograd_kernel.with_anchors(record, saved, pick(values, plan.inputs))
        return record, saved


def _no_jvp(tangents: Gradients) -> Gradients:
    raise AssertionError("`obstacle` leaves forward mode to a loop over the op")


class _BatchBackward:
    """The node's backward pass. Compiled autograd reads `record` and `replay`."""

    def __init__(self, record: CallRecord, replay: Run) -> None:
        self.record, self.replay = record, replay
        self.tokens = handles.keep_alive(record.values)

    def __call__(self, saved: Sequence[Tensor], grads: Gradients) -> Gradients:
        return self.replay(self.record, saved, grads)


@attrs.frozen
class _UnderVmap:
    """A backward pass with one more batch dimension. Equal ones do the same, so compiled autograd shares a graph."""

    inner: Run
    saved_is_batched: tuple[bool, ...]
    input_is_batched: tuple[bool, ...]

    def __call__(self, record: CallRecord, saved: Sequence[Tensor], grads: Gradients) -> Gradients:
        saved, present = [transforms.unwrap_if_dead(tensor) for tensor in saved], tensors_in(grads)
        if not present:
            return [None] * len(self.input_is_batched)
        size, found = present[0].shape[0], None
        if not any(map(transforms.is_legacy_batched, present)):
            found = self._attempt(record, saved, grads, size)
        return self._loop(record, saved, grads, size) if found is None else found

    def _attempt(self, record: CallRecord, saved: Sequence[Tensor], grads: Gradients, size: int) -> Gradients | None:
        """None if the rule cannot be batched.

        By then it may have written to what it got, though it should not. So it gets copies until it has succeeded once.
        """
        history, tensors = attempts.of(record.operator), tensors_in([saved, grads])
        is_traced, versions = tracing.has_no_data(tensors), _versions(tensors)
        given: Flat = (
            [saved, grads] if self in history.batched and not is_traced else map_distinct(torch.clone, [saved, grads])
        )
        try:
            with _traced(record, tensors) if is_traced else contextlib.nullcontext():
                found = self._batched(record, given[0], given[1], size)
        except Exception as error:
            if not _may_work_unbatched(error):
                raise
            if _versions(tensors) != versions:
                raise ContractError(
                    f"{record.operator.title}.backward wrote to its gradient or to a saved tensor and then failed "
                    "under vmap, so it cannot run again for each sample.\nAnnotate that parameter Mut[Tensor]."
                ) from error
            history.failures["backward"] = escape_detection.summary(error)
            return None
        if not is_traced:
            history.batched.add(self)
        history.failures.pop("backward", None)
        return found

    def _batched(self, record: CallRecord, saved: Sequence[Tensor], grads: Gradients, size: int) -> Gradients:
        with transforms.entering_vmap(size) as level:
            samples = batch_dims.as_samples(saved, self.saved_is_batched, level.batch)
            found = self.inner(record, samples, map_slots(level.batch, grads))
            unbatched = [None if grad is None else level.unbatch(grad) for grad in found]
        return [
            None if pair is None else _for_input(*pair, size, is_batched)
            for pair, is_batched in zip(unbatched, self.input_is_batched)
        ]

    def _loop(self, record: CallRecord, saved: Sequence[Tensor], grads: Gradients, size: int) -> Gradients:
        columns: list[list[Tensor | None]] = [[] for _ in self.input_is_batched]
        for index in range(size):
            sample = functools.partial(Tensor.select, dim=0, index=index)
            found = self.inner(
                record, batch_dims.as_samples(saved, self.saved_is_batched, sample), map_slots(sample, grads)
            )
            for column, grad, is_batched in zip(columns, found, self.input_is_batched):
                if is_batched:
                    column.append(grad)
                elif grad is not None:
                    column[:] = [functools.reduce(torch.add, [*tensors_in(column), grad])]
        return [_joined(column, is_batched) for column, is_batched in zip(columns, self.input_is_batched)]


@contextlib.contextmanager
def _traced(record: CallRecord, tensors: Sequence[Tensor]) -> Iterator[None]:
    """Raises where a compiler must not look inside the rule. Each sample then gets an opaque op."""
    rule = record.plan.rule
    assert rule is not None
    if obstacle := opaque_backward.why_untraceable(record, rule):
        raise obstacle
    with opaque_backward.trial_trace(record, rule.function, tensors), escape_detection.watching():
        yield


def _versions(tensors: Sequence[Tensor]) -> list[int]:
    return [tracing.version_of(tensor) for tensor in tensors]


def _for_input(grad: Tensor, dim: int | None, size: int, is_batched: bool) -> Tensor:
    """From the samples' gradients to that of the input. One that all samples share gets their sum."""
    if is_batched:
        return to_front(grad, dim, size)
    return grad * size if dim is None else grad.sum(dim)


def _joined(column: Gradients, is_batched: bool) -> Tensor | None:
    present = tensors_in(column)
    if not (present and is_batched):
        return present[0] if present else None
    return torch.stack([torch.zeros_like(present[0]) if grad is None else grad for grad in column])
