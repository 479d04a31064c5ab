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

from .._autograd import serialized_backward
from .._autograd.call_record import TensorMeta
from .._dispatch.operator import Operator
from .._dispatch.serialized_call import torch_name
from .._lower.signature import Flat, tensors_in
from .._read.definition import Source
from .._torch import keys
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
    devices = [tensor.device for tensor in tensors_in(flat)]
    devices = devices or [slot for slot in flat if isinstance(slot, torch.device)] or [torch.get_default_device()]
    found: torch.device = next((device for device in devices if device.type != "cpu"), devices[0])
    return found


def is_device(name: str, device: torch.device) -> bool:
    """Whether an entry's "device" means this one, by its model or by its type."""
    return " ".join(name.split()).casefold() in (device.type, device_model(device).casefold())


def slot_positions(operator: Operator) -> dict[str, dict[str, int]]:
    """For each section of an entry, the names that it may hold, with their positions in a flat forward call.

    A backward pass is sure to know only the arguments that its kernels take, on whichever device they are.
    """
    own = operator.forward_op or operator
    signature, arguments = own.signature, own.signature.arguments
    if operator.forward_op is not None:
        rules = own.definition.backward_kernels.values()
        arguments = tuple(each for i, each in enumerate(arguments) if any(r.takes(Source.ARGUMENT, i) for r in rules))
    return {
        section: {signature.slots[index].name: index for binding in bindings for index in binding.slots}
        for section, bindings in zip(SECTIONS, (signature.fields, arguments))
    }


def describe_call(operator: Operator, flat: Flat) -> JSON:
    """Generators and `Opaque` objects are left out, since they have nothing that a file could name."""
    positions, described = slot_positions(operator), JSON()
    if (own := operator.forward_op) is not None:
        grads, _, sizes, outline = flat
        rule = own.definition.backward_kernels.get(keys.of_device(device_of(flat)))
        taken = [each for i, each in enumerate(own.signature.arguments) if rule and rule.takes(Source.ARGUMENT, i)]
        positions["arguments"] = {own.signature.slots[index].name: index for each in taken for index in each.slots}
        flat = serialized_backward.deserialize(own, None, grads, sizes, outline)[0].flat
        described["grad"] = _describe(TensorMeta.of(grads[0])) if grads else None
    for section, own_positions in positions.items():
        described[section] = {
            name: _describe(flat[at]) for name, at in own_positions.items() if not _is_object(flat[at])
        }
    return described


def _is_object(slot: object) -> bool:
    return isinstance(slot, torch.Generator) or bool(handles.keep_alive([slot]))


def _describe(value: Any) -> Any:
    if isinstance(value, Tensor | TensorMeta):
        described = {"dtype": torch_name(value.dtype), "shape": None}
        if isinstance(value, TensorMeta):  # A backward pass is not told apart by strides.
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
