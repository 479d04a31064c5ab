"""Derivatives that come from `forward`, as plain PyTorch code."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .._dispatch import escape_detection
from .._dispatch.operator import Operator
from .._errors import DeclopError, MissingRuleError
from .._lower.signature import Flat, fill, map_slots, pick, tensors_in
from .._torch import autograd, keys, memory, tracing, transforms
from .call_record import Record, TensorMeta
from .function import Gradients, linearise

REVERSE = ("cannot be differentiated", "Write a `backward` method, or mark the result NoGrad[...]")
FORWARD = ("has no forward-mode derivative", "Write a `jvp` method, or mark the result NoGrad[...]")
HIGHER = (
    "has no higher derivative",
    "Write `backward` in differentiable torch code that uses only arguments of forward and `result`",
)


def why_not_rerun(operator: Operator) -> str | None:
    """Why no derivative may be taken from a second run of `forward`, as far as the class shows."""
    definition = operator.definition
    if not definition.has_body:
        return "forward has no body"
    if definition.options.surrogate:
        return "surrogate=True says that forward's derivative is not the one to use"
    if definition.is_random:
        return "a second run of forward would draw other random numbers"
    return "a second run of forward would repeat its effects" if definition.options.effects else None


def outputs_of(operator: Operator, returns: Flat, new: Flat) -> list[Tensor]:
    """What has a gradient: the differentiable results, and then the new values of `Mut` arguments."""
    signature = operator.signature
    tensors = pick(returns, signature.differentiable_returns)
    if signature.mutable:
        tensors += pick(new, [index for index in signature.mutable if index in signature.differentiable])
    return [tensor for tensor in tensors if autograd.is_inexact(tensor)]


def run_forward(operator: Operator, flat: Flat) -> Flat:
    """`forward` under whatever autograd and transforms are active."""
    signature = operator.signature
    constant = [i for i in range(len(flat)) if i not in signature.differentiable]
    with keys.without_autocast():
        returns = operator.run(operator.definition.forward, map_slots(Tensor.detach, flat, constant))
    return map_slots(
        Tensor.detach, returns, [i for i in range(len(returns)) if i not in signature.differentiable_returns]
    )


@contextlib.contextmanager
def explaining(operator: Operator, purpose: tuple[str, str]) -> Iterator[None]:
    """Turn torch's complaints about a run of `forward` into the error that names the method to write."""
    try:
        yield
    except Exception as error:
        if isinstance(error, DeclopError) or not (
            escape_detection.leaves_torch(error) or escape_detection.needs_data(error)
        ):
            raise
        reason = f"forward is not differentiable torch code ({escape_detection.summary(error)})"
        raise operator.missing(purpose[0], reason, purpose[1]) from error


class Reference:
    """`forward` as a pure function from all the tensors of one call to the outputs that have gradients."""

    def __init__(self, operator: Operator, skeleton: Flat, purpose: tuple[str, str]) -> None:
        self.operator, self.skeleton, self.purpose = operator, skeleton, purpose
        signature = operator.signature
        self.written = [slot for slot in signature.mutable if slot in signature.differentiable]
        self.is_strict = bool(self.written) or operator.definition.has_written_derivative
        """Any use of raw memory is refused: it may be a write, or the very work that a written rule differentiates."""
        self.watcher = escape_detection.Watcher()
        """What the last watched run did."""
        self.unseen: set[int] = set()
        """The identities of `Mut` outputs that the last run changed behind autograd's back."""

    def refuse(self, reason: str) -> MissingRuleError:
        return self.operator.missing(self.purpose[0], reason, self.purpose[1])

    def __call__(self, *tensors: Tensor, watched: bool = False) -> list[Tensor]:
        operator = self.operator
        reason, is_traced = why_not_rerun(operator), tracing.has_no_data(tensors)
        if reason:
            raise self.refuse(reason)
        if is_traced:
            with escape_detection.Draws() as draws:
                outputs = self._watched(tensors)
            drew = draws.drew
        else:
            state = escape_detection.random_state(tensors)
            outputs = self._watched(tensors) if watched or self.is_strict else self._run(tensors)
            drew = state != escape_detection.random_state(tensors) and self._draws(tensors)
        if drew:
            raise operator.missing(
                self.purpose[0],
                "forward draws random numbers, so a second run of it differs from the first",
                "Pass random=True as a class keyword",
            )
        return outputs

    def _watched(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        with escape_detection.watching() as self.watcher:
            outputs = self._run(tensors)
        if self.is_strict and self.watcher.raw:
            raise self._left(self.watcher.raw)
        return outputs

    def _left(self, method: str) -> MissingRuleError:
        return self.refuse(f"forward leaves torch through Tensor.{method}()")

    def _run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        given = fill(self.skeleton, tensors, kind=TensorMeta)
        flat = map_slots(torch.clone, given, self.operator.signature.mutable)
        pairs = zip(pick(given, self.written), pick(flat, self.written))
        copies = [(old, new, new.grad_fn, memory.version(new)) for old, new in pairs if new.requires_grad]
        with explaining(self.operator, self.purpose):
            returns = run_forward(self.operator, flat)
        self.unseen = {
            id(new) for old, new, node, version in copies if new.grad_fn is node and differs(old, new, version)
        }
        return outputs_of(self.operator, returns, flat)

    def _draws(self, tensors: Sequence[Tensor]) -> bool:
        """The generator has moved. With other threads about, one of them may have moved it."""
        if threading.active_count() == 1:
            return True
        unseen = self.unseen
        with escape_detection.Draws() as draws:
            self._run(tensors)
        self.unseen = unseen
        return draws.drew

    def _check_writes(self, outputs: Sequence[Tensor]) -> None:
        if any(id(output) in self.unseen for output in outputs):
            raise self.operator.missing(
                self.purpose[0],
                "forward writes to a Mut argument in a way that autograd does not see",
                self.purpose[1].partition(",")[0] + ", or mark that argument Mut[NoGrad[...]]",
            )

    def probe(self, tensors: Sequence[Tensor], used: Sequence[bool], wanted: Sequence[bool]) -> None:
        """A derivative looks wrong. Is it really zero, or did values go by way of code that autograd cannot see?

        `used` flags the outputs that matter, and `wanted` the arguments.
        """

        def run(*tracked: Tensor) -> list[Tensor]:
            outputs = self._watched(tracked)
            matter = [output for output, flag in zip(outputs, used) if flag]
            self._check_writes(matter)
            if self.watcher.exit and not all(output.requires_grad for output in matter):
                raise self._left(self.watcher.exit)
            if not any(output.requires_grad for output in outputs):
                raise self.refuse("no result of forward depends on its arguments in a way that autograd sees")
            if self.watcher.raw and not reach_all(outputs, [t for t, flag in zip(tracked, wanted) if flag]):
                raise self._left(self.watcher.raw)
            return outputs

        linearise(run, tensors, [autograd.is_inexact(tensor) for tensor in tensors])

    def pull(self, tensors: Sequence[Tensor], wanted: Sequence[bool], grads: Gradients) -> Gradients:
        used = [grad is not None for grad in grads]
        is_constant = False

        def run(*tracked: Tensor) -> list[Tensor]:
            nonlocal is_constant
            outputs = self(*tracked)
            matter = [output for output, flag in zip(outputs, used) if flag]
            self._check_writes(matter)
            is_constant = not all(output.requires_grad for output in matter)
            return outputs

        pull = linearise(run, tensors, wanted)
        with explaining(self.operator, self.purpose):
            found = pull(grads)
        if is_constant or any(want and grad is None for want, grad in zip(wanted, found)):
            self.probe(tensors, used, wanted)
        return found

    def push(self, flat: Flat) -> Gradients:
        """The outputs' tangents, from arguments that are dual tensors."""
        tensors = tensors_in(flat)
        tangents = [autograd.unpack_dual(output)[1] for output in self(*tensors, watched=True)]
        if self.written or self.watcher.raw or any(tangent is None for tangent in tangents):
            primals = [autograd.unpack_dual(tensor)[0] for tensor in tensors]
            self.probe(primals, [True] * len(tangents), [autograd.has_tangent(tensor) for tensor in tensors])
        return tangents


def reach_all(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> bool:
    """Whether autograd sees each of the inputs go into some output."""
    pending, seen = [output.grad_fn for output in outputs], set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            if not any(node is tensor.grad_fn for tensor in inputs):
                pending += [following for following, _ in node.next_functions]
    leaves = {id(getattr(node, "variable", None)) for node in seen} | set(map(id, outputs))
    return all(id(tensor) in leaves or (tensor.grad_fn in seen) for tensor in inputs)


def differs(old: Tensor, new: Tensor, version: int) -> bool:
    """Whether a copy has been written to. A kernel need not count its writes, so the values are compared too."""
    if memory.version(new) != version or tracing.has_no_data([new]):
        return memory.version(new) != version
    with torch.no_grad():
        changed = transforms.innermost((old != new) & (old == old))
    with tracing.real_tensors():
        return bool(changed.any())


def gradients(
    record: Record,
    kept: Sequence[Tensor],
    grads: Gradients,
    wanted: Sequence[TensorMeta],
    purpose: tuple[str, str] = REVERSE,
) -> Gradients:
    """The gradients of a recorded call whose arguments were all saved."""
    refs: list[TensorMeta] = tensors_in(record.flat, TensorMeta)
    reference = Reference(record.operator, record.flat, purpose)
    if any(ref.kept < 0 for ref in refs):
        raise reference.refuse(why_not_rerun(record.operator) or "its arguments were not saved")
    chosen = set(wanted)
    found = dict(zip(refs, reference.pull([kept[ref.kept] for ref in refs], [ref in chosen for ref in refs], grads)))
    return [found[ref] for ref in wanted]


def probe(record: Record, kept: Sequence[Tensor], grads: Gradients, wanted: Sequence[TensorMeta]) -> None:
    """Raise if gradients that are missing from such a call are not really zero."""
    refs: list[TensorMeta] = tensors_in(record.flat, TensorMeta)
    used, flags = [grad is not None for grad in grads], list(map(set(wanted).__contains__, refs))
    Reference(record.operator, record.flat, REVERSE).probe([kept[ref.kept] for ref in refs], used, flags)
