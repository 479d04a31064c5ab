"""The stack of `torch.func` transforms, and the older vmap behind `is_grads_batched`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._functorch import vmap
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

from . import C, T, keys

_F = C._functorch

active: Callable[[], bool] = C._are_functorch_transforms_active
unwrap_if_dead: Callable[[Tensor], Tensor] = _F.unwrap_if_dead
is_batched: Callable[[Tensor], bool] = _F.is_batchedtensor
is_legacy_batched: Callable[[Tensor], bool] = _F.is_legacy_batchedtensor

_KINDS = {int(kind): name for name, kind in _F.TransformType.__members__.items()}
"""Asking such an enum for its name searches all its members."""


_BETWEEN = (*keys.LAZY_VIEWS, *keys.OF_TRANSFORMS, "Functionalize", "Tracer", "PythonTLSSnapshot")
"""On its way to a level's kernel, the dispatcher has turned off these keys, which lie between the transforms'."""


_INTERPRETERS = {name: getattr(_F, f"C{name}InterpreterPtr") for name in ("Grad", "Jvp", "Vmap", "Functionalize")}


class _Lowered:
    """Takes the innermost transform off the stack. Its mode of autograd goes off if it was off outside."""

    def __init__(self, kind: str, interpreter: Any) -> None:
        self.is_reverse_off = kind == "Grad" and not interpreter.prevGradMode() and torch.is_grad_enabled()
        self.is_forward_off = kind == "Jvp" and not interpreter.prevFwdGradMode() and C._is_fwd_grad_enabled()

    def _switch_autograd(self, is_on: bool) -> None:
        if self.is_reverse_off:
            C._set_grad_enabled(is_on)
        if self.is_forward_off:
            C._set_fwd_grad_enabled(is_on)

    def __enter__(self) -> None:
        self._switch_autograd(False)
        self.layer = _F.pop_dynamic_layer_stack()
        self.keys = keys.with_autograd(*_BETWEEN)
        self.keys.__enter__()

    def __exit__(self, *error: Any) -> None:
        self.keys.__exit__(None, None, None)
        _F.push_dynamic_layer_stack(self.layer)
        self._switch_autograd(True)


class TransformLevel:
    """The innermost transform. `kind` is "Grad", "Jvp", "Vmap" or "Functionalize"."""

    def __init__(self) -> None:
        self._top = top = _F.peek_interpreter_stack()  # the interpreter below points into it
        self.kind: str = _KINDS[int(top.key())]
        self._interpreter: Any = _INTERPRETERS[self.kind](top)
        self._number: int = top.level()

    def lowered(self) -> _Lowered:
        """Run a block as the code around this transform would run."""
        return _Lowered(self.kind, self._interpreter)

    def lift(self, tensor: Tensor) -> Tensor:
        """Make a tensor from outside the transform belong to it."""
        tensor = unwrap_if_dead(tensor)
        if self.owns(tensor):
            return tensor
        lifted: Tensor = self.wrap(tensor) if self.kind == "Functionalize" else self._interpreter.lift(tensor)
        return lifted

    def unwrap(self, tensor: Tensor) -> Tensor:
        inner: Tensor = tensor
        if self.kind != "Functionalize":
            inner = _F._unwrap_for_grad(tensor, self._number)
        elif T._is_functional_tensor(tensor) and _F.maybe_get_level(tensor) == self._number:
            T._sync(tensor)
            inner = _F._unwrap_functional_tensor(tensor, self._interpreter.functionalizeAddBackViews())
        return inner

    def wrap(self, tensor: Tensor) -> Tensor:
        wrap = _F._wrap_functional_tensor if self.kind == "Functionalize" else _F._wrap_for_grad
        wrapped: Tensor = wrap(tensor, self._number)
        return wrapped

    def replace(self, tensor: Tensor, value: Tensor) -> None:
        """Write to a tensor under `functionalize`. `copy_` would become an op that has no derivative."""
        T._functionalize_replace(tensor, self.unwrap(value))
        T._functionalize_commit_update(tensor)
        T._functionalize_sync(tensor)

    def owns(self, tensor: Tensor) -> bool:
        return bool(_F.maybe_get_level(tensor) == self._number)

    @property
    def batch_size(self) -> int:
        size: int = self._interpreter.batchSize()
        return size

    @property
    def randomness(self) -> str:
        return str(self._interpreter.randomness().name).lower()

    def unbatch(self, tensor: Tensor) -> tuple[Tensor, int | None]:
        """The tensor inside, and its batch dimension if it has one at this level."""
        inner, dim = _F._unwrap_batched(unwrap_if_dead(tensor), self._number)
        return inner, dim

    def batch(self, tensor: Tensor) -> Tensor:
        batched: Tensor = _F._add_batch_dim(tensor, 0, self._number)
        return batched


@contextlib.contextmanager
def entering_vmap(size: int, randomness: str = "error") -> Iterator[TransformLevel]:
    """Run a block under one more `vmap`. Unlike `torch.vmap`, this lets a result stay unbatched."""
    vmap.lazy_load_decompositions()  # type: ignore[no-untyped-call,attr-defined,unused-ignore]
    with vmap.vmap_increment_nesting(size, randomness):
        yield TransformLevel()


def kinds() -> list[str]:
    """The active transforms, outermost first."""
    return [_KINDS[int(interpreter.key())] for interpreter in _F.get_interpreter_stack() or ()]


def layers(tensor: Tensor) -> list[Tensor]:
    """The tensor as each transform sees it, from the innermost transform to none."""
    found = [tensor]
    while _F.is_functorch_wrapped_tensor(found[-1]):
        found.append(_F.get_unwrapped(found[-1]))
    return found


is_tracking: Callable[[Tensor], bool] = _F.is_gradtrackingtensor
"""Whether this is the wrapper of `grad` or `jvp`, which holds a tensor with the same values."""


def innermost(tensor: Tensor) -> Tensor:
    return layers(tensor)[-1]


def is_functionalized(tensor: Tensor) -> bool:
    """Such a wrapper has no memory of its own, but hands NumPy a null pointer all the same."""
    return any(map(T._is_functional_tensor, layers(tensor)))


def batch_levels(tensor: Tensor) -> set[int]:
    """The number of each `vmap` in which the tensor is batched."""
    return {_F.maybe_get_level(layer) for layer in layers(tensor) if is_batched(layer)}


def freeze(tensor: Tensor) -> None:
    """Make `functionalize` refuse any write to this tensor, or to another in its storage."""
    for layer in filter(T._is_functional_tensor, layers(tensor)):
        T._freeze_functional_tensor(layer)


def first_sample(tensor: Tensor) -> Tensor:
    """The tensor inside all wrappers; and of each batch, the first. Call this with the transforms `cleared`."""
    wrappers = layers(tensor)
    for wrapper in wrappers[:-1]:
        if T._is_functional_tensor(wrapper):
            T._sync(wrapper)
    sample = innermost(tensor)
    for wrapper in wrappers[-2::-1]:
        if is_batched(wrapper):
            dim = _F.maybe_get_bdim(wrapper)
            sample = sample.select(dim, 0) if sample.shape[dim] else sample.sum(dim, dtype=sample.dtype)
    return sample


@contextlib.contextmanager
def cleared() -> Iterator[None]:
    """Run a block as if no transform were active."""
    with temporarily_clear_interpreter_stack(), keys.as_kernel():
        yield


suspended: Callable[[], contextlib.AbstractContextManager[object]] = C._DisableFuncTorch


class LegacyVmapLevel:
    """The innermost level of the older vmap."""

    def __init__(self) -> None:
        C._vmapmode_increment_nesting()
        self._number = max(C._vmapmode_decrement_nesting(), 1)

    def unbatch(self, tensor: Tensor) -> tuple[Tensor, int | None]:
        if not _F.is_legacy_batchedtensor(tensor):
            return tensor, None
        return T._remove_batch_dim(tensor, self._number, 1, 0), 0

    def batch(self, tensor: Tensor) -> Tensor:
        return torch._add_batch_dim(tensor, 0, self._number)
