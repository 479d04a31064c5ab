"""declop for a documentation build in which torch is a mock, as under Sphinx's `autodoc_mock_imports = ["torch"]`.

No op can be defined without torch, but a library of ops must still import, and show its classes. So `Op` is here a
plain base class that only makes fields and signatures. The markers and the errors work as ever, and every other
name is a mock of the same sort as torch.
"""

from __future__ import annotations

import abc
import importlib.abc
import importlib.machinery
import inspect
import sys
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Annotated, Any

import torch

from .. import _errors, _markers
from .._fields import make_fields
from . import signatures


class _DocumentedMeta(abc.ABCMeta):
    def __new__(mcs, name: str, bases: tuple[type, ...], body: dict[str, Any], /, **keywords: object) -> type:
        cls: Any = super().__new__(mcs, name, bases, body)
        make_fields(cls)
        init, call, apply = _inert(cls, "__init__"), _inert(cls, "__call__"), _inert(cls, "apply")
        forward = getattr(cls, "forward", None)
        signatures.describe(cls, forward if inspect.isfunction(forward) else None, init, call, apply)
        cls.__init__, cls.__call__, cls._declop_apply = init, call, apply
        return cls  # type: ignore[no-any-return]

    @property
    def apply(cls: Any) -> Any:
        return cls._declop_apply

    @property
    def __signature__(cls) -> inspect.Signature:
        return inspect.Signature(signatures.of_fields(cls))


def _inert(cls: type, name: str) -> Callable[..., object]:
    def function(*args: object, **kwargs: object) -> object:
        if name != "__init__":
            return torch.Tensor()
        vars(args[0]).update({p.name: p.default for p in signatures.of_fields(cls)}, **kwargs)
        return None

    function.__name__, function.__qualname__, function.__module__ = name, f"{cls.__qualname__}.{name}", cls.__module__
    function.__annotations__ = {}  # Sphinx would prefer them to those of the signature
    return function


class _MarkerOfMocks:
    """`Mut` and its like. As aliases they would take a mock for an empty tuple of types."""

    def __init__(self, mark: _markers.Mark) -> None:
        self.mark = mark

    def __getitem__(self, item: object) -> object:
        return Annotated[item, self.mark]


def _kernel(*args: object, **kwargs: object) -> Callable[[object], object]:
    return lambda function: function


def _mock(name: str) -> Any:
    mock: Any = type(torch)(name=name)
    mock.__path__ = []
    return mock


class _Subpackages(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Mocks `declop.testing`, `declop.ops` and the modules in it."""

    def find_spec(self, name: str, path: object, target: object = None) -> importlib.machinery.ModuleSpec | None:
        is_ours = name.split(".")[:2] in (["declop", "ops"], ["declop", "testing"])
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if is_ours else None

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> Any:
        return _mock(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


def stand_ins(names: Iterable[str]) -> dict[str, object]:
    """For the public names of declop."""
    sys.meta_path.insert(0, _Subpackages())
    base = _DocumentedMeta("Op", (), {"__module__": "declop", "apply": staticmethod(lambda: None)})
    higher_order = _DocumentedMeta("HigherOrderOp", (base,), {"__module__": "declop"})
    known = {**vars(_errors), **vars(_markers), "Op": base, "HigherOrderOp": higher_order, "kernel": _kernel}
    known["spelling"] = _kernel()
    known |= {mark.value: _MarkerOfMocks(mark) for mark in _markers.Mark}
    mock = _mock("declop")
    return {name: known[name] if name in known else getattr(mock, name) for name in names}
