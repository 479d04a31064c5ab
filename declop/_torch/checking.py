"""Fake tensors, symbolic sizes and dispatch modes, as the checks of an op use them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from . import C, T, keys, tracing

has_storage: Callable[[Tensor], bool] = C._has_storage


@contextlib.contextmanager
def fakes(symbolic: bool = False) -> Iterator[Callable[[Tensor], Tensor]]:
    """Yields the function that makes a fake tensor from a real one. With `symbolic`, each size is a symbol."""
    mode = tracing.new_fake_mode()

    def to_fake(real: Tensor) -> Tensor:
        with T._subclasses.fake_tensor.unset_fake_temporarily():
            fake: Tensor = mode.from_tensor(real.detach(), static_shapes=not symbolic)
        return fake

    # Compilers trace with the Python dispatcher. Without it, C++ kernels such as that of `F.pad` fix symbolic sizes.
    with mode, T._dispatch.python.enable_python_dispatcher() if symbolic else contextlib.nullcontext():
        yield to_fake


def is_pinned(size: object) -> bool:
    """Whether a size is a plain number, or a symbol that has been given one value."""
    return not isinstance(size, torch.SymInt) or bool(size.node.expr.is_number)


class Sizes:
    """Matches the numbers of a fake with real ones. A data-dependent size takes the first value that it meets."""

    def __init__(self) -> None:
        self.known: dict[Any, int] = {}

    def admits(self, promised: Any, actual: Any) -> bool:
        if not isinstance(promised, torch.SymInt | torch.SymFloat | torch.SymBool):
            return bool(promised == actual or (promised != promised and actual != actual))
        node = promised.node
        if node.hint is not None:
            return bool(node.hint == actual)
        if not isinstance(promised, torch.SymInt):
            return True
        expression = node.expr.subs(self.known)
        if expression.is_number:
            return bool(expression == actual)
        if expression.is_symbol:
            self.known[expression] = actual
        bounds = node.shape_env.bound_sympy(node.expr)
        return bool(bounds.lower <= actual <= bounds.upper)

    def show(self, promised: Any) -> str:
        if not isinstance(promised, torch.SymInt):
            return repr(promised)
        node = promised.node
        if node.hint is not None:
            return str(node.hint)
        bounds = node.shape_env.bound_sympy(node.expr)
        upper = "" if "oo" in str(bounds.upper) else f" to {bounds.upper}"
        return f"{node.expr} (data-dependent, from {bounds.lower}{upper})"


class LightMode(tracing.DispatchMode):
    """A dispatch mode that does not import Dynamo, and lets compiled code and higher-order ops run beneath it."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def inside(self, func: Any, tensors: Sequence[Tensor], args: Any, kwargs: dict[str, Any]) -> Any:
        """Run an op's kernel with this mode still on, so that the mode sees what the kernel calls."""
        with self:
            return func.redispatch(keys.key_set(keys.backend_of(tensors)), *args, **kwargs)


def name_of(func: Any) -> str:
    """`aten::empty` for each overload of it. Empty for a higher-order op."""
    return str(func._schema.name) if hasattr(func, "_schema") else ""
