"""Gradients in a compiled graph for an op that has no `backward`, and whose `forward` must run exactly once.

That is an op with `effects=True`, or one with `recompute=False` that cannot be traced or reaches a module's buffers.
A trace would leave out what it does to the outside, and a second run would repeat that. So one opaque op runs `forward`
under autograd, and another runs the backward pass of that. A *handle* tensor leads from the one to the other.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from .._compile import fake
from .._dispatch import mutation
from .._dispatch.operator import Operator
from .._errors import ContractError
from .._lower.signature import Flat, fill, map_slots, pick, tensors_in
from .._torch import autograd, keys
from .._types.kind import Arity
from . import deferred, derived, impure_autograd, serialized_backward
from .call_record import CallRecord, TensorMeta
from .function import Gradients, function_for
from .plan import plan_for

_tapes: dict[int, tuple[list[Tensor], list[Tensor]]] = {}
"""The inputs and the outputs of each run whose handle is alive."""
_numbers = itertools.count()


def _call(operator: Operator, tensors: Sequence[Tensor], sizes: Sequence[int], text: str) -> tuple[Flat, list[bool]]:
    metas = serialized_backward.deserialize(operator, None, (), sizes, text)[0].flat
    return fill(metas, tensors, kind=TensorMeta), [meta.requires_grad for meta in tensors_in(metas, TensorMeta)]


def run_forward(operator: Operator, tensors: list[Tensor], sizes: list[int], text: str) -> tuple[Tensor, list[Tensor]]:
    # The compiler takes back the memory of arguments and results, so the tape holds copies.
    with keys.as_kernel(), torch.enable_grad():
        flat, wanted = _call(operator, [tensor.detach().clone() for tensor in tensors], sizes, text)
        inputs = [tensor.requires_grad_() for tensor, want in zip(tensors_in(flat), wanted) if want]
        flat = map_slots(torch.clone, flat, operator.signature.mutable)
        returns = impure_autograd.run_under_autograd(operator, flat)
        if returns is None:
            raise derived.REVERSE.error(operator, "forward is not differentiable torch code")
        handle = torch.tensor(next(_numbers), device="cpu")
        _tapes[int(handle)] = inputs, derived.outputs_of(operator, returns, flat)
        weakref.finalize(handle.untyped_storage(), _tapes.pop, int(handle))
        found = [*returns, *pick(flat, operator.signature.mutable)]
        return handle, [tensor.detach().clone(memory_format=torch.contiguous_format) for tensor in found]


def fake_forward(operator: Operator, tensors: list[Tensor], sizes: list[int], text: str) -> tuple[Tensor, list[Tensor]]:
    flat = _call(operator, tensors, sizes, text)[0]
    found = [*fake.fake(operator, flat), *pick(flat, operator.signature.mutable)]
    return tensors[0].new_empty((), dtype=torch.int64, device="cpu"), [t.new_empty(t.shape) for t in found]


def run_backward(
    operator: Operator, grads: list[Tensor], saved: list[Tensor], sizes: list[int], text: str
) -> list[Tensor]:
    (handle,) = saved
    record, output_grads = serialized_backward.deserialize(operator, None, grads, sizes, text)
    if int(handle) not in _tapes:
        raise ContractError(f"{operator.title} has lost its record of the forward pass.\nWrite a `backward` method.")
    inputs, outputs = _tapes[int(handle)]
    found = deferred.unless_all_zero(lambda: autograd.gradients(outputs, inputs, output_grads, True), record, grads, ())
    return [grad.clone() for grad in found]  # one may be a tensor that the tape holds


def can_tape(operator: Operator) -> bool:
    return all(c.is_tensor and c.arity is Arity.ONE and not c.structural for c in operator.signature.returns)


def run(operator: Operator, flat: Flat) -> Flat:
    signature, tensors = operator.signature, tensors_in(flat)
    written = pick(flat, signature.mutable)
    mutation.refuse_overlap(operator, flat, [True] * len(written), "be differentiated")
    metas = map_slots(TensorMeta.of, flat)
    for meta, tensor in zip(pick(metas, signature.differentiable, TensorMeta), pick(flat, signature.differentiable)):
        meta.requires_grad = tensor.requires_grad
    record = CallRecord.of(plan_for(operator, None), metas, metas, [], [])
    inputs = [tensor for tensor in pick(flat, signature.differentiable) if tensor.requires_grad]
    with autograd.modes(False, False):
        _, _, sizes, text = serialized_backward.serialize(record, (), ())
        handle, found = torch.ops.declop.taped.default(
            [tensor.detach() for tensor in tensors], sizes, text, operator.qualname
        )
    returns, new = found[: len(signature.returns)], fill(flat, found[len(signature.returns) :], signature.mutable)

    def backward(saved: Sequence[Tensor], grads: Gradients) -> Gradients:
        came, _, sizes, text = serialized_backward.serialize(record, (), grads)
        return (
            torch.ops.declop.taped_backward.default(saved[0], came, sizes, text, operator.qualname)
            if came
            else [None] * len(inputs)
        )

    outputs = derived.outputs_of(operator, returns, new)
    if outputs:
        function_for(operator).attach(inputs, outputs, [handle], backward, lambda tangents: ())
    mutation.write_back(operator, flat, new, [True] * len(written))
    return list(returns)
