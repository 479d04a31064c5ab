"""Running plain torch code, such as `forward` or `backward`, directly on DTensors.

That avoids gathering them, but DTensor gets some code silently wrong: `.item()` reads one shard as if it were the
whole, and a write through a view may go to a gathered copy. A function mode stops such code, and the caller then runs
it again on whole tensors.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._torch import distributed, keys, memory, tracing
from .._types import tree

_T = TypeVar("_T")

_MEMORY = frozenset(("numpy", "data_ptr", "const_data_ptr", "untyped_storage", "storage", "__array__", "__dlpack__"))
_VALUES = frozenset(("item", "tolist", "is_nonzero", "__bool__", "__float__", "__int__", "__index__", "__complex__"))
_OPERATORS = ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
_WRITES = frozenset(f"__i{name}__" for name in _OPERATORS)


class _ShardSafetyMode(TorchFunctionMode):
    """Raises at an operation that would not mean what it means on whole tensors."""

    def __init__(self) -> None:
        super().__init__()
        self.viewed: dict[int, Tensor] = {}
        self.tripped = False

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        dtensors = [leaf for leaf in tree.leaves([args, kwargs]) if distributed.is_dtensor(leaf)]
        if dtensors and not self._is_safe(getattr(func, "__name__", "").partition(".")[0], args, kwargs, dtensors):
            self.tripped = True
            raise RuntimeError("this code needs whole tensors")
        result = func(*args, **kwargs)
        for made in filter(distributed.is_dtensor, tree.leaves(result) if dtensors else ()):
            if memory.is_view(made):
                self.viewed.update((id(tensor), tensor) for tensor in (made, dtensors[0]))
        return result

    def _is_safe(self, name: str, args: Sequence[Any], kwargs: dict[str, Any], dtensors: Sequence[Any]) -> bool:
        if name in _MEMORY or name == "__setitem__":
            return False
        if name in _VALUES:
            return all(placement.is_replicate() for placement in dtensors[0].placements)
        in_place = name in _WRITES or kwargs.get("inplace") or (name.endswith("_") and not name.endswith("__"))
        written = tree.leaves([args[:1] if in_place and name != "requires_grad_" else (), kwargs.get("out", ())])
        targets = [tensor for tensor in written if tensor is not None]
        are_own = all(distributed.is_dtensor(tensor) and id(tensor) not in self.viewed for tensor in targets)
        return are_own and not any(placement.is_partial() for tensor in targets for placement in tensor.placements)


def without_pointer(tensor: Tensor) -> Tensor:
    """A DTensor has no memory of its own, and compiled extensions would follow its null pointer."""
    if not distributed.is_dtensor(tensor):
        return tensor
    fresh: Tensor = distributed.rewrapped(tensor)
    tracing.forbid_pointer(fresh)
    return fresh


def attempt(code: Callable[[], _T]) -> _T | None:
    """None if the code needs whole tensors. A mistake in it will show again when it gets them."""
    guard = _ShardSafetyMode()
    try:
        with keys.with_autograd(), distributed.plain_as_replicated(), tracing.function_modes_enabled(), guard:
            value = code()
    except Exception:
        return None
    return None if guard.tripped else value
