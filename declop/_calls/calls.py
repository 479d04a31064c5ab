"""`Calls`: one copy of each kind of call that a program made, and the file that holds them."""

from __future__ import annotations

import collections
import hashlib
import json
import os
import warnings
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import attrs
import torch
from torch import Tensor

from .._dispatch import serialized_call
from .._dispatch.operator import Operator
from .._errors import ArgumentError, DeclopError, DeclopWarning
from .._lower.signature import Flat
from .._op import Op, operator_of
from .._torch import tracing
from .._types.handles import OpaqueKind
from .._types.kind import Arity
from . import values

if TYPE_CHECKING:
    from ..testing import Sample

FORMAT, VERSION = "declop calls", 1


def parameters_of(operator: Operator) -> str:
    """What must stay the same for a recorded call to fit. Defaults and the result may change."""
    return ", ".join(f"{slot.column.type} {slot.name}" for slot in operator.signature.slots)


@attrs.define(eq=False)
class RecordedCall:
    """One kind of call, with the values of the first such call."""

    op: str
    """The qualified name."""
    parameters: str
    slots: str
    """The flat call, from `serialized_call.dumps`. It refers to `values` and then to `objects` by position."""
    values: list[values.Description]
    blocks: list[Tensor]
    needs_grad: bool
    """Autograd recorded the call."""
    count: int = 1
    objects: list[str] = attrs.Factory(list)
    """The tokens of `Opaque` arguments. They keep their objects alive, and mean nothing in another process."""

    def flat(self, operator: Operator, device: torch.device | str | None = None) -> Flat:
        """A fresh copy. With `device`, whatever was on an accelerator is there, or everything if nothing was."""
        if self.parameters != parameters_of(operator):
            raise ArgumentError(
                f"The calls of {operator.title} ({self.op}) were recorded when it had other parameters.\n"
                f"  recorded: ({self.parameters})\n  now:      ({parameters_of(operator)})\nRecord them again."
            )
        has_accelerator = any(value["device"] != "cpu" for value in self.values)

        def device_for(recorded: str) -> torch.device:
            is_moved = device is not None and (recorded != "cpu" or not has_accelerator)
            return _available(device if is_moved and device is not None else recorded, self.op)

        with torch.inference_mode(False), tracing.real_tensors():
            given: list[object] = [*values.restore(self.values, self.blocks, device_for), *self.objects]
        for index, description in enumerate(self.values):
            if description.get("by_identity"):
                [given[index]] = OpaqueKind("generator", Arity.ONE, torch.Generator).flatten(given[index])
        flat: Flat = serialized_call.loads(self.slots, (), given.__getitem__)
        return flat


def _available(name: torch.device | str, op: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except Exception:  # Each back end has an error of its own.
        raise ArgumentError(
            f"A recorded call of {op} needs the device {name}, which this machine does not have.\n"
            "Name another with device=, or with --device."
        ) from None


class Calls:
    """The calls that `declop.record` has seen: one copy of each kind, with how often it was made.

    >>> import declop, torch
    >>> class Double(declop.Op):
    ...     def forward(self, x: torch.Tensor) -> torch.Tensor:
    ...         return x * 2
    >>> with declop.record() as calls:
    ...     _ = Double.apply(torch.ones(2)), Double.apply(torch.zeros(2)), Double.apply(torch.ones(3))
    >>> calls.save("calls.pt")
    >>> declop.Calls.load("calls.pt").samples(Double)
    [Sample(tensor([1., 1.])), Sample(tensor([1., 1., 1.]))]

    `len(calls)` is the number of kinds, and `print(calls)` gives a line for each op.
    """

    __module__ = "declop"

    def __init__(self) -> None:
        self._calls: list[RecordedCall] = []
        self._with_backward: set[str] = set()
        """The ops whose backward op was called. In compiled code, nothing else shows that a call has a gradient."""
        self.missed: collections.Counter[str] = collections.Counter()
        """For each op, the number of calls that were left out, as when the memory limit was reached."""

    def __len__(self) -> int:
        return len(self._calls)

    @property
    def counts(self) -> dict[str, int]:
        """For the qualified name of each op, how often it was called."""
        found: collections.Counter[str] = collections.Counter()
        for call in self._calls:
            found[call.op] += call.count
        return dict(found)

    @property
    def nbytes(self) -> int:
        """The size of the copied tensors. They are on the CPU, wherever the calls were made."""
        return sum(block.nbytes for block in _distinct_blocks(self._calls))

    def __repr__(self) -> str:
        return f"<declop.Calls: {_counted(sum(self.counts.values()), len(self))}, {self.nbytes / 2**20:.1f} MiB>"

    def __str__(self) -> str:
        kinds = collections.Counter(call.op for call in self._calls)
        lines = [f"  {op}: {_counted(count, kinds[op])}" for op, count in self.counts.items()]
        lines += [f"  {op}: {count} calls were left out" for op, count in self.missed.items()]
        return "\n".join([repr(self), *lines])

    def samples(self, op: Op | type[Op], device: torch.device | str | None = None) -> list[Sample]:
        """Fresh copies of the calls of an op's class, fields included, as its `samples` method would yield them.

        Args:
            op: the class of an op, or an instance.
            device: where to put the tensors, if not where they were recorded.
        """
        from ..testing._samples import Sample

        operator, found = operator_of(op), []
        for call in calls_of(self, operator):
            flat = call.flat(operator, device)
            instance, (args, kwargs) = operator.instance(flat), operator.signature.rebuild(flat)
            fields = {field.alias: getattr(instance, field.name) for field in attrs.fields(operator.cls) if field.init}
            found.append(Sample(*args, **kwargs, **fields))
            found[-1].op = instance
        return found

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write them to `path`, for `Calls.load`. Calls with an `Opaque` argument are left out, with a warning."""
        calls, missed = [call for call in self._calls if not call.objects], self.missed.copy()
        for call in (call for call in self._calls if call.objects):
            missed[call.op] += call.count
        if names := sorted({call.op for call in self._calls if call.objects}):
            message = f"Calls of {', '.join(names)} are not saved, since a file cannot hold an Opaque argument."
            warnings.warn(f"{message}\nCheck and tune them in the process that recorded them.", DeclopWarning, 2)
        blocks = _distinct_blocks(calls)
        positions = {id(block): index for index, block in enumerate(blocks)}
        records = [
            {name: getattr(call, name) for name in _STORED} | {"blocks": [positions[id(b)] for b in call.blocks]}
            for call in calls
        ]
        index = json.dumps({"calls": records, "with_backward": sorted(self._with_backward), "missed": missed})
        with open(path, "wb") as file:
            stored = {"format": FORMAT, "version": VERSION, "index": index, "blocks": blocks}
            torch.save(stored | {"sha256": _digest(index, blocks)}, file)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Calls:
        """Read `path` with `torch.load(weights_only=True)`, which runs no code. The ops need not be defined yet."""
        stored, calls = _read(path), cls()
        index = json.loads(stored["index"])
        for record in index["calls"]:
            blocks = [stored["blocks"][position] for position in record["blocks"]]
            calls._calls.append(RecordedCall(blocks=blocks, **{name: record[name] for name in _STORED}))
        calls._with_backward.update(index["with_backward"])
        calls.missed.update(index["missed"])
        return calls


_STORED = ("op", "parameters", "slots", "values", "needs_grad", "count")


def calls_of(calls: Calls, operator: Operator) -> Iterator[RecordedCall]:
    return (call for call in list(calls._calls) if call.op == operator.qualname)


def has_backward(calls: Calls, call: RecordedCall) -> bool:
    """Whether a backward pass may follow this call."""
    return call.needs_grad or call.op in calls._with_backward


def _counted(calls: int, kinds: int) -> str:
    return f"{calls} {'call' if calls == 1 else 'calls'} of {kinds} {'kind' if kinds == 1 else 'kinds'}"


def _distinct_blocks(calls: Sequence[RecordedCall]) -> list[Tensor]:
    return list({id(block): block for call in calls for block in call.blocks}.values())


def _digest(index: str, blocks: Sequence[Tensor]) -> str:
    """`torch.load` does not notice a changed byte in a tensor."""
    digest = hashlib.sha256(index.encode())
    for block in blocks:
        for part in block.split(2**24):
            digest.update(tracing.as_bytes(part))
    return digest.hexdigest()


def _read(path: str | os.PathLike[str]) -> dict[str, Any]:
    name, remedy = os.fspath(path), "Write it with `with declop.record() as calls: ...` and `calls.save(path)`."
    with open(path, "rb") as file:
        try:
            stored = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:
            raise DeclopError(
                f"{name} is damaged, or holds no recorded calls: torch cannot load it.\n{remedy}"
            ) from error
    if not isinstance(stored, dict) or not isinstance(stored.get("format"), str) or stored["format"] != FORMAT:
        raise DeclopError(f"{name} is a file of torch.save, but holds no recorded calls.\n{remedy}")
    version, index, blocks = stored.get("version"), stored.get("index"), stored.get("blocks")
    if isinstance(version, int) and version > VERSION:
        raise DeclopError(
            f"{name} has the format version {version}, but this declop reads versions up to {VERSION}.\n"
            "Upgrade declop, or record the calls again."
        )
    if not (
        isinstance(version, int)
        and isinstance(index, str)
        and isinstance(blocks, list)
        and all(map(_is_block, blocks))
        and stored.get("sha256") == _digest(index, blocks)
    ):
        raise DeclopError(f"{name} is damaged: its contents do not match its checksum.\nCopy or record it again.")
    return stored


def _is_block(value: object) -> bool:
    is_bytes = isinstance(value, Tensor) and value.is_cpu and value.dtype is torch.uint8
    return is_bytes and isinstance(value, Tensor) and value.layout is torch.strided and value.stride() == (1,)
