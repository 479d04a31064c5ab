"""Real tensors that code reaches while it runs on fake ones: a global table, or the weights of a module.

A fake mode refuses them. Setting its `allow_non_fake_inputs` would last for the whole compile, hide mistakes in other
people's code, and let some in-place ops change the real tensor. So each is lifted into the graph as a constant, as the
data of `torch.tensor([...])` is. That happens above autograd, which therefore never sees or saves the real tensor.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from . import C, T, guards, keys, tracing, transforms

_READS = {
    getattr(Tensor, name) for name in ("item", "tolist", "numpy", "__bool__", "__int__", "__float__", "__index__")
}
_NO_GRADIENT = "it takes the gradient of a parameter that is not among its arguments"
_TENSOR_PROPERTIES = ("T", "mT", "H", "mH", "real", "imag", "data")


def _is_real(value: Any) -> bool:
    return guards.is_plain(value) and not tracing.has_no_data([value]) and transforms.innermost(value) is value


def _holds_real(values: Any) -> bool:
    return any(_holds_real(value) if isinstance(value, list | tuple) else _is_real(value) for value in values)


class LiftConstants(TorchFunctionMode):
    """`refusal` is raised for what a graph could not repeat. It is None where no graph is written, as in a fake."""

    def __init__(self, refusal: type[Exception] | None) -> None:
        super().__init__()
        self.refusal = refusal
        self.baked_in: dict[int, Tensor] = {}
        """The real tensors whose values a graph now depends on."""
        self._lifted: list[tuple[Tensor, int]] = []
        self._has_parameters = False

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():  # `torch.cond` compiles its branches
            return func(*args, **kwargs)
        if _holds_real([*args, *kwargs.values()]) and tracing.is_faking() and not _reads_metadata(func):
            if func in _READS:
                self.baked_in[id(args[0])] = args[0]
                with tracing.real_tensors():
                    return func(*args, **kwargs)
            self._refuse_if(func is torch.autograd.grad, _NO_GRADIENT)
            args, kwargs = pytree.tree_map_only(_is_real, self._lift, (args, kwargs))
        result = func(*args, **kwargs)
        if self._has_parameters:
            self._refuse_if(func is Tensor.backward or func is torch.autograd.backward, _NO_GRADIENT)
            self._refuse_if(func is torch.autograd.grad and any(grad is None for grad in result), _NO_GRADIENT)
        return result

    def _lift(self, real: Tensor) -> Tensor:
        if self.refusal:
            self.baked_in[id(real)] = real
        with tracing.real_tensors():
            data = real.data
            self._has_parameters |= real.requires_grad
        with transforms.suspended(), keys.below_in_place():
            lifted: Tensor = torch.ops.aten.lift_fresh.default(data)
        self._lifted.append((lifted, tracing.version_of(lifted)))
        return lifted

    def _refuse_if(self, condition: bool, reason: str) -> None:
        if condition and self.refusal:
            raise self.refusal(reason)

    def has_written(self) -> bool:
        # If dispatch modes are off, a lifted tensor is still real, and this mode would lift it again without end.
        with C.DisableTorchFunction():
            return any(tracing.version_of(lifted) != version for lifted, version in self._lifted)

    def check_writes(self) -> None:
        """A graph would write only to its own copy."""
        self._refuse_if(self.has_written(), "it writes to a tensor that is not among its arguments")


@contextlib.contextmanager
def lifting(refusal: type[Exception] | None) -> Iterator[LiftConstants]:
    """The fake mode also accepts, during the block alone, the real tensors that are not lifted: those of a subclass."""
    state, mode = T._subclasses.fake_tensor.fake_tensor_tls, LiftConstants(refusal)
    before, state.allow_non_fake_inputs_override = state.allow_non_fake_inputs_override, True
    try:
        with tracing.function_modes_enabled(), mode:
            yield mode
        mode.check_writes()
    finally:
        state.allow_non_fake_inputs_override = before


def _reads_metadata(func: Any) -> bool:
    """Whether this reads a property such as `shape`."""
    is_property = getattr(func, "__name__", "") == "__get__"
    return is_property and getattr(func.__self__, "__name__", "") not in _TENSOR_PROPERTIES
