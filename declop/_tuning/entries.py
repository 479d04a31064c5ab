"""The entries of a tuning as JSON: describing a call in their terms, and whether an entry matches a description.

A description has every key that an entry can have. An entry may leave any out, and may have a range such as "1..16"
where the description has a whole number.
"""

from __future__ import annotations

import functools
import math
import platform
import re
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .._autograd.call_record import TensorMeta
from .._dispatch.operator import Operator
from .._dispatch.serialized_call import torch_name
from .._lower.signature import Flat, tensors_in
from .._types import handles

JSON: TypeAlias = dict[str, Any]

SECTIONS = ("fields", "arguments")
_RANGE = re.compile(r"\s*(-?\d+)?\s*\.\.\s*(-?\d+)?\s*")


@functools.cache
def device_model(device: torch.device) -> str:
    """Such as "NVIDIA H100 80GB HBM3". Where torch knows no model, it is the device's type."""
    if device.type == "cpu":
        name = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    elif device.type == "mps":
        name = getattr(torch.backends.mps, "get_name", str)()
    else:
        name = getattr(torch.get_device_module(device), "get_device_name", lambda device: "")(device)
    return " ".join(str(name).split()) or device.type


def device_of(flat: Flat) -> torch.device:
    """Where a call computes."""
    devices = [tensor.device for kind in (Tensor, TensorMeta) for tensor in tensors_in(flat, kind)]
    devices = devices or [slot for slot in flat if isinstance(slot, torch.device)] or [torch.get_default_device()]
    found: torch.device = next((device for device in devices if device.type != "cpu"), devices[0])
    return found


def is_device(name: str, device: torch.device) -> bool:
    """Whether an entry's "device" means this one, by its model or by its type."""
    return " ".join(name.split()).casefold() in (device.type, device_model(device).casefold())


def slot_positions(operator: Operator) -> dict[str, dict[str, int]]:
    """For each section of an entry, the names that it may hold, with their positions in a flat call."""
    signature = operator.signature
    return {
        section: {signature.slots[index].name: index for binding in bindings for index in binding.slots}
        for section, bindings in zip(SECTIONS, (signature.fields, signature.arguments))
    }


def describe_call(operator: Operator, flat: Flat) -> JSON:
    """Its fields and arguments. Generators and `Opaque` objects have nothing that a file could name."""
    return {
        section: {name: _describe(flat[index]) for name, index in positions.items() if not _is_object(flat[index])}
        for section, positions in slot_positions(operator).items()
    }


def _is_object(slot: object) -> bool:
    return isinstance(slot, torch.Generator) or bool(handles.keep_alive([slot]))


def _describe(value: Any) -> Any:
    if isinstance(value, Tensor | TensorMeta):
        described = {"dtype": torch_name(value.dtype), "shape": None}
        if isinstance(value, TensorMeta):  # A backward pass does not know the strides of the arguments.
            return described | {"shape": None if value.shape is None else list(value.shape)}
        if value.is_nested:
            return described
        return described | {
            "shape": list(value.shape),
            "contiguous": value.layout is torch.strided and value.is_contiguous(),
        }
    if isinstance(value, list | tuple):
        return [_describe(item) for item in value]
    if value is None or isinstance(value, int | str) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return torch_name(value)


def read_range(text: str) -> tuple[float, float] | None:
    """Both ends are included, and either may be left open."""
    found = _RANGE.fullmatch(text)
    return found and (int(found[1]) if found[1] else -math.inf, int(found[2]) if found[2] else math.inf)


def matches(pattern: Any, described: Any) -> bool:
    if isinstance(pattern, dict):
        shared = pattern.keys() & described.keys() if isinstance(described, dict) else ()
        return isinstance(described, dict) and all(matches(pattern[key], described[key]) for key in shared)
    if isinstance(pattern, list):
        return isinstance(described, list) and len(pattern) == len(described) and all(map(matches, pattern, described))
    if isinstance(pattern, str) and isinstance(described, int) and (bounds := read_range(pattern)):
        return bounds[0] <= described <= bounds[1]
    return bool(pattern == described)
