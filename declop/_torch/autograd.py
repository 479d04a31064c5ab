"""Autograd's modes, nodes and dual tensors."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd import forward_ad

from . import C, T, transforms

set_grad_enabled: Callable[[bool], None] = C._set_grad_enabled
is_forward_enabled: Callable[[], bool] = C._is_fwd_grad_enabled
set_forward_enabled: Callable[[bool], None] = C._set_fwd_grad_enabled
bump_versions: Callable[[Sequence[Tensor]], None] = C._increment_version
saved_tensor_hooks: Callable[[bool], Any] = C._autograd._top_saved_tensors_default_hooks
"""Given True, the innermost pair of hooks, or None."""

_raw_apply = vars(C._FunctionBase)["apply"]


class modes:
    """Set reverse and forward mode for a block."""

    __slots__ = ("before", "wanted")

    def __init__(self, reverse: bool, forward: bool) -> None:
        self.wanted = reverse, forward

    def __enter__(self) -> None:
        self.before = torch.is_grad_enabled(), is_forward_enabled()
        set_grad_enabled(self.wanted[0])
        set_forward_enabled(self.wanted[1])

    def __exit__(self, *error: object) -> None:
        set_grad_enabled(self.before[0])
        set_forward_enabled(self.before[1])


def node(name: str, prepare: Callable[[Any], None], **methods: Callable[..., Any]) -> Callable[..., Any]:
    """The `apply` of a new autograd Function, which acts on one level and knows nothing of `torch.func`.

    Compiled autograd calls `prepare` with each node that it meets, before Dynamo sees that node.
    """

    def key(ctx: Any) -> object:
        prepare(ctx)
        return T.autograd.Function._compiled_autograd_key(ctx)

    body = {word: staticmethod(value) for word, value in {**methods, "_compiled_autograd_key": key}.items()}
    function = type(name, (T.autograd.function._SingleLevelFunction,), body)
    apply: Callable[..., Any] = _raw_apply.__get__(None, function)
    return apply


@contextlib.contextmanager
def nodes_allowed() -> Iterator[None]:
    """Let a node be applied while a `torch.func` transform is active."""
    before = C._functorch.get_single_level_autograd_function_allowed()
    C._functorch.set_single_level_autograd_function_allowed(True)
    try:
        yield
    finally:
        C._functorch.set_single_level_autograd_function_allowed(before)


def gradients(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], grads: Sequence[Tensor | None], retain: bool = False
) -> Sequence[Tensor | None]:
    """`torch.autograd.grad`, whose own check of the gradients would load sympy.

    It follows grad mode, and leaves out each output that is a constant or has None for a gradient.
    """
    pairs = [(output, grad) for output, grad in zip(outputs, grads) if grad is not None and output.requires_grad]
    if not pairs:
        return [None] * len(inputs)
    again = torch.is_grad_enabled()
    found: Sequence[Tensor | None] = T.autograd.graph._engine_run_backward(
        *zip(*pairs), again or retain, again, tuple(inputs), True, accumulate_grad=False
    )
    return found


def leaves_behind(outputs: Iterable[Tensor], inputs: Iterable[Tensor]) -> list[Tensor]:
    """The leaves to which autograd leads from the outputs, other than by way of the inputs."""
    given = {id(tensor): tensor for tensor in inputs}
    seen, pending, found = {None, *_nodes(given.values())}, _nodes(outputs), []
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            if hasattr(node, "variable") and id(node.variable) not in given:  # A leaf may be a view.
                found.append(node.variable)
            pending += [following for following, _ in node.next_functions]
    return found


def _nodes(tensors: Iterable[Tensor]) -> list[Any]:
    """Where their gradients go. A view that was made without grad mode says that it needs one, but leads nowhere."""
    tracked = (tensor for tensor in tensors if tensor.requires_grad)
    return [
        t.grad_fn or torch.autograd.graph.get_gradient_edge(t).node for t in tracked if t.grad_fn or not t._is_view()
    ]


def refresh_view(tensor: Tensor) -> None:
    """A view whose base has been given a history since takes itself for a leaf until an op reads it, and so do its
    tangents."""
    if transforms.active() or in_dual_level():
        if tensor.layout is torch.strided and not tensor.is_nested:
            tensor.view_as(tensor)
    else:
        _ = tensor.grad_fn


def is_view_of_computed(view: Tensor) -> bool:
    """Whether autograd has recorded how its base was made, and lets callers write to the view."""
    if view._base is None or view._base.grad_fn is None or view.layout is not torch.strided or view.is_nested:
        return False
    return 0 not in view.stride() and C._autograd._get_creation_meta(view) == C._autograd.CreationMeta.DEFAULT


def is_tracked(tensor: Tensor) -> bool:
    """Whether any level of autograd follows this tensor, in either mode."""
    *wrappers, inner = transforms.layers(tensor)
    layers = [*(w for w in wrappers if not (transforms.is_batched(w) or T._is_functional_tensor(w))), inner]
    return any(layer.requires_grad for layer in layers) or has_any_tangent(layers[0])


@contextlib.contextmanager
def without_saved_tensor_hooks() -> Iterator[None]:
    """For a graph that is used at once. A checkpoint would recompute its region for it, and `torch.func` refuses."""
    hooks = []
    while (top := saved_tensor_hooks(True)) is not None:
        hooks.append(top)
        C._autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for pack, unpack in reversed(hooks):
            C._autograd._push_saved_tensors_default_hooks(pack, unpack)


def unseen_by_modes() -> contextlib.AbstractContextManager[object]:
    """For declop's own checks. A selective checkpoint expects the same ops in both passes, and a FLOP counter only the
    user's."""
    block: contextlib.AbstractContextManager[object] = T.utils._python_dispatch._disable_current_modes()
    return block


def stops_recomputation(error: BaseException) -> bool:
    """A checkpoint raises this once it has all that it needs. No `except` may swallow it."""
    return type(error).__name__ == "_StopRecomputationError"


def profiled(name: str) -> contextlib.AbstractContextManager[object]:
    """Show a block in the profiler, as the dispatcher would. Unlike `record_function`, this enters no graph."""
    block: contextlib.AbstractContextManager[object] = C._profiler._RecordFunctionFast(name)
    return block


def may_be_replaying() -> bool:
    """Whether a backward pass is running code with no saved-tensor hooks, as it does for a reentrant checkpoint."""
    return C._current_graph_task_id() != -1 and saved_tensor_hooks(True) is None


def is_recomputing() -> bool:
    """Whether a checkpoint that is not reentrant is running its function again, for the tensors that it saves."""
    hooks = saved_tensor_hooks(True)
    return hooks is not None and getattr(hooks[0], "__qualname__", "").startswith("_recomputation_hook.")


def in_dual_level() -> bool:
    return forward_ad._current_level >= 0


def unpack_dual(tensor: Tensor) -> tuple[Tensor, Tensor | None]:
    """The primal and the tangent. Unlike torch's public function, this sees the tangent in compiled code too."""
    is_inference = tensor.is_inference() or torch.is_inference_mode_enabled()
    if tensor.layout is not torch.strided or tensor.is_nested or not is_inexact(tensor) or is_inference:
        return tensor, None
    if C._dispatch_tls_is_dispatch_key_excluded(C.DispatchKey.AutogradFunctionality) and not transforms.active():
        return tensor, None  # beneath autograd, where torch would fail an assertion
    primal, tangent = T._unpack_dual(tensor, 0)
    return (tensor, None) if tangent is None else (primal, tangent)


def has_tangent(tensor: Tensor) -> bool:
    """At the innermost level only. A transform hides the tangents of those around it."""
    return unpack_dual(tensor)[1] is not None


def has_any_tangent(tensor: Tensor) -> bool:
    return bool(tangents_of(tensor))


def tangents_of(tensor: Tensor) -> list[Tensor]:
    """Its tangent at each level of autograd that gives it one, from the innermost outwards."""
    level = transforms.TransformLevel() if transforms.active() else None
    tangent = unpack_dual(tensor)[1] if level is None or level.kind in ("Grad", "Jvp") else None
    found = [] if tangent is None else [tangent]
    if level is None or not (in_dual_level() or "Jvp" in transforms.kinds()):
        return found
    inner = level.unbatch(tensor)[0] if level.kind == "Vmap" else level.unwrap(tensor)
    with level.lowered():
        return found + tangents_of(inner)


class _Typed(Protocol):
    @property
    def dtype(self) -> torch.dtype: ...


def is_inexact(tensor: _Typed) -> bool:
    dtype = tensor.dtype
    return dtype.is_floating_point or dtype.is_complex
