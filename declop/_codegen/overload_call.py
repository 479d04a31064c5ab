"""What `torch.ops` callers and graphs reach: two generated functions that take the slots of the schema.

The *bypass* takes a call from Python before the dispatcher does, if nothing is watching. The *entrance* is the op's
kernel for the dispatcher, and takes a call that has only autograd left to pass. Either may decline with
`NotImplemented`.
"""

from __future__ import annotations

import functools
import keyword
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._dispatch import fast_path, graph_expectations
from .._dispatch.operator import Operator
from .._lower.signature import Binding, Flat, Slot
from .._read.definition import NO_DEFAULT
from .._torch import functions, guards, library
from .._types.annotations import Site, read
from .._types.kind import Arity, Kind, Mismatch, all_of, tupled
from .._types.scope import Scope
from . import accept_outputs, cached_dispatch, class_call
from .arguments import calling, is_recordable, slots_in
from .source import Module, indented
from .variables import Part, names, tensors

_TYPES: dict[str, Any] = {
    "Tensor": Tensor,
    "SymInt": int,
    "float": float,
    "bool": bool,
    "str": str,
    "Scalar": complex,
    "ScalarType": torch.dtype,
    "Layout": torch.layout,
    "MemoryFormat": torch.memory_format,
    "Device": torch.device,
}


@functools.cache
def _kind_of(schema_type: str) -> Kind | None:
    """The Python values that the dispatcher would hand on unchanged."""
    base = schema_type.rstrip("[]?")
    if base not in _TYPES:
        return None
    annotation = _TYPES[base]
    for mark in schema_type.removeprefix(base).replace("]", ""):
        annotation = annotation | None if mark == "?" else list[annotation]  # type: ignore[valid-type]
    return read(annotation, Site("", Scope({})))


def _checked(operator: Operator, backend: str, value: object, flat: Flat) -> Any:
    return _as_traced(operator, accept_outputs.checked(operator, backend, value, flat), flat)


def _as_traced(operator: Operator, returns: Flat, flat: Flat) -> Any:
    returns = graph_expectations.of(operator).enforce(operator, flat, returns)
    return operator.signature.to_dispatcher(returns, flat)


def _packed(operator: Operator, value: object, flat: Flat) -> Any:
    return _as_traced(operator, operator.signature.pack(value, flat, "forward"), flat)


def _is_name(name: str) -> bool:
    return name.isidentifier() and not keyword.iskeyword(name) and name.isascii()


def declines(*args: object, **kwargs: object) -> Any:
    return NotImplemented


def generate(operator: Operator, name: str) -> Callable[..., Any]:
    allowed = fast_path.may_skip_dispatcher if name == "overload_fast_path" else fast_path.may_generate_kernels
    if not allowed(operator) or operator.forward_op or fast_path.graphs_may_hold_tangents(operator):
        return declines
    module = vars(operator.cls)["_declop_functions"].module
    if "_d_routes" not in module.globals:
        module.globals["_d_routes"] = cached_dispatch.Routes(operator, module)
    return (generate_bypass if name == "overload_fast_path" else generate_entrance)(operator, module)


def generate_entrance(operator: Operator, module: Module) -> Callable[..., Any]:
    writer = _Writer(operator, module)
    lines = [
        f"{cached_dispatch.FIELDS} = _d_route_by_keys.get(_d_keys.raw_repr()) or _d_routes.from_dispatcher(_d_keys)",
        "if not _d_backend or _d_forward_ad._current_level >= 0:",
        f"    {writer.decline}",
        f"if _d_any_autocast() or not {module.name(library.FOREIGN, 'registered')}.isdisjoint(_d_foreign):",
        f"    {writer.decline}",
    ]
    test = class_call.wanting_gradients(writer.parts, module, is_guarded=False)
    return writer.function("_d_entrance", ["_d_keys"], lines, test)


def generate_bypass(operator: Operator, module: Module) -> Callable[..., Any]:
    writer, slots = _Writer(operator, module), operator.signature.slots
    kinds = [_kind_of(slot.column.type) for slot in slots]
    found = [kind.shortcut(part.name, module.name) if kind else None for kind, part in zip(kinds, writer.parts)]
    shortcuts = [shortcut for shortcut in found if shortcut is not None]
    guarded = [tensor for shortcut in shortcuts for tensor in shortcut.tensors]
    if not guarded or len(shortcuts) < len(found):
        return declines
    numbers = [(part.name, slot.default, [slot.column]) for part, slot in zip(writer.parts, slots)]
    tests = all_of(*(shortcut.test for shortcut in shortcuts), *class_call.signs_of_zeros(numbers, module))
    lines = class_call.routing(module, "False", tests, guarded, writer.decline)
    lines += ["if _d_casts:", f"    {writer.decline}"] * bool(operator.definition.options.autocast)
    lines += [f"{part.name} = {shortcut.value}" for part, shortcut in zip(writer.parts, shortcuts) if shortcut.value]
    return writer.function("_d_bypass", [], lines, class_call.wanting_gradients(writer.parts, module))


class _Writer:
    def __init__(self, operator: Operator, module: Module) -> None:
        self.operator, self.signature, self.module, self.name = operator, operator.signature, module, module.name
        self.parts = [
            Part(slot.name if _is_name(slot.name) else f"_d_slot{index}", slot.column)
            for index, slot in enumerate(self.signature.slots)
        ]
        self.own, self.flat = module.name(operator, "operator"), f"[{', '.join(names(self.parts))}]"
        self.traced = module.name(graph_expectations.of(operator), "expected")
        self.decline = f"return {module.name(NotImplemented, 'declined')}"
        module.globals |= functions.NAMES | guards.NAMES

    def function(self, title: str, first: list[str], routing: list[str], wants_gradients: str) -> Callable[..., Any]:
        signature, operator, module = self.signature, self.operator, self.module
        if any(slot.keyword and not _is_name(slot.name) for slot in signature.slots):
            return declines
        words = [self._parameter(part, slot) for part, slot in zip(self.parts, signature.slots)]
        if signature.keywords:
            words.insert(signature.positional, "*")
        lines, values = self._rebuilding()
        needs = (
            "" if signature.needs is None else f"{self.own}.signature.read_needs({self.parts[signature.needs].name})"
        )
        mutable = [self.parts[index] for index in signature.mutable]
        written = [
            part.name if part.column.arity is Arity.ONE else f"*{self.name(_present)}({part.name})" for part in mutable
        ]
        with_grad = [f"if {wants_gradients}:", *indented(self._recording(values))]
        lines += class_call.running(operator, module, values, needs, written, with_grad)
        checked = f"return {self.name(_checked)}({self.own}, _d_backend, _d_result, {self.flat})"
        accepting = accept_outputs.accepting(operator, module, written, checked)
        lines += accepting + self._returning() * (accepting != [checked])
        made: Callable[..., Any] = module.define(
            title, [f"def {title}({', '.join(first + words)}):", *indented(routing + lines)]
        )
        return made

    def _parameter(self, part: Part, slot: Slot) -> str:
        return part.name + ("" if slot.default is NO_DEFAULT else f"={self.name(slot.default, slot.name + '_default')}")

    def _slots(self, binding: Binding) -> list[str]:
        return [self.parts[index].name for index in binding.slots]

    def _rebuilding(self) -> tuple[list[str], list[str]]:
        """Lines that make `_d_op` and the arguments, and the source of each argument after them."""
        signature, operator, name = self.signature, self.operator, self.name
        defaults = [
            f"{part.name} = {name(slot.python_default, slot.name + '_default')} if {part.name} is None else {part.name}"
            for part, slot in zip(self.parts, signature.slots)
            if slot.python_default is not None
        ]
        lines, values = [], []
        for index, argument in enumerate(signature.arguments):
            value = argument.parameter.kind.rebuilding(self._slots(argument), name)
            values.append(value if value.isidentifier() else f"_d_argument{index}")
            lines += [f"{values[-1]} = {value}"] * (value != values[-1])
        fields = [
            f"{f.parameter.name!r}: {f.parameter.kind.rebuilding(self._slots(f), name)}" for f in signature.fields
        ]
        if not fields:
            defaults.append(f"_d_op = {name(operator.with_fields({}), 'op')}")
        elif hasattr(operator.cls, "__attrs_post_init__"):
            lines.append(f"_d_op = {self.own}.with_fields({{{', '.join(fields)}}})")
        else:
            lines.append(f"_d_op = {name(object.__new__, 'new')}({name(operator.cls)})")
            lines.append(f"{name(object.__setattr__, 'set')}(_d_op, '__dict__', {{{', '.join(fields)}}})")
        refused = f"except ({name(KeyError)}, {name(Mismatch)}):  # the general rules say what is wrong"
        return defaults + ["try:", *indented(lines), refused, f"    {self.decline}"] * bool(lines), values

    def _recording(self, values: list[str]) -> list[str]:
        signature, operator = self.signature, self.operator
        if not is_recordable(operator):
            return [self.decline]
        lines = []
        if signature.needs is not None:  # a transform further out has its own
            lines += [f"if {self.parts[signature.needs].name}:", f"    {self.decline}"]
        if signature.residuals is not None:
            lines.append("_d_recorder = _d_recorder and _d_routes.recorders.get(_d_backend, _d_kernel, whole=True)")
        given = [
            self._slots(argument) if argument.parameter.kind.holds_tensors else [value]
            for argument, value in zip(signature.arguments, values)
        ]
        unfit, call = calling(operator, self.module, given, self.decline)
        return [*lines, *unfit, f"_d_result = {call}", *self._returning()]

    def _returning(self) -> list[str]:
        """Lines that return `_d_result`, whose types are right, as the dispatcher would."""
        signature, name = self.signature, self.name
        packed = f"return {name(_packed)}({self.own}, _d_result, {self.flat})"
        packings = {"_d_result": signature.result}
        if signature.residuals is not None:
            packings = {"_d_result.result": signature.result, "_d_result.residuals": signature.residuals}
        returns: list[Part] = []
        for source, packing in packings.items():
            slots = slots_in(packing.kind, source, name)
            if packing.encoded or len(slots) < len(packing.kind.columns):
                return [packed]
            returns += [Part(slots[index], packing.kind.columns[index]) for index in packing.returned]
        sources = names(returns)
        for position, slot in signature.returned_arguments:
            sources.insert(position, self.parts[slot].name)
        line = f"return {sources[0] if len(sources) == 1 else tupled(sources) if sources else None}"
        if not returns:
            return [line]
        gaps = " or ".join(part.any("not {}.is_contiguous()", name) for part in tensors(returns)) or "False"
        is_as_traced = f"not {self.traced}.check and not ({self.traced}.restride and (False in {self.traced}.contiguous or {gaps}))"
        return [f"if {is_as_traced}:", f"    {line}", packed]


def _present(slot: Any) -> list[Tensor]:
    return [tensor for tensor in ([slot] if isinstance(slot, Tensor) else slot or ()) if tensor is not None]
