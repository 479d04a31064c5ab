"""`nn.Module` arguments.

A module takes four slots: the tensors that may get gradients, the other tensors that it reads, the buffers that it
updates, and the name of a `ModuleTemplate` with all the rest. Methods get a copy of the module with those tensors in
place. Dynamo traces `ModuleKind.put`, so that keeps to simple Python.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import ArgumentError
from .._torch import autograd, compilers, identity, tracing
from .._torch import modules as internals
from . import handles, module_buffers
from .kind import Arity, Column, Columns, Kind, Mismatch, a
from .module_template import CONSTANT, DIFFERENTIABLE, UPDATED, ModuleSnapshot, ModuleTemplate


class ModuleKind(Kind):
    count_column = 3

    def __init__(self, path: str, arity: Arity, cls: type, differentiable: bool, updates_all: bool) -> None:
        self.path, self.label, self.cls = path, "an nn.Module" if cls is nn.Module else a(cls.__name__), cls
        self.updates_all = updates_all
        """It is marked `Mut`, so any buffer may be written."""
        self.columns = (
            Column("_parameters", "Tensor", Arity.MANY, differentiable=differentiable, in_module=True),
            Column("_buffers", "Tensor", Arity.MANY, in_module=True),
            Column("_updated", "Tensor", Arity.MANY, mutable=True, in_module=True),
            Column("_template", "str", arity, structural=True),
        )

    def accepts(self, value: Any, strictly: bool) -> bool:
        return isinstance(value, self.cls)

    def put(self, value: Any, columns: Columns, at: int) -> None:
        if not isinstance(value, self.cls):
            self.refuse(value)
        modules = tuple(value.modules())  # type: ignore[attr-defined]
        groups: list[list[Tensor]] = [[], [], []]
        places: dict[Tensor, tuple[int, int]] = {}  # A tied tensor is passed once.
        layout = []
        for position, module in enumerate(modules):
            for name, group in _constant(_tensor_names, (module, self.updates_all), self.path):
                tensor = getattr(module, name)
                if tensor not in places:
                    own = DIFFERENTIABLE if group != DIFFERENTIABLE and _is_tracked(tensor) else group
                    if group == UPDATED and own != group:
                        raise Mismatch(f"{self.path} may update its buffer {name}, which requires grad. Detach it")
                    places[tensor] = own, len(groups[own])
                    groups[own].append(tensor)
                layout.append((position, name, *places[tensor]))
        for offset, tensors in enumerate(groups):
            columns[at + offset].extend(tensors)
        columns[at + 3].append(_constant(_template_name, (modules, tuple(layout)), self.path))

    def take(self, columns: Columns, at: int, gradient: bool) -> Any:
        template = handles.named(columns[at + 3].pop())
        if not isinstance(template, ModuleTemplate):
            raise Mismatch(f"the slots of {self.path} name no module in this process. Call the op through its class")
        tensors = [[columns[at + group].pop() for _ in names] for group, names in enumerate(template.names)]
        if not gradient:
            return template.build(tensors)
        return dict(zip(template.names[DIFFERENTIABLE].values(), tensors[0])) if self.differentiable else None


def _constant(function: Callable[[Any, str], Any], value: object, path: str) -> Any:
    """`function(value, path)`. Under Dynamo it runs once, on the real modules, and the compiled code serves those."""
    if torch.compiler.is_dynamo_compiling():
        return identity.traced_name(value, function, path)
    return function(value, path)


def _is_tracked(tensor: Tensor) -> bool:
    return tensor.requires_grad if torch.compiler.is_dynamo_compiling() else autograd.is_tracked(tensor)


def _tensor_names(given: tuple[nn.Module, bool], path: str) -> tuple[tuple[str, int], ...]:
    """The name and the group of each tensor that a module holds itself."""
    module, updates_all = given
    if isinstance(module, torch.jit.ScriptModule):
        raise Mismatch(f"{path} holds a ScriptModule, which cannot be given other tensors. Pass the Python module")
    attributes = vars(module)
    parameters, buffers = (
        [name for name, tensor in attributes[key].items() if tensor is not None]
        for key in (internals.PARAMETERS, internals.BUFFERS)
    )
    if isinstance(module, nn.modules.lazy.LazyModuleMixin) and module.has_uninitialized_params():
        raise Mismatch(f"{path} holds a lazy module that has no parameters yet. Call it once first")
    others = [name for name, value in attributes.items() if isinstance(value, Tensor)]
    return (
        *((name, DIFFERENTIABLE) for name in parameters),
        *((name, UPDATED if updates_all or module_buffers.may_update(module, name) else CONSTANT) for name in buffers),
        *((name, CONSTANT) for name in others if not internals.is_recomputed(module, name)),
    )


def _template_name(given: tuple[tuple[nn.Module, ...], tuple[tuple[int, str, int, int], ...]], path: str) -> str:
    if tracing.is_exporting():
        raise ArgumentError(
            f"{path} is an nn.Module, whose code an exported program cannot store as an argument.\n"
            "Write a HigherOrderOp, which traces the module, or pass its tensors as arguments."
        )
    is_compiled = compilers.current_compile() is not None
    template = ModuleTemplate(*given)
    name = handles.name_of(template, path, is_compiled)
    if is_compiled:
        holds = ModuleSnapshot(given[0]).holds
        compilers.recompile_unless(lambda: holds() and template.has_same_contents(), f"the attributes of {path}", name)
    return name
