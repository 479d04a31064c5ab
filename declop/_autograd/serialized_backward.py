"""A backward pass as the arguments of an op: `(Tensor[] grads, Tensor[] saved, SymInt[] sizes, str outline)`.

The outline is the call's `Record` in JSON. It refers to the tensors and the symbolic sizes by position.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._dispatch.operator import Operator
from .._lower.signature import Flat
from .call_record import Record, TensorMeta
from .function import Gradients


def encode(record: Record, kept: Sequence[Tensor], grads: Gradients, wanted: Sequence[TensorMeta]) -> Flat:
    sizes: list[torch.SymInt] = []
    refs: dict[TensorMeta, int] = {}

    def spell(value: Any) -> object:
        if isinstance(value, TensorMeta):
            if value in refs:
                return {"again": refs[value]}
            refs[value] = len(refs)
            return {"tensor": [list(value.shape), value.dtype, value.device, value.kept, value.output, refs[value]]}
        if isinstance(value, torch.SymInt):
            sizes.append(value)
            return {"size": len(sizes) - 1}
        if isinstance(value, torch.SymFloat | torch.SymBool):
            return float(value) if isinstance(value, torch.SymFloat) else bool(value)
        if isinstance(value, torch.device | complex):
            return {type(value).__name__: str(value)}
        if isinstance(value, torch.Generator):  # its draw is made, and a backward pass has no use for it
            return {"generator": value.device}
        return {"torch": str(value).removeprefix("torch.")}

    came = [grad is not None for grad in grads]
    new = None if record.new is record.flat else record.new
    saved = record.saved if record.operator.definition.saved else None
    parts = [record.flat, new, record.returns, list(record.needs), saved, came, list(wanted)]
    text = json.dumps(parts, default=spell, separators=(",", ":"))
    return [[grad for grad in grads if grad is not None], list(kept), sizes, text]


def decode(
    operator: Operator, grads: Sequence[Tensor], sizes: Sequence[int], text: str
) -> tuple[Record, Gradients, list[TensorMeta]]:
    """The record, a gradient or None for each output, and the arguments that want gradients."""
    refs: dict[int, TensorMeta] = {}

    def read(entry: dict[str, Any]) -> object:
        ((word, value),) = entry.items()
        if word == "tensor":
            return refs.setdefault(value[-1], TensorMeta(torch.Size(value[0]), *value[1:-1]))
        if word == "generator":
            return torch.Generator(value)
        if word in ("again", "size"):
            return refs[value] if word == "again" else sizes[value]
        return (
            torch.device(value) if word == "device" else complex(value) if word == "complex" else getattr(torch, value)
        )

    flat, new, returns, needs, saved, came, wanted = json.loads(text, object_hook=read)
    remaining = iter(grads)
    record = Record(operator, flat, new or flat, returns, needs, saved)
    return record, [next(remaining) if present else None for present in came], wanted


def as_declared(found: Gradients, wanted: Sequence[TensorMeta]) -> list[Tensor]:
    """Gradients in the form that `fake_gradients` promises."""
    filled = [ref.zeros() if grad is None else grad.to(ref.dtype) for ref, grad in zip(wanted, found)]
    return [grad.contiguous() if grad.layout is torch.strided else grad for grad in filled]


def fake_grads(
    operator: Operator, grads: Sequence[Tensor], saved: object, sizes: Sequence[int], text: str
) -> list[Tensor]:
    wanted = decode(operator, grads, sizes, text)[2]
    return [grads[0].new_empty(ref.shape, dtype=ref.dtype, device=ref.device) for ref in wanted]
