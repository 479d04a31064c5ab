"""The ops in the namespace `declop`, which graphs hold in place of work that cannot be traced.

A graph may come from a file or a compiler's cache, so they are defined with the first op, and their names and schemas
never change. Each loads the code that it runs only when it is called.

- `derived_backward` and `opaque_backward` run a derived or a written backward pass that cannot be traced.
- `taped` is one run of `forward` under autograd, for an op with effects or an untraceable one with `recompute=False`.
  It copies its arguments and results.
- `carried` is a call whose results a compiler cannot take, or whose arguments overlap.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._dispatch import registry
from .._dispatch.operator import Operator
from .._errors import DeclopError, MissingRuleError
from .._torch import keys, library, patches, tracing, transforms
from .._types import kept_objects

_CALL = "SymInt[] sizes, str outline, str op"


def _operator(qualname: str, tensors: Sequence[Tensor]) -> Operator:
    found: Any = registry.registrations.get(qualname)
    if found is None:
        raise DeclopError(f"This graph differentiates {qualname}, which is not defined. Import its module first.")
    operator: Operator = found.operator
    if operator.definition.identity.existing:
        return found.differentiator(keys.backend_of(tensors), False) or operator
    return operator


def _missing_rule(grad: Tensor, message: str, *, is_fake: bool) -> Tensor:
    if not (is_fake or grad.is_meta):
        from .._dispatch import synchronization

        synchronization.raise_if(None, grad.any(), MissingRuleError(message))
    return torch.zeros((), device=grad.device)


def _derived_backward(
    grads: list[Tensor], saved: list[Tensor], sizes: list[int], text: str, op: str, *, is_fake: bool
) -> list[Tensor]:
    from .._autograd import deferred, serialized_backward

    run = serialized_backward.fake_grads if is_fake else deferred.run_derived_backward
    return run(_operator(op, grads), grads, saved, sizes, text)


def _opaque_backward(
    grads: list[Tensor], saved: list[Tensor], sizes: list[int], text: str, op: str, *, is_fake: bool
) -> list[Tensor]:
    from .._autograd import opaque_backward, serialized_backward

    run = serialized_backward.fake_grads if is_fake else opaque_backward.run
    return run(_operator(op, grads), grads, saved, sizes, text)


def _taped(tensors: list[Tensor], sizes: list[int], text: str, op: str, *, is_fake: bool) -> Any:
    from .._autograd import effects_tape

    if is_fake:
        patches.keep_out_of_cuda_graphs(torch.ops.declop.taped.default)
    run = effects_tape.fake_forward if is_fake else effects_tape.run_forward
    return run(_operator(op, tensors), tensors, sizes, text)


def _taped_backward(
    handle: Tensor, grads: list[Tensor], sizes: list[int], text: str, op: str, *, is_fake: bool
) -> list[Tensor]:
    from .._autograd import effects_tape, serialized_backward

    run = serialized_backward.fake_grads if is_fake else effects_tape.run_backward
    return run(_operator(op, grads), grads, [handle], sizes, text)


def _carried(tensors: list[Tensor], sizes: list[int], call: str, *, is_fake: bool) -> list[Tensor]:
    from .._compile import nontensor_outputs

    return (nontensor_outputs.fake if is_fake else nontensor_outputs.run)(tensors, sizes or [], call)


def _copy(tensor: Tensor, *waited_for: object, is_fake: bool) -> Tensor:
    return tensor.clone()


def _nothing(tensor: Tensor, *, is_fake: bool) -> None:
    pass


def _stack_handles(handles: list[Tensor], *, is_fake: bool) -> Tensor:
    return torch.stack(handles) if is_fake else kept_objects.stack(handles)


def _stack_batched_handles(key_set: keys.KeySet, handles: list[Tensor]) -> Tensor:
    from .._transforms import vmap

    return vmap.stack_batched_handles(handles)


@tracing.skip_dynamo
def _loop_over_backward(make_level: Callable[[], Any], key_set: keys.KeySet, *args: Any) -> list[Tensor]:
    from .._transforms import vmap

    return vmap.loop_over_backward(make_level(), *args)


@tracing.skip_dynamo
def _backward_at_transforms(torch_kernel: library.Handler, key_set: keys.KeySet, *args: Any) -> Any:
    """Under `functionalize`, wrap the results here: torch's fallback does not set the level of tensors in a list."""
    level = transforms.TransformLevel()
    if level.kind != "Functionalize":
        return torch_kernel(key_set, *args)
    grads, saved = (list(map(level.unwrap, tensors)) for tensors in args[:2])
    with level.lowered():
        found = torch.ops.declop.opaque_backward.default(grads, saved, *args[2:])
    return list(map(level.wrap, found))


def _define(schema: str, function: Callable[..., Any], *tags: torch.Tag) -> library.Library:
    """With no tags, the op stays out of CUDA graphs, since it runs the author's Python."""
    own = library.Library("declop::" + schema.partition("(")[0], __file__, 0)
    own.define("declop::" + schema, tags or [torch.Tag.cudagraph_unsafe])
    own.implement(keys.DEFAULT, tracing.skip_dynamo(lambda _, *args: function(*args, is_fake=False)))
    own.implement_fake(tracing.skip_dynamo(lambda *args: function(*args, is_fake=True)))
    return own


@functools.cache
def define() -> list[library.Library]:
    """The cache keeps the libraries alive, and with them the ops."""
    patches.launch_triton_directly()
    taped = _define(f"taped(Tensor[] tensors, {_CALL}) -> (Tensor, Tensor[])", _taped)
    taped.declare_effects()
    in_order = _define("in_order(Tensor tensor, Tensor[] after) -> Tensor", _copy, torch.Tag.needs_exact_strides)
    in_order.declare_effects()
    carried = "carried(Tensor[] tensors, SymInt[] sizes, str call) -> Tensor[]"
    stack_handles = _define("stack_handles(Tensor[] handles) -> Tensor", _stack_handles)
    stack_handles.implement("FuncTorchBatched", tracing.skip_dynamo(_stack_batched_handles))
    opaque = _define(f"opaque_backward(Tensor[] grads, Tensor[] saved, {_CALL}) -> Tensor[]", _opaque_backward)
    for key, level in (("FuncTorchBatched", transforms.TransformLevel), ("Batched", transforms.LegacyVmapLevel)):
        opaque.implement(key, functools.partial(_loop_over_backward, level))
    torch_kernel = library.current_handler("declop::opaque_backward", keys.TRANSFORMS)
    opaque.implement(keys.TRANSFORMS, functools.partial(_backward_at_transforms, torch_kernel))
    return [
        _define("missing_rule(Tensor grad, str message) -> Tensor", _missing_rule, torch.Tag.needs_exact_strides),
        _define(f"derived_backward(Tensor[] grads, Tensor[] saved, {_CALL}) -> Tensor[]", _derived_backward),
        opaque,
        taped,
        _define(f"taped_backward(Tensor handle, Tensor[] grads, {_CALL}) -> Tensor[]", _taped_backward),
        _define(carried, _carried, torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag),
        _define("snapshot(Tensor(a!) tensor) -> Tensor", _copy, torch.Tag.needs_exact_strides),
        _define("hide_origin(Tensor(a!) tensor) -> ()", _nothing, torch.Tag.needs_exact_strides),
        in_order,
        stack_handles,
    ]
