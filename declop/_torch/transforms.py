"""The stack of `torch.func` transforms, and the older vmap behind `is_grads_batched`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._functorch import vmap
from torch._functorch.pyfunctorch import coerce_cinterpreter, temporarily_clear_interpreter_stack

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


class _Lowered:
    def __init__(self, popped: contextlib.AbstractContextManager[object]) -> None:
        self.popped = popped

    def __enter__(self) -> None:
        self.popped.__enter__()
        self.keys = keys.with_autograd(*_BETWEEN)
        self.keys.__enter__()

    def __exit__(self, *error: Any) -> None:
        self.keys.__exit__(None, None, None)
        self.popped.__exit__(None, None, None)


class TransformLevel:
    """The innermost transform. `kind` is "Grad", "Jvp", "Vmap" or "Functionalize"."""

    def __init__(self) -> None:
        top = _F.peek_interpreter_stack()
        self._interpreter: Any = coerce_cinterpreter(top)
        self.kind: str = _KINDS[int(top.key())]
        self._number: int = top.level()

    def lowered(self) -> _Lowered:
        """Run a block as the code around this transform would run."""
        return _Lowered(self._interpreter.lower())

    def lift(self, tensor: Tensor) -> Tensor:
        """Make a tensor from outside the transform belong to it."""
        tensor = unwrap_if_dead(tensor)
        if self.owns(tensor):
            return tensor
        lifted: Tensor = self.wrap(tensor) if self.kind == "Functionalize" else self._interpreter._cptr.lift(tensor)
        return lifted

    def unwrap(self, tensor: Tensor) -> Tensor:
        inner: Tensor = tensor
        if self.kind != "Functionalize":
            inner = _F._unwrap_for_grad(tensor, self._number)
        elif T._is_functional_tensor(tensor) and _F.maybe_get_level(tensor) == self._number:
            T._sync(tensor)
            inner = _F._unwrap_functional_tensor(tensor, self._interpreter.functionalize_add_back_views())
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
        size: int = self._interpreter.batch_size()
        return size

    @property
    def randomness(self) -> str:
        return str(self._interpreter.randomness())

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


def innermost(tensor: Tensor) -> Tensor:
    return layers(tensor)[-1]


def is_functionalized(tensor: Tensor) -> bool:
    """Such a wrapper has no memory of its own, but hands NumPy a null pointer all the same."""
    return any(map(T._is_functional_tensor, layers(tensor)))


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
