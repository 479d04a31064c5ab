"""Triton kernels, as `torch.library.wrap_triton` launches them and as graphs hold them. This imports no Triton."""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

from torch import Tensor
from torch.utils import _pytree

from . import guards, tracing, transforms

_AUTOTUNE_SETTINGS = ("keys", "key_idx", "reset_to_zero", "reset_idx", "restore_value", "restore_idx")


def is_in_eager_method(frame: FrameType | None) -> bool:
    """Whether an op's method is running on plain tensors, with no mode or transform that could record a launch.

    A flag around each kernel would slow down all the ops that use no Triton, so this looks at the Python stack instead.
    A method is called either by generated code, which takes only plain tensors, or by `Operator.call_method`.
    """
    if tracing.dispatch_modes() or transforms.active():
        return False
    while frame is not None:
        code = frame.f_code
        if code.co_filename.startswith("<declop"):
            return True
        if code.co_name == "call_method" and frame.f_globals.get("__name__") == "declop._dispatch.operator":
            return _are_plain([*frame.f_locals["args"], *frame.f_locals["kwargs"].values()])
        frame = frame.f_back
    return False


def _are_plain(values: list[Any]) -> bool:
    others = [value for value in values if not guards.is_plain(value)]
    leaves = _pytree.tree_leaves(others) if others else ()
    return all(guards.is_plain(leaf) for leaf in leaves if isinstance(leaf, Tensor))


def autotune_settings(node: Any) -> list[str]:
    """What Inductor's key leaves out of a node that launches an autotuned kernel, although its code depends on it."""
    wrapping: Any = sys.modules.get("torch._higher_order_ops.triton_kernel_wrap")
    if wrapping is None or "kernel_idx" not in node.kwargs:
        return []
    kernel = wrapping.kernel_side_table.get_kernel(node.kwargs["kernel_idx"])
    return [f"{name}={getattr(kernel, name)}" for name in _AUTOTUNE_SETTINGS if getattr(kernel, name, None)]
