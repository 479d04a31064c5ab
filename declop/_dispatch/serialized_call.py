"""Python values as JSON, for the helper ops that carry a call through a graph.

A graph node can hold tensors, symbolic sizes and strings. So a helper op takes lists of the first two, and a string
that refers to them by position. Exported programs store these strings, so the formats may grow but never change:

- `dumps` and `loads`, for `declop::carried` and for backward passes. JSON's own values stand for themselves, and any
  other is an object with one key, such as `{"size": 0}` or `{"torch": "float32"}`.
- `to_template` and `from_template`, for the calls that a higher-order op makes to its function. These keep tuples,
  lists and dicts apart, and Dynamo traces them, so they keep to simple Python.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .._errors import ArgumentError

Template: TypeAlias = tuple[Any, ...]


def dumps(value: object, kind: type, write_tensor: Callable[[Any], object]) -> tuple[list[torch.SymInt], str]:
    """The symbolic sizes in a value, and its text. `write_tensor` gives the JSON for each instance of `kind`."""
    sizes: list[torch.SymInt] = []

    def write(leaf: Any) -> object:
        if isinstance(leaf, kind):
            return write_tensor(leaf)
        if isinstance(leaf, torch.SymInt):
            sizes.append(leaf)
            return {"size": len(sizes) - 1}
        if isinstance(leaf, torch.SymFloat | torch.SymBool):
            return float(leaf) if isinstance(leaf, torch.SymFloat) else bool(leaf)
        if isinstance(leaf, torch.device | complex):
            return {type(leaf).__name__: str(leaf)}
        if isinstance(leaf, torch.Generator):  # only a backward pass holds one, and by then its draw is made
            return {"generator": leaf.device}
        return {"torch": torch_name(leaf)}

    return sizes, json.dumps(value, default=write, separators=(",", ":"))


def loads(text: str, sizes: Sequence[int], read_tensor: Callable[[Any], object]) -> Any:
    readers: dict[str, Callable[[Any], object]] = {
        "tensor": read_tensor,
        "again": read_tensor,  # a tensor that has come before
        "size": sizes.__getitem__,
        "device": torch.device,
        "complex": complex,
        "generator": torch.Generator,
        "torch": lambda name: getattr(torch, name),
    }

    def read(entry: dict[str, Any]) -> object:
        ((word, value),) = entry.items()
        return readers[word](value)

    return json.loads(text, object_hook=read)


def torch_name(value: object) -> str:
    """The attribute of `torch` that holds a dtype, a layout or a memory format."""
    return str(value).removeprefix("torch.")


def to_template(value: Any, tensors: list[Tensor]) -> Template:
    """The value without its tensors, which are appended to the list."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return ("tensor",)
    if isinstance(value, (tuple, list)):
        return ("list" if isinstance(value, list) else "tuple", *[to_template(item, tensors) for item in value])
    if isinstance(value, dict):
        return ("dict", to_template(list(value.keys()), tensors), to_template(list(value.values()), tensors))
    if isinstance(value, (torch.SymInt, torch.SymFloat)):
        return ("value", int(value) if isinstance(value, torch.SymInt) else float(value))
    if value is None or type(value) in (bool, int, float, str):
        return ("value", value)
    raise ArgumentError(
        f"A function that is traced for a higher-order op takes or returns a {type(value).__name__}.\n"
        "Use tensors, numbers, strings and None, in tuples, lists and dicts."
    )


def from_template(template: Template, tensors: list[Tensor]) -> Any:
    """The value again. It takes its tensors off the front of the list."""
    if template[0] == "tensor":
        return tensors.pop(0)
    if template[0] == "value":
        return template[1]
    items = [from_template(item, tensors) for item in template[1:]]
    if template[0] == "dict":
        return dict(zip(items[0], items[1]))
    return items if template[0] == "list" else tuple(items)
