"""The quickest ways to learn that nothing watches a call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.autograd import forward_ad, profiler
from torch.utils._device import DeviceContext

from . import C, for_speed, keys

_TensorGuards = for_speed("_C._dynamo.guards.TensorGuards")
for_speed("autograd.profiler._is_profiler_enabled")

NAMES: dict[str, object] = {
    "_d_function_mode": C._is_torch_function_mode_enabled,
    "_d_dispatch_modes": C._len_torch_dispatch_stack,
    "_d_profiler": profiler,
    "_d_forward_ad": forward_ad,
}

WATCHED_APART_FROM_DISPATCH_MODES = (
    "_d_function_mode() or _d_profiler._is_profiler_enabled or _d_forward_ad._current_level >= 0"
)
WATCHED_TEST = f"_d_dispatch_modes() or {WATCHED_APART_FROM_DISPATCH_MODES}"
"""As source, over `NAMES`: something is active that a `tensor_guard` may not see.

It overlooks torch's own dispatch modes, those that ignore compiled code, and any that another thread has entered.
"""


def is_watched() -> bool:
    is_profiled = getattr(profiler, "_is_profiler_enabled", True)
    has_mode = C._is_torch_function_mode_enabled() or C._len_torch_dispatch_stack()
    return bool(has_mode or is_profiled or forward_ad._current_level >= 0)


push_function_mode, pop_function_mode = C._push_on_torch_function_stack, C._pop_torch_function_stack


def function_modes_can_act() -> bool:
    return not C._is_torch_function_all_disabled()


def pop_default_device() -> object:
    """If the only `__torch_function__` mode is that of a default device, take it off the stack and return it.

    All that it does with a call of an op is to set itself aside meanwhile.
    """
    if C._len_torch_function_stack() != 1:
        return None
    mode = pop_function_mode()
    if type(mode) is DeviceContext:
        return mode
    push_function_mode(mode)
    return None


def is_plain(tensor: object) -> bool:
    return type(tensor) is Tensor or type(tensor) is torch.nn.Parameter


def are_plain(tensors: Sequence[Tensor]) -> bool:
    """Whether a call with these tensors would meet nothing but autograd and autocast on the way to its kernel."""
    return all(map(is_plain, tensors)) and keys.plain_backend(keys.of_call(tensors)) is not None


def never(*tensors: object) -> bool:
    """A guard that fails for all tensors."""
    return False


def tensor_guard(tensors: Sequence[Tensor], with_sizes: bool = False) -> Callable[..., bool]:
    """A test that as many distinct tensors agree with these in type, dtype, rank, `requires_grad` and dispatch keys.

    It takes the thread's own keys into account, and keeps no tensor alive.
    """
    free = [[None] * tensor.dim() for tensor in tensors]
    sizes = [list(tensor.shape) for tensor in tensors] if with_sizes else free
    return layout_guard(tensors, sizes, free)


def layout_guard(
    tensors: Sequence[Tensor], sizes: Sequence[Sequence[int | None]], strides: Sequence[Sequence[int | None]]
) -> Callable[..., bool]:
    """A `tensor_guard` that also requires these sizes and strides, except where they are None."""
    check: Callable[..., bool] = _TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
    return check


def thread_guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A `tensor_guard` for a call that passes no autograd key. It also tells inference mode from the inside of a
    kernel, and both from that of a mode, by the keys that the thread adds to one more tensor, or takes from it."""
    return functools.partial(tensor_guard([_witness(), *tensors]), _witness())


@functools.cache
def _witness() -> Tensor:
    with torch.inference_mode():
        return torch.empty(0, dtype=torch.complex64, device="cpu").conj()


def can_guard(tensors: Sequence[Tensor]) -> bool:
    """A guard fails on a tensor that is passed twice, and cannot describe every layout."""
    is_dense = all(tensor.layout is torch.strided and not tensor.is_nested for tensor in tensors)
    return is_dense and len(set(map(id, tensors))) == len(tensors)


class PlainTensorTest:
    """`are_plain` and not `is_watched`, for one place in the code. It remembers the first tensors that passed."""

    def __init__(self) -> None:
        self.known: tuple[int, Callable[..., bool]] = -1, bool

    def holds(self, *tensors: Tensor | None) -> bool:
        if is_watched():
            return False
        count, guard = self.known
        if count == len(tensors) and guard(*tensors):
            return True
        present = [tensor for tensor in tensors if tensor is not None]
        if not are_plain(present):
            return False
        if count < 0 and can_guard(present):
            self.known = len(present), tensor_guard(present)
        return True
