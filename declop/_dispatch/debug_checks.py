"""What `DECLOP_DEBUG=1` checks around each kernel and each written backward rule."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

import torch
from torch import Tensor

from .._compare import named
from .._compare.closeness import EPS32, Reference, Tolerance
from .._compare.forms import differs_from_fake
from .._compare.snapshots import TensorSnapshot
from .._compare.tensors import is_dense, show
from .._errors import ContractError, place_of
from .._lower.signature import Flat, fill, map_slots, pick
from .._read.definition import Method, Rule
from .._torch import checking, memory, tracing, transforms
from . import aliasing, escape_detection, mutation, random_state, shared_results
from .operator import Operator, cached_per_operator

# A false alarm would stop a whole model, so only errors well beyond rounding count.
_TOLERANCE = Tolerance(eps=EPS32, slack=8, lenient=True)
_REMEMBERED = 4096


class _Checking(threading.local):
    is_auditing = False
    """The ops that a reference calls are not audited in turn."""


_state = _Checking()


@contextlib.contextmanager
def _auditing() -> Iterator[None]:
    _state.is_auditing = True
    try:
        yield
    finally:
        _state.is_auditing = False


def _fault(operator: Operator, method: Method | Rule, problem: str, remedy: str, inputs: named.Inputs) -> ContractError:
    shown = ", ".join(f"{name}: {show(tensor)}" for name, tensor in inputs.items())
    return ContractError(
        f"DECLOP_DEBUG: {operator.title}.{method.name} ({place_of(method.function)}) {problem}.\n"
        f"  in a call of {operator.qualname} with {shown or 'no tensors'}\n{remedy}."
    )


def run_kernel(operator: Operator, method: Method, flat: Flat) -> Flat:
    signature, definition = operator.signature, operator.definition
    inputs = named.arguments(signature, flat, signature.with_values)
    if _state.is_auditing or operator.forward_op or not all(map(is_dense, inputs.values())):
        return operator.run(method, flat)
    before = {name: TensorSnapshot(name, tensor) for name, tensor in inputs.items()}
    mutable, state = pick(flat, signature.mutable), random_state.current(list(inputs.values()))

    # With other threads about, one of them may move the generator. Then only a mode can tell who drew.
    mode = random_state.RandomOpMode() if threading.active_count() > 1 and not definition.is_random else None
    with mode or contextlib.nullcontext():
        returns = operator.run(method, flat)

    def fault(problem: str, remedy: str) -> ContractError:
        return _fault(operator, method, problem, remedy, inputs)

    for snapshot in before.values():
        change = snapshot.change()
        if change and not any(
            aliasing.overlap(snapshot.tensor, other) or _is_bumped(snapshot, other) for other in mutable
        ):
            raise fault(change, "Work on a copy, or annotate that argument Mut[...]")
    has_moved = state != random_state.current(list(inputs.values()))
    if not definition.is_random and has_moved and (mode is None or mode.drew):
        raise fault("draws random numbers", "Pass random=True as a class keyword")
    old = {name: snapshot.values for name, snapshot in before.items()}
    with _auditing():
        if definition.fake is not None and (problem := _against_fake(operator, flat, returns)):
            raise fault(f"disagrees with fake: {problem}", "Correct the one that is wrong")
        is_aliased = any(a is not b and aliasing.overlap(a, b) for a in mutable for b in inputs.values())
        is_aliased |= any(sum(tensor is other for other in inputs.values()) > 1 for tensor in mutable)
        comparable = definition.has_body and not (definition.is_random or definition.options.effects or is_aliased)
        if (
            comparable
            and method is not definition.forward
            and (problem := _against_forward(operator, flat, returns, old))
        ):
            raise fault(f"disagrees with forward: {problem}", "declop.testing.check tells more, given these arguments")
    return returns


def _is_bumped(snapshot: TensorSnapshot, written: Tensor) -> bool:
    """Whether only its count of writes has moved, which it shares with a tensor that may be written."""
    shared = memory.storage_identity(snapshot.tensor) == memory.storage_identity(written)
    return shared and torch.allclose(snapshot.tensor, snapshot.values, 0, 0, equal_nan=True)


@cached_per_operator
def _calls_that_agreed(operator: Operator) -> set[str]:
    return set()


def _against_fake(operator: Operator, flat: Flat, returns: Flat) -> str | None:
    """A fake sees only forms, so each combination of those is tried once."""
    signature, returns = operator.signature, shared_results.as_promised(operator, returns, flat)
    seen = _calls_that_agreed(operator)
    key = repr(map_slots(show, [*flat, *returns]))
    if key in seen:
        return None
    try:
        with checking.fakes() as to_fake:
            promised = named.returned(signature, operator.call(map_slots(to_fake, flat)))
    except Exception as error:
        return f"the kernel takes this call, but fake raises {type(error).__name__}: {escape_detection.summary(error)}"
    problem = differs_from_fake(named.returned(signature, returns), promised)
    if problem is None and len(seen) < _REMEMBERED:
        seen.add(key)
    return problem


def _against_forward(operator: Operator, flat: Flat, returns: Flat, old: named.Inputs) -> str | None:
    signature = operator.signature
    # Where some gradient is not needed, the residuals may be placeholders.
    residuals = signature.needs is None

    def run(inputs: named.Inputs) -> named.Outputs:
        own = fill(flat, [tensor.clone() for tensor in inputs.values()], signature.with_values)
        own = mutation.with_new_scratch(operator, own)
        found = operator.run(operator.definition.forward, own)
        return named.returned(signature, found, residuals) | named.written(signature, own)

    actual = named.returned(signature, returns, residuals) | named.written(signature, flat)
    try:
        reference = Reference("forward", run, old, _TOLERANCE)
    except Exception:  # The kernel takes more than forward does, which is no fault.
        return None
    difference = reference.difference(actual)
    return None if difference is None else difference.text


@contextlib.contextmanager
def around_backward(operator: Operator, rule: Rule, inputs: named.Inputs) -> Iterator[None]:
    """`inputs` holds the tensors that the rule gets and must not write to, by name."""
    is_real = all(is_dense(tensor) and checking.has_storage(tensor) for tensor in inputs.values())
    is_watched = is_real and not transforms.active()
    with tracing.real_tensors():  # A tracer, or a mode that watches the rule, must not see the check.
        snapshots = [TensorSnapshot(*item) for item in inputs.items()] if is_watched else []
    yield
    for snapshot in snapshots:
        with tracing.real_tensors():
            change = snapshot.change()
        if change:
            remedy = "Work on a copy: others may hold that tensor. Only residuals annotated Mut[...] may be overwritten"
            raise _fault(operator, rule, change, remedy, inputs)
