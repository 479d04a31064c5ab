"""Evaluating annotations that are strings, with the local and global names of the place where they were written."""

from __future__ import annotations

import builtins
import collections.abc
import functools
import sys
import typing
from collections.abc import Mapping
from types import CodeType
from typing import Any, cast

import torch

from .. import _markers


class Unresolved(type):
    """Stands for a name that does not exist at run time, which is harmless inside `Opaque[...]`."""

    def __getattr__(cls, name: str) -> Unresolved:
        if name.startswith("_"):
            raise AttributeError(name)
        return cls

    def __getitem__(cls, item: object) -> Unresolved:
        return cls


# What annotations usually mean by names that were imported under `TYPE_CHECKING` alone.
_USUAL: dict[str, object] = {
    **{name: getattr(typing, name) for name in typing.__all__ if name[0].isupper() and name in vars(typing)},
    **{name: getattr(collections.abc, name) for name in ("Sequence", "Mapping", "Callable")},
    **{name: getattr(_markers, name) for name in ("Mut", "NoGrad", "Opaque", "WithResiduals", "Needs")},
    "Tensor": torch.Tensor,
    "Number": torch.types.Number,
    "Parameter": torch.nn.Parameter,
    "torch": torch,
}


@functools.lru_cache(maxsize=1024)
def _compiled(text: str) -> CodeType:
    return compile(text.strip(), "<annotation>", "eval")


class Scope(dict[str, Any]):
    """The names that an annotation can see. As a dict, it holds the local names that were really used."""

    def __init__(self, module: Mapping[str, Any], *local: Mapping[str, Any]) -> None:
        self.module, self.local = module, local

    def __missing__(self, name: str) -> Any:
        for names in self.local:
            if name in names:
                value = self[name] = names[name]
                return value
        for names in (self.module, vars(builtins), _USUAL):
            if name in names:
                return names[name]
        return Unresolved(name, (), {})

    def evaluate(self, annotation: object) -> Any:
        """Raises whatever evaluating the text raises."""
        for _ in range(8):  # a quoted annotation under postponed evaluation is quoted twice
            if isinstance(annotation, typing.ForwardRef):
                annotation = annotation.__forward_arg__
            if not isinstance(annotation, str):
                break
            annotation = eval(_compiled(annotation), {}, self)
        return annotation

    def inside(self, cls: Any) -> Scope:
        """The scope of the annotations in the body of another class, or in an alias."""
        module = getattr(sys.modules.get(cls.__module__), "__dict__", {})
        own = {cls.__name__: cls} | {p.__name__: p for p in getattr(cls, "__type_params__", ())}
        if isinstance(cls, type):
            own |= {name: value for name, value in vars(cls).items() if isinstance(value, type)}
        nearby = module is self.module or module.get(cls.__name__) is not cls
        names = module if module is self.module else collections.ChainMap(module, cast(Any, self.module))
        return Scope(names, own, *(self.local if nearby else ()))
