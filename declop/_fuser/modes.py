"""Grad mode and autocast at each node of a graph. Dynamo switches them with nodes, and export with higher-order ops."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from .._torch import keys
from .._torch.fx_graphs import name_of

AutocastState = tuple[tuple[str, torch.dtype], ...]
"""The types of device on which autocast is enabled, with its dtype there."""


class Modes(NamedTuple):
    grad: bool = True
    autocast: AutocastState = ()

    def with_autocast(self, device: Any, dtype: Any = None, enabled: Any = True, *_: object) -> Modes:
        """Inside `torch.autocast(device, dtype, enabled)`."""
        dtypes = dict(self.autocast)
        before = dtypes.pop(device, None)
        if enabled:
            dtypes[device] = dtype or before or torch.get_autocast_dtype(device)
        return self._replace(autocast=tuple(dtypes.items()))

    def inside(self, node: Node) -> Modes:
        """In the subgraphs of a higher-order op."""
        if name_of(node) == "wrap_with_autocast":
            return self.with_autocast(*node.args[:3])
        return self._replace(grad=bool(node.args[0])) if name_of(node) == "wrap_with_set_grad_enabled" else self


def current() -> Modes:
    accelerator = torch.accelerator.current_accelerator()
    devices = dict.fromkeys(["cpu", "cuda", "xpu", "mps", "xla", *([accelerator.type] if accelerator else [])])
    enabled = [each for each in devices if torch.amp.is_autocast_available(each) and torch.is_autocast_enabled(each)]
    return Modes(torch.is_grad_enabled(), tuple((device, torch.get_autocast_dtype(device)) for device in enabled))


def at_each(nodes: Iterable[Node], modes: Modes) -> dict[Node, Modes]:
    """It stops after a node that changes autocast in some other way than a `with` block does."""
    found, outer = {}, []
    for node in nodes:
        found[node] = modes
        name = name_of(node) if node.op == "call_function" else ""
        if name == "_enter_autocast":
            outer.append(modes)
            modes = modes.with_autocast(*node.args)
        elif name == "_enter_inference_mode":
            outer.append(modes)
            modes = modes._replace(grad=not node.args[0])
        elif name == "_exit_autocast" and outer:
            modes = modes._replace(autocast=outer.pop().autocast)
        elif name == "_exit_inference_mode":
            modes = modes._replace(grad=outer.pop().grad if outer else True)
        elif name == "_set_grad_enabled":
            modes = modes._replace(grad=bool(node.args[0]))
        elif "autocast" in name and name != "wrap_with_autocast":
            break
    return found


@contextlib.contextmanager
def autocasting(state: AutocastState) -> Iterator[None]:
    with keys.without_autocast(), contextlib.ExitStack() as stack:
        for device, dtype in state:
            stack.enter_context(torch.autocast(device, dtype, cache_enabled=False))
        yield
