"""An `effects` op that has no `backward`, in a compiled graph that needs its gradients.

A trace of `forward` would leave its effects out of the graph, and a second run would repeat them. So one opaque op runs
`forward` under autograd, and another runs the backward pass of that. A *handle* tensor leads from the one to the other.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from ..._errors import ContractError, MissingRuleError
from ..._lower.signature import Flat, fill, map_slots, pick, tensors_in
from ..._torch import autograd, keys, library, tracing
from ..._types.kind import Arity
from .. import mutation
from ..compiling import fake
from ..operator import Operator
from . import derived, once, outline
from .nodes import Gradients, Node
from .record import Record, Ref

_tapes: dict[int, tuple[list[Tensor], list[Tensor]]] = {}
"""The inputs and the outputs of each run whose handle is alive."""
_numbers = itertools.count()


def _call(
    tensors: Sequence[Tensor], sizes: Sequence[int], text: str, qualname: str
) -> tuple[Operator, Flat, list[bool]]:
    operator = outline.operator_named(qualname)
    record, _, refs = outline.decode(operator, (), sizes, text)
    wanted = set(refs)
    return operator, fill(record.flat, tensors, kind=Ref), [ref in wanted for ref in tensors_in(record.flat, Ref)]


def _record(
    _: object, tensors: list[Tensor], sizes: list[int], text: str, qualname: str
) -> tuple[Tensor, list[Tensor]]:
    # The compiler takes back the memory of arguments and results, so the tape holds copies.
    with keys.with_autograd(), torch.enable_grad():
        operator, flat, wanted = _call([tensor.detach().clone() for tensor in tensors], sizes, text, qualname)
        inputs = [tensor.requires_grad_() for tensor, want in zip(tensors_in(flat), wanted) if want]
        flat = map_slots(torch.clone, flat, operator.signature.mutable)
        returns = once.under_autograd(operator, flat)
        assert returns is not None
        handle = torch.tensor(next(_numbers), device="cpu")
        _tapes[int(handle)] = inputs, derived.outputs_of(operator, returns, flat)
        weakref.finalize(handle.untyped_storage(), _tapes.pop, int(handle))
        found = [*returns, *pick(flat, operator.signature.mutable)]
        return handle, [tensor.detach().clone(memory_format=torch.contiguous_format) for tensor in found]


def _record_fake(tensors: list[Tensor], sizes: list[int], text: str, qualname: str) -> tuple[Tensor, list[Tensor]]:
    operator, flat, _ = _call(tensors, sizes, text, qualname)
    found = [*fake.fake(operator, flat), *pick(flat, operator.signature.mutable)]
    return tensors[0].new_empty((), dtype=torch.int64, device="cpu"), [t.new_empty(t.shape) for t in found]


def _play(_: object, handle: Tensor, grads: list[Tensor], sizes: list[int], text: str, qualname: str) -> list[Tensor]:
    operator = outline.operator_named(qualname)
    gradients, wanted = outline.decode(operator, grads, sizes, text)[1:]
    if int(handle) not in _tapes:
        raise ContractError(f"{operator.title} has lost its record of the forward pass.\nWrite a `backward` method.")
    inputs, outputs = _tapes[int(handle)]
    pairs = [(out, grad) for out, grad in zip(outputs, gradients) if grad is not None and out.requires_grad]
    found: Gradients = [None] * len(wanted)
    try:
        with keys.with_autograd(), torch.no_grad():
            if pairs:
                found = autograd.gradients([out for out, _ in pairs], inputs, [grad for _, grad in pairs], retain=True)
    except MissingRuleError:
        if any(grad.any() for grad in grads):
            raise
    return [grad.clone() for grad in outline.as_declared(found, wanted)]


def _play_fake(handle: Tensor, grads: list[Tensor], sizes: list[int], text: str, qualname: str) -> list[Tensor]:
    return outline.fake_gradients(outline.operator_named(qualname), grads, sizes, text)


@functools.cache
def _ops() -> list[tuple[library.Overload, library.Library]]:
    call, defined = "SymInt[] sizes, str outline, str op", []
    for schema, kernel, shapes in (
        (f"taped(Tensor[] tensors, {call}) -> (Tensor, Tensor[])", _record, _record_fake),
        (f"taped_backward(Tensor handle, Tensor[] grads, {call}) -> Tensor[]", _play, _play_fake),
    ):
        own = library.Library("declop::" + schema.partition("(")[0], __file__, 0)
        defined.append((own.define("declop::" + schema, [torch.Tag.cudagraph_unsafe]), own))
        own.implement(keys.DEFAULT, tracing.never_captured(kernel))
        own.implement_fake(shapes)
    defined[0][1].declare_effects()
    return defined


def can_tape(operator: Operator) -> bool:
    return all(c.is_tensor and c.arity is Arity.ONE and not c.structural for c in operator.signature.returns)


def run(operator: Operator, flat: Flat, node: Node) -> Flat:
    signature, tensors = operator.signature, tensors_in(flat)
    written = pick(flat, signature.mutable)
    mutation.refuse_overlap(operator, flat, [True] * len(written), "be differentiated")
    skeleton = map_slots(Ref.to, flat)
    differentiable = set(pick(skeleton, signature.differentiable, Ref))
    pairs = [(r, t) for r, t in zip(tensors_in(skeleton, Ref), tensors) if r in differentiable and t.requires_grad]
    wanted, record = [ref for ref, _ in pairs], Record(operator, skeleton, skeleton, [], [])
    with autograd.modes(False, False):
        _, _, sizes, text = outline.encode(record, (), (), wanted)
        handle, found = _ops()[0][0]([tensor.detach() for tensor in tensors], sizes, text, operator.qualname)
    returns, new = found[: len(signature.returns)], fill(flat, found[len(signature.returns) :], signature.mutable)

    def pull(kept: Sequence[Tensor], grads: Gradients) -> Gradients:
        came, _, sizes, text = outline.encode(record, (), grads, wanted)
        return _ops()[1][0](kept[0], came, sizes, text, operator.qualname) if came else [None] * len(wanted)

    outputs = derived.outputs_of(operator, returns, new)
    if outputs:
        node.tie([tensor for _, tensor in pairs], outputs, [handle], pull, lambda tangents: ())
    mutation.write_back(operator, flat, new, [True] * len(written))
    return list(returns)
