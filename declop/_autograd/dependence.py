"""Finding out whether some tensors go into the results of code, backward passes included, with no look at any value."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._dispatch import registry
from .._dispatch.escape_detection import ESCAPES
from .._dispatch.operator import Operator
from .._torch import memory, tracing, transforms
from .._types import tree


def _memory_of(tensor: Tensor) -> int:
    inner = transforms.innermost(tensor)
    return memory.storage_identity(inner) or id(inner)


class Dependence:
    def __init__(self, sources: Iterable[Tensor], read_by: Callable[[Operator, Sequence[Any]], list[Any]]) -> None:
        """No mode sees inside another op, so `read_by` says what one may read besides its arguments."""
        self.read_by = read_by
        self._marked = {_memory_of(source): (source, source) for source in sources}
        """Each tensor that depends on a source, and that source. Holding it keeps its memory from being reused."""
        self._escaped: list[Tensor] = []

    def following(self) -> contextlib.AbstractContextManager[None]:
        return self._modes() if self._marked else contextlib.nullcontext()

    @contextlib.contextmanager
    def _modes(self) -> Iterator[None]:
        with tracing.function_modes_enabled(), _EscapeWatcher(self), _OpWatcher(self):
            yield

    def note(self, inputs: object, outputs: Iterable[object]) -> None:
        if sources := self._sources_of(inputs):
            for output in outputs:
                if isinstance(output, Tensor):
                    self._marked[_memory_of(output)] = output, sources[0]
                elif output is not None:
                    self._escaped.append(sources[0])

    def _sources_of(self, values: object) -> list[Tensor]:
        keys = (_memory_of(leaf) for leaf in tree.leaves(values) if isinstance(leaf, Tensor))
        return [self._marked[key][1] for key in keys if key in self._marked]

    def sources_behind(self, results: object) -> list[Tensor]:
        """A value that went to Python, as through `.item()`, may have gone into anything."""
        return self._sources_of(results) + self._escaped if self._marked else []


class _OpWatcher(tracing.DispatchMode):
    supports_higher_order_operators = True

    def __init__(self, dependence: Dependence) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.dependence = dependence

    def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name, inputs = func.name(), tree.leaves((args, kwargs))
        if operator := registry.current(name):
            inputs += [value for value in self.dependence.read_by(operator, inputs) if issubclass(type(value), Tensor)]
        takes_only_shape = name.startswith("aten::") and (name.startswith("aten::new_") or "_like" in name)
        if not takes_only_shape:
            self.dependence.note(inputs, tree.leaves(result))
        return result


class _EscapeWatcher(TorchFunctionMode):
    """`.tolist()` and NumPy do not go through the dispatcher."""

    def __init__(self, dependence: Dependence) -> None:
        super().__init__()
        self.dependence = dependence

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in ESCAPES:
            self.dependence.note(args[0], [result])
        return result
