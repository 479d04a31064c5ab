"""The backward pass of one call."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from .._dispatch import escape_detection
from .._dispatch.forcing import forced_name
from .._dispatch.operator import Operator
from .._dtensor import sharding
from .._errors import ContractError, DeclopError, MissingRuleError
from .._lower.signature import pick
from .._read.definition import Rule, Source
from .._torch import autograd, guards, keys, tracing, transforms
from .._types import handles
from . import deferred, derived, serialized_backward
from .attach_derivative import attach_derivative, raise_on_derivative, refusing
from .call_record import Record, TensorMeta
from .function import Gradients, Pure, may_differentiate
from .plan import plan_for
from .written import run_rule, with_copied_residuals


def choose_rule(operator: Operator, backend: str) -> Rule | None:
    """The written method that gives the gradients on this backend. None where they are derived."""
    definition = operator.definition
    kernels = definition.backward_kernels
    if not kernels or (
        forced_name(operator) == "forward" and (definition.backward or not derived.why_not_rerun(operator))
    ):
        return definition.backward
    return kernels.get(backend) or definition.backward or (next(iter(kernels.values())) if backend == "Meta" else None)


class Backward:
    """What a node needs to give the gradients of one call. It holds no tensor."""

    def __init__(self, record: Record, rule: Rule | None, wanted: Sequence[bool], outputs: int) -> None:
        self.record, self.rule, self.operator, self.outputs = record, rule, record.operator, outputs
        self.inputs: list[TensorMeta] = pick(record.flat, self.operator.signature.differentiable, TensorMeta)
        self.wanted = [ref for ref, want in zip(self.inputs, wanted) if want]
        self.named_all = False
        """The rule names every tensor among the arguments."""
        self.hides = False
        """The rule takes values whose dependence on the arguments autograd does not know."""
        self.anchors: Sequence[int] = ()
        """Saved tensors that are tied to the arguments, where those are not all named."""
        self.is_transformed = transforms.active()
        self.is_consumed = False
        self.tokens = handles.keep_alive(record.flat)

    def __call__(self, kept: Sequence[Tensor], grads: Gradients) -> Gradients:
        present = [grad for grad in grads if grad is not None]
        if not present:
            return [None] * len(self.inputs)
        try:
            with keys.without_autocast():
                is_sharded = type(present[0]) is not Tensor and sharding.concerns(present)
                found = sharding.gradients(self._pull, kept, grads) if is_sharded else self._pull(kept, grads)
        except MissingRuleError as error:
            if not deferred.can_wait(present):
                raise
            found = self._plus([None] * len(self.wanted), deferred.zero_or_raise(present, error))
        if len(found) == len(self.inputs):
            return found
        by_ref = dict(zip(self.wanted, found))
        return [by_ref.get(ref) for ref in self.inputs]

    def pattern(self) -> tuple[Hashable, Sequence[int]]:
        refs, description = self.record.describe()
        flags = tuple(self._wanted_flags()), self.named_all, self.hides, tuple(self.anchors)
        return (self.operator, self.rule, description, flags), [size for ref in refs for size in ref.shape or ()]

    def resized(self, sizes: Sequence[int]) -> Backward:
        remaining = iter(sizes)
        refs = {
            ref: TensorMeta(
                ref.shape and torch.Size(next(remaining) for _ in ref.shape),
                ref.dtype,
                ref.device,
                ref.kept,
                ref.output,
            )
            for ref in self.record.describe()[0]
        }
        other = Backward(self.record.map(refs.get, TensorMeta), self.rule, self._wanted_flags(), self.outputs)
        other.named_all, other.hides, other.anchors = self.named_all, self.hides, self.anchors
        other.is_transformed = True  # so that it leaves the graph's tensors as they are
        return other

    def _wanted_flags(self) -> list[bool]:
        wanted = set(self.wanted)
        return [ref in wanted for ref in self.inputs]

    def check_unconsumed(self) -> None:
        if self.is_consumed:
            assert self.rule is not None
            raise ContractError(
                f"{self.operator.title}.{self.rule.name} has overwritten its residuals, so it cannot run a second time."
                "\nRun the forward pass again, or drop Mut from `residuals`."
            )

    def _plus(self, found: Gradients, zero: Tensor) -> list[Tensor]:
        return [deferred.plus(grad, zero) for grad in self._filled(found)]

    def _filled(self, found: Gradients) -> list[Tensor]:
        return [ref.zeros() if grad is None else grad for ref, grad in zip(self.wanted, found)]

    def _derived(self, kept: Sequence[Tensor], grads: Gradients, present: Sequence[Tensor]) -> Gradients:
        if not (kept and deferred.can_wait(present)):
            return derived.gradients(self.record, kept, grads, self.wanted)
        # A second trace of forward would make up other sizes than those that the first one did.
        if all(tracing.hint(size) is not None for grad in present if not grad.is_nested for size in grad.shape):
            with contextlib.suppress(MissingRuleError), escape_detection.Static():
                return derived.gradients(self.record, kept, grads, self.wanted)
        return deferred.derived_later(self.record, kept, grads, self.wanted)

    def _pull(self, kept: Sequence[Tensor], grads: Gradients) -> Gradients:
        if len(grads) > self.outputs:
            if any(grad is not None for grad in grads[self.outputs :]):  # the gradient of a residual
                raise self._no_higher_derivative()
            grads = grads[: self.outputs]
        present = [grad for grad in grads if grad is not None]
        if self.rule is None:
            return self._derived(kept, grads, present)
        return self._written(self.rule, kept, grads, present)

    def _written(self, rule: Rule, kept: Sequence[Tensor], grads: Gradients, present: Sequence[Tensor]) -> Gradients:
        zero = self._check_ignored(rule, grads) if self.operator.signature.mutable else None
        is_kernel, tensors = rule is not self.operator.definition.backward, [*kept, *present]
        if not may_differentiate(tensors):
            is_plain = is_kernel or type(present[0]) is Tensor
            found = self._run(rule, kept, grads) if is_plain else self._watched(rule, kept, grads)[0]
        elif is_kernel or (self.hides and self._names_all_arguments()):
            found = self._grafted(rule, kept, grads, tensors)
        else:
            try:
                found, is_opaque = self._watched(rule, kept, grads)
            except MissingRuleError as error:
                if not isinstance(error.__cause__, RuntimeError) or transforms.active() or tracing.has_no_data(tensors):
                    raise
                is_opaque = True  # NumPy takes no tensor that autograd follows
            if is_opaque:
                found = self._grafted(rule, kept, grads, tensors, is_opaque=True)
            elif self.hides:
                found = self._guarded(found, kept)
        return found if zero is None else self._plus(found, zero)

    def _watched(self, rule: Rule, kept: Sequence[Tensor], grads: Gradients) -> tuple[Gradients, bool]:
        """Run `backward` on tensors that only torch code can use. Also tells whether it turned out to be other code."""
        with escape_detection.watching() as watcher:
            return self._run(rule, kept, grads, is_last=False), bool(watcher.raw)

    def _grafted(
        self, rule: Rule, kept: Sequence[Tensor], grads: Gradients, tensors: Sequence[Tensor], is_opaque: bool = False
    ) -> Gradients:
        """The rule's values, with derivatives from elsewhere."""
        with autograd.modes(False, False):
            found = self._filled(self._run(rule, kept, grads, is_last=False))
            values = [
                value if value.dtype is ref.dtype else value.to(ref.dtype) for ref, value in zip(self.wanted, found)
            ]
        return attach_derivative(values, self._differentiable(len(kept), grads, is_opaque), tensors)

    def _run(self, rule: Rule, kept: Sequence[Tensor], grads: Gradients, is_last: bool = True) -> Gradients:
        """`is_last` is false where a higher derivative may come back to the saved tensors."""
        operator, record = self.operator, self.record
        tensors = [*kept, *(grad for grad in grads if grad is not None)]
        is_kernel = rule is not operator.definition.backward
        # The companion op would work on copies, and a profiler should not change what a backward pass allocates.
        is_plain = (
            guards.are_plain(tensors)
            if rule.consumes
            else is_kernel and not guards.is_watched() and guards.are_plain(tensors)
        )
        if rule.consumes:
            self.check_unconsumed()
            may_come_back = not is_last or self.is_transformed or transforms.active() or torch.is_grad_enabled()
            self.is_consumed = is_plain and not may_come_back
            if not self.is_consumed:
                kept = with_copied_residuals(record, kept, () if is_plain else tensors[len(kept) :])
        if not is_kernel:
            try:
                return run_rule(record, rule, kept, grads, self.wanted)
            except (RuntimeError, TypeError) as error:
                if isinstance(error, DeclopError) or not (
                    escape_detection.leaves_torch(error) or escape_detection.needs_data(error)
                ):
                    raise
                raise operator.missing(
                    "cannot be differentiated here",
                    f"backward is not plain torch code ({escape_detection.summary(error)})",
                    f"Name it backward_{keys.method_name(keys.backend_of(tensors))}, so that nothing looks inside",
                ) from error
        if is_plain:
            with autograd.modes(False, False):
                return run_rule(record, rule, kept, grads, self.wanted)
        assert operator.backward_op is not None
        return list(operator.backward_op.call(serialized_backward.encode(record, kept, grads, self.wanted))[0])

    def _guarded(self, found: Gradients, kept: Sequence[Tensor]) -> list[Tensor]:
        """What differentiable torch code gave, such that a derivative through what it hides raises."""
        return raise_on_derivative(
            self._filled(found), self._no_higher_derivative, [kept[index] for index in self.anchors]
        )

    def _names_all_arguments(self) -> bool:
        return self.named_all and not derived.why_not_rerun(self.operator)

    def _differentiable(self, count: int, grads: Gradients, is_opaque: bool) -> Pure:
        """The gradients as a function that can be differentiated, of the saved tensors and the gradients that came."""
        came, written = [grad is not None for grad in grads], self.operator.definition.backward

        def split(tensors: Sequence[Tensor]) -> tuple[Sequence[Tensor], Gradients]:
            remaining = iter(tensors[count:])
            return tensors[:count], [next(remaining) if present else None for present in came]

        def from_forward(*tensors: Tensor) -> list[Tensor]:
            with keys.without_autocast():
                return self._filled(derived.gradients(self.record, *split(tensors), self.wanted, derived.HIGHER))

        def from_written(*tensors: Tensor) -> list[Tensor]:
            assert written is not None
            with keys.without_autocast():
                found, left = self._watched(written, *split(tensors))
            if left:
                raise self._no_higher_derivative()
            return self._guarded(found, tensors)

        usable = (
            written and not is_opaque and all(self._is_kept(want.source, want.argument) for want in written.parameters)
        )
        if self._names_all_arguments() and not (usable and not self.hides):
            return from_forward
        return from_written if usable else refusing(self._no_higher_derivative)

    def _is_kept(self, source: Source, argument: int) -> bool:
        assert self.rule is not None
        if source in (Source.SAVED, Source.RESIDUALS, Source.RESULT):
            return self.rule.takes(source)
        return all(ref.kept >= 0 for ref in self.record.named(source, argument, TensorMeta))

    def _no_higher_derivative(self) -> MissingRuleError:
        operator, rule = self.operator, self.rule
        assert rule is not None
        is_kernel = rule is not operator.definition.backward
        problem = "uses values whose own derivatives are unknown" if self.hides and not is_kernel else "is opaque"
        reason = f"{rule.name} {problem}"
        blocked = derived.why_not_rerun(operator)
        if blocked:
            return operator.missing(derived.HIGHER[0], f"{reason}, and {blocked}", derived.HIGHER[1])
        arguments = enumerate(operator.definition.parameters)
        names = [p.name for index, p in arguments if p.kind.holds_tensors and not rule.takes(Source.ARGUMENT, index)]
        return operator.missing(
            derived.HIGHER[0],
            f"{reason}, and forward cannot stand in, since {rule.name} does not name {' or '.join(names)}",
            f"Add {', '.join(names)} to the parameters of {rule.name}",
        )

    def _check_ignored(self, rule: Rule, grads: Gradients) -> Tensor | None:
        """A gradient for a written argument that the rule does not take would be dropped."""
        zero = None
        for name, slots in plan_for(self.operator, rule).ignored:
            refs = pick(self.record.new, slots, TensorMeta)
            came = [grad for ref in refs if ref.output >= 0 and (grad := grads[ref.output]) is not None]
            if came:
                error = self.operator.missing(
                    derived.REVERSE[0],
                    f"the new value of {name} has a gradient, which {rule.name} does not take",
                    f"Add the parameter grad_{name} to {rule.name}, or mark {name} Mut[NoGrad[...]]",
                )
                if not (deferred.can_wait(came) or (guards.are_plain(came) and not torch.is_grad_enabled())):
                    raise error
                zero = deferred.zero_or_raise(came, error) + (0 if zero is None else zero)
        return zero
