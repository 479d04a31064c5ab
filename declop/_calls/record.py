"""`declop.record`: it observes the calls of all ops, and copies the first one of each kind."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

from .._dispatch import observers, serialized_call
from .._dispatch.operator import Operator
from .._errors import ArgumentError, Place, warn
from .._lower.signature import Flat, pick
from .._torch import autograd, tracing
from .._types import handles
from .._types.kind import describe
from . import values
from .calls import Calls, RecordedCall, parameters_of

_BYTES_PER_KIND = 2048
"""About what a description takes. It counts too, so that the limit also stops a number that is new in every call."""


class _Referent:
    """What stands for a tensor, a generator or an `Opaque` object while a flat call is written as JSON."""

    def __init__(self, value: Any, token: str | None = None) -> None:
        self.value, self.token = value, token
        self.is_object = not isinstance(value, Tensor | torch.Generator) or (isinstance(value, Tensor) and bool(token))


def _with_references(flat: Flat) -> tuple[str, list[_Referent]]:
    """The call as JSON, and what that refers to: each tensor or generator once, and then each object."""
    found: dict[int, _Referent] = {}

    def refer(item: Any) -> Any:
        if isinstance(item, list | tuple):
            return [refer(each) for each in item]
        if isinstance(item, Tensor | torch.Generator):
            return found.setdefault(id(item), _Referent(item))
        for token in handles.keep_alive([item]):
            return found.setdefault(id(token), _Referent(token.value, token))
        return item

    slots, references = refer(flat), sorted(found.values(), key=lambda reference: reference.is_object)
    positions = {reference: {"tensor": index} for index, reference in enumerate(references)}
    return serialized_call.dumps(slots, _Referent, positions.__getitem__)[1], references


class _Recorder:
    def __init__(self, max_bytes: int, place: Place) -> None:
        self.calls, self.max_bytes, self.place = Calls(), max_bytes, place
        self.used = 0
        self.by_kind: dict[Hashable, RecordedCall] = {}
        self.by_address: dict[Hashable, Tensor] = {}
        """The last copy that was made of each range of memory. Calls of many kinds read the same weights."""
        self.warned: set[str] = set()
        self.lock = threading.RLock()

    def observe(self, operator: Operator, flat: Flat) -> None:
        if operator.forward_op is not None:
            self.calls._with_backward.add(operator.forward_op.qualname)
        elif operator.python_call is None:
            is_grad_enabled = torch.is_grad_enabled()
            with self.lock, tracing.real_tensors():
                self._add(operator, flat, is_grad_enabled)

    def _add(self, operator: Operator, flat: Flat, is_grad_enabled: bool) -> None:
        signature, needed = operator.signature, set[int]()
        if signature.needs is not None:
            # The intermediate values of compiled code never require a gradient. There, only `needs` tells.
            slots = [
                i for argument, flag in zip(signature.arguments, flat[signature.needs]) if flag for i in argument.slots
            ]
            needed = {id(t) for t in pick(flat, set(slots) & set(signature.differentiable)) if autograd.is_inexact(t)}
            flat = [[] if index == signature.needs else slot for index, slot in enumerate(flat)]
        text, references = _with_references(flat)
        copied = [reference for reference in references if not reference.is_object]
        objects = references[len(copied) :]
        given = [reference.value for reference in copied]
        requires_grad = tuple(isinstance(v, Tensor) and (v.requires_grad or id(v) in needed) for v in given)
        needs_grad = bool(needed) or (is_grad_enabled and any(requires_grad))
        identities = tuple(id(reference.value) for reference in objects)
        kind = operator.qualname, signature.schema, text, values.form_of(given), requires_grad, needs_grad, identities
        if kind in self.by_kind:
            self.by_kind[kind].count += 1
            return
        if any(value.device.type == "cuda" for value in given) and torch.cuda.is_current_stream_capturing():
            return self._leave_out(
                operator, "nothing can be copied while a CUDA graph is captured", "Record its warm-up"
            )
        scratch = {*map(id, pick(flat, signature.scratch))} - {*map(id, pick(flat, signature.with_values))}
        try:
            descriptions, views = values.describe(given, scratch)
        except RuntimeError as error:
            return self._leave_out(operator, f"an argument cannot be copied ({error})", "Give that op `samples`")
        blocks = self._copies(views)
        if blocks is None:
            reason = f"the limit of {self.max_bytes:,} bytes is reached"
            return self._leave_out(operator, reason, "Pass a larger max_bytes, or record a shorter run")
        for description, reference, flag in zip(descriptions, copied, requires_grad):
            description.update({"by_identity": True} if reference.token else {"requires_grad": flag})
        call = RecordedCall(operator.qualname, parameters_of(operator), text, descriptions, blocks, needs_grad)
        call.objects = [reference.token for reference in objects if reference.token]
        self.by_kind[kind] = call
        self.calls._calls.append(call)

    def _copies(self, views: list[Tensor]) -> list[Tensor] | None:
        """Copies on the CPU, or None if they would pass the limit."""
        addresses = [(view.device, view.data_ptr(), view.nbytes) for view in views]
        earlier = [self.by_address.get(address) for address in addresses]
        room = self.max_bytes - self.used - _BYTES_PER_KIND
        if sum(view.nbytes for view, old in zip(views, earlier) if old is None) > room:
            return None
        blocks = []
        for view, block in zip(views, earlier):
            if block is None or not torch.equal(block, view.cpu()):
                room -= view.nbytes
                if room < 0:
                    return None
                block = view.to("cpu", copy=True)
            blocks.append(block)
        self.used = self.max_bytes - room
        self.by_address.update(zip(addresses, blocks))
        return blocks

    def _leave_out(self, operator: Operator, reason: str, remedy: str) -> None:
        self.calls.missed[operator.qualname] += 1
        if remedy not in self.warned:
            self.warned.add(remedy)
            message = f"declop.record leaves out a call of {operator.title}, since {reason}."
            warn(self.place, f"{message} `calls.missed` counts such calls.\n{remedy}.")

    @contextlib.contextmanager
    def recording(self) -> Iterator[Calls]:
        observers.add(self.observe)
        try:
            yield self.calls
        finally:
            observers.remove(self.observe)


def record(*, max_bytes: int = 2**30) -> contextlib.AbstractContextManager[Calls]:
    """A block in which the calls of every op are recorded, on every thread.

    >>> import declop, torch
    >>> class Double(declop.Op, namespace="example"):
    ...     def forward(self, x: torch.Tensor) -> torch.Tensor:
    ...         return x * 2
    >>> with declop.record() as calls:
    ...     _ = Double.apply(torch.ones(2)), Double.apply(torch.zeros(2)), Double.apply(torch.ones(3))
    >>> calls.counts, len(calls)
    ({'example::double': 3}, 2)

    Calls are of one kind if they differ only in the contents of their tensors. The first call of each kind is copied
    to the CPU before the op runs, and the others are counted.

    Args:
        max_bytes: the most memory that the copies may take, 1 GiB by default. A call that does not fit is left out,
            and the first such call gives a `DeclopWarning`.
    """
    if not isinstance(max_bytes, int | float) or not max_bytes > 0:
        raise ArgumentError(f"declop.record: max_bytes must be a positive number, but is {describe(max_bytes)}.")
    caller = sys._getframe(1)
    return _Recorder(max_bytes, Place(caller.f_code.co_filename, caller.f_lineno)).recording()
