"""A backward pass as the arguments of an op: `(Tensor[] grads, Tensor[] saved, SymInt[] sizes, str outline)`.

The string is the call's record in JSON, which exported programs store:

    [arguments, arguments after the write or null, returns, needs, saved, which gradients came, inputs that want one]

A tensor is `{"tensor": [shape, dtype, device, saved index, output index, number]}`, with -1 for no index. Where it
comes a second time, it is `{"again": number}`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._dispatch import serialized_call
from .._dispatch.operator import Operator
from .._lower.signature import Flat
from .._read.definition import Rule
from .._torch import tracing
from .._types import handles
from .call_record import CallRecord, TensorMeta
from .function import Gradients
from .plan import plan_for

_in_graphs: set[handles.Token] = set()
"""A graph holds only the names of Opaque objects, and nothing tells when the graph is gone."""


def serialize(record: CallRecord, saved: Sequence[Tensor], grads: Gradients) -> Flat:
    if tracing.records_ops():
        _in_graphs.update(handles.keep_alive(record.values))
    numbers: dict[TensorMeta, int] = {}

    def write(meta: TensorMeta) -> object:
        if meta in numbers:
            return {"again": numbers[meta]}
        numbers[meta] = len(numbers)
        index = -1 if meta.saved_index is None else meta.saved_index % len(saved)
        known = saved[index] if meta.dtype is None else meta  # of a tensor from `save`, a record has only the index
        output = -1 if meta.output_index is None else meta.output_index
        return {"tensor": [list(known.shape), known.dtype, known.device, index, output, numbers[meta]]}

    new = record.new if record.plan.new else None
    from_save = record.saved if record.operator.definition.saved else None
    came = [grad is not None for grad in grads]
    parts = [record.flat, new, record.returns, list(record.needs), from_save, came, record.wanted()]
    return [[grad for grad in grads if grad is not None], list(saved), *serialized_call.dumps(parts, TensorMeta, write)]


def deserialize(
    operator: Operator, rule: Rule | None, grads: Sequence[Tensor], sizes: Sequence[int], text: str
) -> tuple[CallRecord, Gradients]:
    """The record, and a gradient or None for each output."""
    metas: dict[int, TensorMeta] = {}

    def read(entry: Any) -> TensorMeta:
        if isinstance(entry, int):
            return metas[entry]
        shape, dtype, device, index, output, number = entry
        meta = metas[number] = TensorMeta(torch.Size(shape), dtype, device, None if index < 0 else index)
        meta.output_index = None if output < 0 else output
        return meta

    flat, new, returns, needs, from_save, came, wanted = serialized_call.loads(text, sizes, read)
    for meta in wanted:
        meta.requires_grad = True
    record, remaining = CallRecord.of(plan_for(operator, rule), flat, new or flat, returns, needs), iter(grads)
    record.saved = from_save
    return record, [next(remaining) if present else None for present in came]


def as_declared(found: Gradients, wanted: Sequence[TensorMeta]) -> list[Tensor]:
    """Gradients in the form that `fake_grads` promises. That of a CPU scalar may have been computed on a device."""
    filled = [meta.zeros() if grad is None else grad.to(meta.device, meta.dtype) for meta, grad in zip(wanted, found)]
    return [grad.contiguous() if grad.layout is torch.strided else grad for grad in filled]


def fake_grads(
    operator: Operator, grads: Sequence[Tensor], saved: object, sizes: Sequence[int], text: str
) -> list[Tensor]:
    wanted = deserialize(operator, None, grads, sizes, text)[0].wanted()
    return [grads[0].new_empty(meta.shape, dtype=meta.dtype, device=meta.device) for meta in wanted]
