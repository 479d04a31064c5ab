"""Derivatives that come from running `forward` again, as plain PyTorch code.

The danger is code that autograd cannot see, such as NumPy: its derivative silently comes out as zero. So wherever a
gradient is missing, `forward` runs once more under `escape_detection`, to tell a true zero from a lost one.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._dispatch import escape_detection, mutation, numerics, random_state, synchronization, undeclared_writes
from .._dispatch.operator import Operator
from .._errors import MissingRuleError
from .._lower.signature import Flat, fill, map_distinct, map_slots, pick, tensors_in
from .._torch import autograd, keys, memory, tracing, transforms
from .call_record import CallRecord, TensorMeta
from .first_outputs import FirstOutputs
from .function import Gradients, vjp
from .plan import linear_slots, why_not_rerun
from .rerun_checks import FirstRun


class Purpose(NamedTuple):
    """What a derivative is wanted for, in the words of the error that says that there is none."""

    what: str
    remedy: str

    def error(self, operator: Operator, reason: str) -> MissingRuleError:
        return operator.missing(self.what, reason, self.remedy)


REVERSE = Purpose("cannot be differentiated", "Write a `backward` method, or mark the result NoGrad[...]")
FORWARD = Purpose("has no forward-mode derivative", "Write a `jvp` method, or mark the result NoGrad[...]")
HIGHER = Purpose(
    "has no higher derivative",
    "Write `backward` in differentiable torch code that uses only arguments of forward and `result`",
)


def outputs_of(operator: Operator, returns: Flat, new: Flat) -> list[Tensor]:
    """What has a gradient: the differentiable results, and then the new values of `Mut` arguments."""
    return [tensor for tensor in operator.signature.differentiable_outputs(returns, new) if autograd.is_inexact(tensor)]


def run_forward(operator: Operator, flat: Flat) -> Flat:
    """`forward` under whatever autograd and transforms are active."""
    return _run_on_detached(operator, _with_constants_detached(operator, flat))


def _with_constants_detached(operator: Operator, flat: Flat) -> Flat:
    """Do this before making a tensor to write to: under `functionalize`, a detached one would lose its tangent."""
    return map_distinct(
        Tensor.detach, flat, [i for i in range(len(flat)) if i not in operator.signature.differentiable]
    )


def _run_on_detached(operator: Operator, flat: Flat) -> Flat:
    signature = operator.signature
    with keys.without_autocast():
        returns = operator.run(operator.definition.forward, mutation.with_new_scratch(operator, flat))
    constant = [i for i in range(len(returns)) if i not in signature.differentiable_returns]
    return map_slots(Tensor.detach, returns, constant)


@contextlib.contextmanager
def explaining(operator: Operator, purpose: Purpose) -> Iterator[None]:
    """Turn torch's complaints about a run of `forward` into the error that names the method to write."""
    try:
        yield
    except Exception as error:
        is_about_write = "inplace operation" in str(error).replace("-", "")
        if is_about_write and (better := undeclared_writes.error_for(operator, purpose.what)):
            raise better from error
        if not escape_detection.is_untraceable(error):
            raise
        reason = f"forward is not differentiable torch code ({escape_detection.summary(error)})"
        raise purpose.error(operator, reason) from error


class ForwardAsFunction:
    """`forward` as a pure function from all the tensors of one call to the outputs that have gradients."""

    def __init__(
        self,
        operator: Operator,
        metas: Flat,
        purpose: Purpose,
        first_run: FirstRun | None = None,
        first_outputs: FirstOutputs | None = None,
    ) -> None:
        self.operator, self.metas, self.purpose, self.first_run = operator, metas, purpose, first_run
        self.first_outputs = first_outputs
        self.written = operator.signature.differentiable_updated
        self.is_strict = bool(self.written) or operator.definition.has_written_derivative
        """Any use of raw memory is refused: it may be a write, or the very work that a written rule differentiates."""
        self.escapes = escape_detection.EscapeMode()
        """What the last watched run did."""
        self.unseen_writes: dict[int, Tensor | bool] = {}
        """For the identity of each `Mut` output whose history the last run left alone, whether it has changed."""

    def __call__(self, *tensors: Tensor, watched: bool = False) -> list[Tensor]:
        operator = self.operator
        if reason := why_not_rerun(operator):
            raise self.purpose.error(operator, reason)
        if self.first_run and not synchronization.is_allowed(tensors):
            self.first_run = None
        if tracing.has_no_data(tensors):
            with random_state.RandomOpMode() as mode:
                outputs = self._run_watched(tensors)
            drew = mode.drew
        else:
            state = random_state.current(tensors)
            with self.first_run.watching(tensors) if self.first_run else contextlib.nullcontext():
                outputs = self._run_watched(tensors) if watched or self.is_strict else self._run(tensors)
            drew = state != random_state.current(tensors) and self._draws(tensors)
        if drew:
            raise operator.missing(
                self.purpose.what,
                "forward draws random numbers, so a second run of it differs from the first",
                "Pass random=True as a class keyword",
            )
        if self.first_run:
            self.first_run.compare(self._run_aside, tensors, outputs, self.purpose.what)
        if self.first_outputs:
            flat = self._filled(tensors)
            self.first_outputs.check(outputs, flat, tensors, lambda: self.call_op(*tensors), self.purpose.what)
        return outputs

    def _filled(self, tensors: Sequence[Tensor]) -> Flat:
        return fill(self.metas, tensors, self.operator.signature.with_values, TensorMeta)

    def call_op(self, *tensors: Tensor) -> list[Tensor]:
        """The same function, but computed by the op itself, with its kernels and its written derivative."""
        operator = self.operator
        flat = map_slots(torch.clone, self._filled(tensors), operator.signature.updated)
        with keys.without_autocast():
            return outputs_of(operator, operator.call(mutation.with_new_scratch(operator, flat)), flat)

    def _run_aside(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """One more run, which leaves what is known of the last one as it is."""
        return ForwardAsFunction(self.operator, self.metas, self.purpose)._run(tensors)

    def _run_watched(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        with escape_detection.watching() as self.escapes:
            outputs = self._run(tensors)
        if self.is_strict and self.escapes.memory_escape:
            raise self._escaped(self.escapes.memory_escape)
        return outputs

    def _escaped(self, method: str) -> MissingRuleError:
        return self.purpose.error(self.operator, f"forward leaves torch through Tensor.{method}()")

    def _run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        given = self._filled(tensors)
        flat = map_slots(torch.clone, _with_constants_detached(self.operator, given), self.operator.signature.updated)
        pairs = zip(pick(given, self.written), pick(flat, self.written))
        copies = [(old, new, new.grad_fn, memory.version(new)) for old, new in pairs if new.requires_grad]
        with explaining(self.operator, self.purpose):
            returns = _run_on_detached(self.operator, flat)
        self.unseen_writes = {
            id(new): was_written(old, new, version) for old, new, node, version in copies if new.grad_fn is node
        }
        return outputs_of(self.operator, returns, flat)

    def _draws(self, tensors: Sequence[Tensor]) -> bool:
        """The generator has moved. With other threads about, one of them may have moved it."""
        if threading.active_count() == 1:
            return True
        with random_state.RandomOpMode() as mode:
            self._run_aside(tensors)
        return mode.drew

    def _check_writes(self, outputs: Sequence[Tensor]) -> None:
        if flags := [self.unseen_writes[id(output)] for output in outputs if id(output) in self.unseen_writes]:
            error = self.operator.missing(
                self.purpose.what,
                "forward writes to a Mut argument in a way that autograd does not see",
                self.purpose.remedy.partition(",")[0] + ", or mark that argument Mut[NoGrad[...]]",
            )
            is_known = any(flag is True for flag in flags)
            synchronization.raise_if(self.operator, is_known or numerics.any_of(tensors_in(flags)), error)

    def check_zero(self, tensors: Sequence[Tensor], used: Sequence[bool], wanted: Sequence[bool]) -> None:
        """Raise unless a missing derivative is really zero. `used` flags the outputs, and `wanted` the arguments."""

        def run(*tracked: Tensor) -> list[Tensor]:
            outputs = self._run_watched(tracked)
            matter = [output for output, flag in zip(outputs, used) if flag]
            self._check_writes(matter)
            value, raw = self.escapes.value_escape, self.escapes.memory_escape
            if value and not all(output.requires_grad for output in matter):
                raise self._escaped(value)
            if not any(output.requires_grad for output in outputs):
                raise self.purpose.error(self.operator, NO_DEPENDENCE)
            if raw and not reach_all(outputs, [t for t, flag in zip(tracked, wanted) if flag]):
                raise self._escaped(raw)
            return outputs

        try:
            vjp(run, tensors, [autograd.is_inexact(tensor) for tensor in tensors], ())
        except RuntimeError as error:
            if "not differentiable with respect to" not in str(error):  # as for running statistics
                raise
            vjp(run, tensors, wanted, ())

    def vjp(self, tensors: Sequence[Tensor], wanted: Sequence[bool], grads: Gradients) -> Gradients:
        used = [grad is not None for grad in grads]
        is_constant = False

        # A tensor that was passed for several arguments stays one tensor, and the first of them gets its gradient.
        # A `linear=` argument is kept apart, since its gradient and the others' are differentiated in different ways.
        linear = set(pick(self.metas, linear_slots(self.operator), TensorMeta))
        is_linear = [meta in linear for meta in pick(self.metas, self.operator.signature.with_values, TensorMeta)]
        first: dict[tuple[int, bool, bool], int] = {}
        places = [first.setdefault(key, index) for index, key in enumerate(zip(map(id, tensors), wanted, is_linear))]
        distinct = [want and place == index for index, (want, place) in enumerate(zip(wanted, places))]

        def run(*tracked: Tensor) -> list[Tensor]:
            nonlocal is_constant
            outputs = self(*(tracked[place] for place in places))
            matter = [output for output, flag in zip(outputs, used) if flag]
            self._check_writes(matter)
            is_constant = not all(output.requires_grad for output in matter)
            return outputs

        with explaining(self.operator, self.purpose):
            found = vjp(run, tensors, distinct, grads)
        if is_constant or any(want and grad is None for want, grad in zip(distinct, found)):
            self.check_zero(tensors, used, wanted)
        if self.first_run:
            self.first_run.finish(self._run_aside, tensors, wanted)
        return found

    def jvp(self, tensors: Sequence[Tensor]) -> Gradients:
        """The outputs' tangents, from arguments that are dual tensors."""
        tangents = [autograd.unpack_dual(output)[1] for output in self(*tensors, watched=True)]
        if self.written or self.escapes.memory_escape or any(tangent is None for tangent in tangents):
            primals = [autograd.unpack_dual(tensor)[0] for tensor in tensors]
            self.check_zero(primals, [True] * len(tangents), [autograd.has_tangent(tensor) for tensor in tensors])
        if self.first_run:
            self.first_run.finish(self._run_aside, tensors, [autograd.has_tangent(tensor) for tensor in tensors])
        return tangents


NO_DEPENDENCE = "no result of forward depends on its arguments in a way that autograd sees"


def reach_all(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> bool:
    """Whether autograd sees each of the inputs go into some output."""
    ends = {tensor.grad_fn for tensor in inputs}
    pending, seen = [output.grad_fn for output in outputs], set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            if node not in ends:
                pending += [following for following, _ in node.next_functions]
    leaves = {id(getattr(node, "variable", None)) for node in seen} | set(map(id, outputs))
    return all(id(tensor) in leaves or (tensor.grad_fn in seen) for tensor in inputs)


def was_written(old: Tensor, new: Tensor, version: int) -> Tensor | bool:
    """Whether a copy has been written to. A kernel need not count its writes, so the values are compared too."""
    if memory.version(new) != version or tracing.has_no_data([new]):
        return memory.version(new) != version
    with torch.no_grad():
        changed = transforms.innermost((old != new) & (old == old))
    with tracing.real_tensors():
        return changed.any()


def saved_arguments(record: CallRecord, saved: Sequence[Tensor], purpose: Purpose) -> list[Tensor]:
    """The tensors among the arguments."""
    metas = record.metas(record.plan.tensor_arguments)
    tensors = [saved[meta.saved_index] for meta in metas if meta.saved_index is not None]
    if len(tensors) < len(metas):
        raise purpose.error(record.operator, why_not_rerun(record.operator) or "its arguments were not saved")
    return tensors


def gradients(record: CallRecord, saved: Sequence[Tensor], grads: Gradients, purpose: Purpose = REVERSE) -> Gradients:
    """A gradient, or None, for each input of a recorded call that wants one."""
    return gradients_of(record, function_of(record, purpose), saved_arguments(record, saved, purpose), grads)


def function_of(record: CallRecord, purpose: Purpose) -> ForwardAsFunction:
    return ForwardAsFunction(record.operator, record.flat, purpose, record.first_run, record.first_outputs)


def gradients_of(
    record: CallRecord, function: ForwardAsFunction, arguments: Sequence[Tensor], grads: Gradients
) -> Gradients:
    metas = record.metas(record.plan.tensor_arguments)
    found = dict(zip(metas, function.vjp(arguments, [meta.requires_grad for meta in metas], grads)))
    return [found[meta] for meta in record.wanted()]
