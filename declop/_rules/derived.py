"""Derivatives that come from `forward`, as plain PyTorch code."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .._errors import DeclopError, MissingRuleError
from .._lower.signature import Flat, fill, map_slots, pick, tensors_in
from .._torch import autograd, keys, tracing
from . import watch
from .nodes import Gradients, linearise
from .operator import Operator
from .record import Ref

REVERSE = ("cannot be differentiated", "Write a `backward` method, or mark the result NoGrad[...]")
FORWARD = ("has no forward-mode derivative", "Write a `jvp` method, or mark the result NoGrad[...]")
HIGHER = (
    "has no higher derivative",
    "Write `backward` in differentiable torch code that uses only arguments of forward and `result`",
)


def obstacle(operator: Operator) -> str | None:
    """Why no derivative may be taken from a second run of `forward`, as far as the class shows."""
    definition = operator.definition
    if not definition.has_body:
        return "forward has no body"
    if definition.options.surrogate:
        return "surrogate=True says that forward's derivative is not the one to use"
    if definition.draws:
        return "a second run of forward would draw other random numbers"
    return "a second run of forward would repeat its effects" if definition.options.effects else None


def outputs_of(operator: Operator, returns: Flat, new: Flat) -> list[Tensor]:
    """What has a gradient: the differentiable results, and then the new values of `Mut` arguments."""
    signature = operator.signature
    written = [index for index in signature.mutable if index in signature.differentiable]
    tensors = pick(returns, signature.differentiable_returns) + pick(new, written)
    return [tensor for tensor in tensors if autograd.is_inexact(tensor)]


def plainly(operator: Operator, flat: Flat) -> Flat:
    """`forward` under whatever autograd and transforms are active."""
    signature = operator.signature
    constant = [i for i in range(len(flat)) if i not in signature.differentiable and i not in signature.mutable]
    with keys.without_autocast():
        returns = operator.run(operator.definition.forward, map_slots(Tensor.detach, flat, constant))
    return map_slots(
        Tensor.detach, returns, [i for i in range(len(returns)) if i not in signature.differentiable_returns]
    )


class Reference:
    """`forward` as a pure function from all the tensors of one call to the outputs that have gradients."""

    def __init__(self, operator: Operator, skeleton: Flat, purpose: tuple[str, str]) -> None:
        self.operator, self.skeleton, self.purpose = operator, skeleton, purpose

    def refuse(self, reason: str) -> MissingRuleError:
        return self.operator.missing(self.purpose[0], reason, self.purpose[1])

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        operator = self.operator
        reason, is_traced = obstacle(operator), tracing.has_no_data(tensors)
        # A traced run of forward has no effects in the graph: those belong to the op's own node.
        if reason and not (is_traced and reason.endswith("effects")):
            raise self.refuse(reason)
        if is_traced:
            with watch.watching(), watch.Draws() as draws:
                outputs = self._run(tensors)
            drew = draws.drew
        else:
            state = watch.random_state(tensors)
            outputs = self._run(tensors)
            drew = state != watch.random_state(tensors) and self._draws(tensors, outputs)
        if drew:
            raise operator.missing(
                self.purpose[0],
                "forward draws random numbers, so a second run of it differs from the first",
                "Pass random=True as a class keyword",
            )
        return outputs

    def _run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        flat = map_slots(torch.clone, fill(self.skeleton, tensors, kind=Ref), self.operator.signature.mutable)
        with self._explaining():
            return outputs_of(self.operator, plainly(self.operator, flat), flat)

    def _draws(self, tensors: Sequence[Tensor], outputs: Sequence[Tensor]) -> bool:
        """The generator has moved. With other threads about, one of them may have moved it."""
        if threading.active_count() == 1:
            return True
        with watch.Draws() as draws:
            self._run(tensors)
        return draws.drew

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if isinstance(error, DeclopError) or not (watch.leaves_torch(error) or tracing.is_data_dependent(error)):
                raise
            raise self.refuse(f"forward is not differentiable torch code ({watch.summary(error)})") from error

    def _check_constant_outputs(self, tensors: Sequence[Tensor]) -> None:
        """Some output has no derivative. Is it a constant, or did it come by way of code that autograd cannot see?"""

        def probe(*tracked: Tensor) -> list[Tensor]:
            with watch.watching() as watcher:
                outputs = self._run(tracked)
            if watcher.exit:
                raise self.refuse(f"forward leaves torch through Tensor.{watcher.exit}()")
            if not any(output.requires_grad for output in outputs):
                raise self.refuse("no result of forward depends on its arguments in a way that autograd sees")
            return outputs

        linearise(probe, tensors, [autograd.is_inexact(tensor) for tensor in tensors])

    def pull(self, tensors: Sequence[Tensor], wanted: Sequence[bool], grads: Gradients) -> Gradients:
        constant = False

        def run(*tracked: Tensor) -> list[Tensor]:
            nonlocal constant
            outputs = self(*tracked)
            constant = any(grad is not None and not output.requires_grad for output, grad in zip(outputs, grads))
            return outputs

        pull = linearise(run, tensors, wanted)
        if constant:
            self._check_constant_outputs(tensors)
        with self._explaining():
            return pull(grads)

    def push(self, flat: Flat) -> Gradients:
        """The outputs' tangents, from arguments that are dual tensors."""
        tensors = tensors_in(flat)
        tangents = [autograd.unpack_dual(output)[1] for output in self(*tensors)]
        if any(tangent is None for tangent in tangents):
            self._check_constant_outputs(tensors)
        return tangents
