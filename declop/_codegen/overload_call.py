"""What `torch.ops` callers and graphs reach: two generated functions that take the slots of the schema.

`overload_fast_path` takes a call from Python before the dispatcher does, if nothing is watching. `dispatcher_kernel` is
the op's kernel for the dispatcher, and takes a call that has only autograd left to pass. Either may decline with
`NotImplemented`, and then the dispatcher or the general rules go on.
"""

from __future__ import annotations

import functools
import keyword
import sys
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from .._dispatch import check_outputs, fast_path, result_buffers
from .._dispatch.operator import Operator
from .._lower.signature import Binding, Flat, Slot, pick
from .._read.definition import NO_DEFAULT
from .._torch import callers, functions, library, tracing
from .._types.annotations import Site, read
from .._types.kind import Arity, Kind, Mismatch, all_of, tupled
from .._types.scope import Scope
from . import accept_outputs, cached_dispatch, direct_call, under_mode
from .node_inputs import NodeInputs, can_generate_nodes
from .source import Module, indented
from .variables import Variable, names, packing, slots_in, tensors

_LOOK_UP_BY_KEYS = """
    $fields = _d_by_keys.get(_d_keys.raw_repr()) or _d_cache.from_dispatcher(_d_keys)
    if not _d_backend or _d_forward_ad._current_level >= 0:
        $decline
    if _d_any_autocast() or not $registered.isdisjoint(_d_unless_registered):
        $decline
"""

_REBUILD = """
    try:
        $rebuild
    except ($KeyError, $Mismatch):  # the general rules say what is wrong
        $decline
"""

# A call like one that has passed the check for graphs needs only a guard.
_RETURN = """
    if not ($is_active):
        $accept
    _d_key = $key
    for _d_guard in $passed.get(_d_key, ()):
        if $has_passed:
            $accept
    if not $is_called_by_graph():
        $accept
    $check
"""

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


def _checked(operator: Operator, backend: str, value: object, flat: Flat, before: object) -> Any:
    returns = accept_outputs.checked(operator, backend, value, flat)
    return operator.signature.to_dispatcher(check_outputs.checked(operator, flat, returns, before), flat)


def _packed(operator: Operator, value: object, flat: Flat, before: object, key: Hashable = None) -> Any:
    returns = operator.signature.pack(value, flat, "forward")
    return operator.signature.to_dispatcher(check_outputs.checked(operator, flat, returns, before, key), flat)


def _as_recorded(operator: Operator, flat: Flat) -> Flat:
    """A call with the `needs` that its node gave the kernel. The residuals may depend on them."""
    signature = operator.signature
    assert signature.needs is not None
    inputs = (set(argument.slots).intersection(signature.differentiable) for argument in signature.arguments)
    flat[signature.needs] = [any(tensor.requires_grad for tensor in pick(flat, slots)) for slots in inputs]
    return flat


def _is_name(name: str) -> bool:
    return name.isidentifier() and not keyword.iskeyword(name) and name.isascii()


def declines(*args: object, **kwargs: object) -> Any:
    return NotImplemented


def generate(operator: Operator, name: str) -> Callable[..., Any]:
    allowed = fast_path.may_skip_dispatcher if name == "overload_fast_path" else fast_path.may_generate_kernels
    if not allowed(operator) or operator.forward_op or fast_path.graphs_may_hold_tangents(operator):
        return declines
    installed = vars(operator.cls).get("_declop_functions")  # Another thread may still be in the class statement.
    module = installed.module if installed else Module(operator.qualname)
    cached_dispatch.add_cache(operator, module)
    writer = _OverloadWriter(operator, module)
    return writer.overload_fast_path() if name == "overload_fast_path" else writer.dispatcher_kernel()


class _OverloadWriter:
    def __init__(self, operator: Operator, module: Module) -> None:
        self.operator, self.signature, self.module, self.name = operator, operator.signature, module, module.name
        self.slots = [
            Variable(slot.name if _is_name(slot.name) else f"_d_slot{index}", slot.column)
            for index, slot in enumerate(self.signature.slots)
        ]
        self.own, self.flat = module.name(operator, "operator"), f"[{', '.join(names(self.slots))}]"
        self.decline = f"return {module.name(NotImplemented, 'declined')}"
        module.globals |= functions.NAMES
        checks, modules = self.name(check_outputs.of(operator), "checks"), self.name(sys.modules, "modules")
        self.is_active = f"{checks}.is_traced or {tracing.PROGRAM_LOADER!r} in {modules}"
        mutable = [self.slots[index] for index in self.signature.mutable]
        self.written = [v.name if v.column.arity is Arity.ONE else self._spread(v) for v in mutable]
        self.placement = f"{self.name(check_outputs.placement)}({tupled(self.written)})" if mutable else ""
        self.before = "_d_before" if mutable else "None"

    def dispatcher_kernel(self) -> Callable[..., Any]:
        fields = cached_dispatch.FIELDS
        lines = self.module.fill(_LOOK_UP_BY_KEYS, fields=fields, registered=library.FOREIGN, decline=self.decline)
        given = tensors(self.slots)
        if not self.operator.definition.backward and (len(given) > 1 or any(tensor.is_list for tensor in given)):
            lines += [f"if _d_node and {self.name(_has_repeats)}{packing(given)}:", "    _d_node = None"]
        test = direct_call.needs_autograd(self.slots, self.module, is_guarded=False)
        return self.function("_d_dispatcher_kernel", ["_d_keys"], lines, test)

    def overload_fast_path(self) -> Callable[..., Any]:
        module, slots = self.module, self.signature.slots
        kinds = [_kind_of(slot.column.type) for slot in slots]
        found = [
            kind.shortcut(variable.name, module.name) if kind else None for kind, variable in zip(kinds, self.slots)
        ]
        shortcuts = [shortcut for shortcut in found if shortcut is not None]
        guarded = [tensor for shortcut in shortcuts for tensor in shortcut.tensors]
        if not guarded or len(shortcuts) < len(found):
            return declines
        numbers = [(variable.name, slot.default, [slot.column]) for variable, slot in zip(self.slots, slots)]
        tests = all_of(*(shortcut.test for shortcut in shortcuts), *direct_call.signs_of_zeros(numbers, module))
        passed = [f"{slot.name}={each.name}" if slot.keyword else each.name for each, slot in zip(self.slots, slots)]
        to_mode = under_mode.lines(self.operator, module, tests, guarded, passed)
        lines = direct_call.looking_up(self.operator, module, "", tests, guarded, self.decline, to_mode)
        if self.operator.definition.options.autocast:
            lines += ["if _d_casts:", f"    {self.decline}"]
        lines += [
            f"{variable.name} = {shortcut.value}" for variable, shortcut in zip(self.slots, shortcuts) if shortcut.value
        ]
        return self.function("_d_overload_fast_path", [], lines, direct_call.needs_autograd(self.slots, module))

    def function(self, title: str, first: list[str], look_up: list[str], needs_autograd: str) -> Callable[..., Any]:
        signature, operator, module = self.signature, self.operator, self.module
        if any(slot.keyword and not _is_name(slot.name) for slot in signature.slots):
            return declines
        words = [self._parameter(variable, slot) for variable, slot in zip(self.slots, signature.slots)]
        if signature.keywords:
            words.insert(signature.positional, "*")
        lines, values = self._rebuilding()
        needs = (
            "" if signature.needs is None else f"{self.own}.signature.read_needs({self.slots[signature.needs].name})"
        )
        if self.placement:
            lines.append(f"_d_before = ({self.is_active}) and {self.placement}")
        with_grad = [f"if {needs_autograd}:", *indented(self._recording(values))]
        lines += direct_call.running(operator, module, values, needs, self.written, with_grad, self.decline)
        checked = f"return {self.name(_checked)}({self.own}, _d_backend, _d_result, {self.flat}, {self.before})"
        accepting = accept_outputs.accepting(operator, module, self.written, checked)
        if len(signature.returns) > 1 and all(column.type == "Tensor" for column in signature.returns):
            offered = f"{self.name(tuple)}({self.name(result_buffers.offer, 'offer')}.tensors)"
            lines += direct_call.returning_offered(operator, module, offered)
        lines += accepting if accepting == [checked] else accepting + self._returning(self.flat)
        made: Callable[..., Any] = module.define(
            title, [f"def {title}({', '.join(first + words)}):", *indented(look_up + lines)]
        )
        return made

    def _parameter(self, variable: Variable, slot: Slot) -> str:
        return variable.name + (
            "" if slot.default is NO_DEFAULT else f"={self.name(slot.default, slot.name + '_default')}"
        )

    def _names(self, binding: Binding) -> list[str]:
        return [self.slots[index].name for index in binding.slots]

    def _rebuilding(self) -> tuple[list[str], list[str]]:
        """Lines that make `_d_op` and the arguments, and the source of each argument after them."""
        signature, operator, name = self.signature, self.operator, self.name
        defaults = []
        for variable, slot in zip(self.slots, signature.slots):
            if slot.python_default is not None:
                default = name(slot.python_default, slot.name + "_default")
                defaults += [f"if {variable.name} is None:", f"    {variable.name} = {default}"]
        for index in signature.int_lists:
            defaults += [f"if {self.slots[index].name} is None:", f"    {self.slots[index].name} = []"]
        lines, values = [], []
        for index, argument in enumerate(signature.arguments):
            value = argument.parameter.kind.rebuilding(self._names(argument), name)
            values.append(value if value.isidentifier() else f"_d_argument{index}")
            if value != values[-1]:
                lines.append(f"{values[-1]} = {value}")
        fields = [
            f"{f.parameter.name!r}: {f.parameter.kind.rebuilding(self._names(f), name)}" for f in signature.fields
        ]
        if not fields:
            defaults.append(f"_d_op = {name(operator.with_fields({}), 'op')}")
        elif hasattr(operator.cls, "__attrs_post_init__"):
            lines.append(f"_d_op = {self.own}.with_fields({{{', '.join(fields)}}})")
        else:
            lines.append(f"_d_op = {name(object.__new__, 'new')}({name(operator.cls)})")
            lines.append(f"{name(object.__setattr__, 'set')}(_d_op, '__dict__', {{{', '.join(fields)}}})")
        if lines:
            lines = self.module.fill(_REBUILD, rebuild=lines, Mismatch=Mismatch, decline=self.decline)
        return defaults + lines, values

    def _recording(self, values: list[str]) -> list[str]:
        signature, operator = self.signature, self.operator
        if not can_generate_nodes(operator):
            return [self.decline]
        lines, flat = [], self.flat
        if signature.needs is not None:  # a transform further out has its own
            lines += [f"if {self.slots[signature.needs].name}:", f"    {self.decline}"]
            flat = f"{self.name(_as_recorded)}({self.own}, {flat})"
        if signature.residuals is not None:
            lines.append("_d_node = _d_node and _d_cache.node(_d_backend, _d_kernel, with_residuals=True)")
        given = [
            self._names(argument) if argument.parameter.kind.holds_tensors else [value]
            for argument, value in zip(signature.arguments, values)
        ]
        cannot_record, call = NodeInputs(operator).call(given, self.name)
        return [*lines, f"if {cannot_record}:", f"    {self.decline}", f"_d_result = {call}", *self._returning(flat)]

    def _returning(self, flat: str) -> list[str]:
        """Lines that return `_d_result`, whose types are right, as the dispatcher would."""
        signature, name = self.signature, self.name
        packed = f"return {name(_packed)}({self.own}, _d_result, {flat}, {self.before})"
        packings = {"_d_result": signature.result}
        if signature.residuals is not None:
            packings = {"_d_result.result": signature.result, "_d_result.residuals": signature.residuals}
        returns: list[Variable] = []
        for source, part in packings.items():
            slots = slots_in(part.kind, source, name)
            if part.encoded or len(slots) < len(part.kind.columns):
                return [packed]
            returns += [Variable(slots[index], part.kind.columns[index]) for index in part.returned]
        sources = names(returns)
        for position, slot in signature.returned_arguments:
            sources.insert(position, self.slots[slot].name)
        line = f"return {sources[0] if len(sources) == 1 else tupled(sources) if sources else None}"
        variables = self.slots + returns
        given = [v.name if v.column.arity is Arity.ONE else self._spread(v) for v in tensors(variables)]
        tests = [f"not {result.any('{}.storage_offset()', name)}" for result in tensors(returns)]
        is_unmoved = f"_d_before == {self.placement}" if self.placement else ""
        return self.module.fill(
            _RETURN,
            is_active=self.is_active,
            key=self._key(variables),
            passed=check_outputs.of(self.operator).passed,
            has_passed=all_of(f"_d_guard({', '.join(given)})", *tests, is_unmoved),
            is_called_by_graph=callers.is_called_by_graph,
            accept=line,
            check=f"return {name(_packed)}({self.own}, _d_result, {flat}, {self.before}, _d_key)",
        )

    def _spread(self, variable: Variable) -> str:
        return f"*{self.name(_present)}({variable.name})"

    def _key(self, variables: list[Variable]) -> str:
        """Source for all that a guard on the tensors of a call does not see. One size spreads the guards over keys."""
        name, parts = self.name, list[str]()
        for variable in variables:
            column, source = variable.column, variable.name
            if column.is_tensor and column.arity is Arity.ONE:
                if not any(part.endswith(".numel()") for part in parts):
                    parts.append(f"{source}.numel()")
            elif column.is_tensor:
                parts.append(f"{name(_gaps)}({source})" if variable.is_list else f"{source} is None")
            elif column.base != "Generator":
                parts.append(f"{name(_hashable)}({source})" if "[]" in column.type else source)
        return tupled(parts)


def _gaps(slot: Any) -> tuple[bool, ...]:
    return tuple([tensor is None for tensor in slot or ()])


def _hashable(slot: Any) -> Hashable:
    return None if slot is None else tuple(slot)


def _has_repeats(*tensors: Tensor | None) -> bool:
    """As in `DispatchCache._find_with_repeats`."""
    present = [id(tensor) for tensor in tensors if tensor is not None]
    return len(set(present)) < len(present)


def _present(slot: Any) -> list[Tensor]:
    return [tensor for tensor in ([slot] if isinstance(slot, Tensor) else slot or ()) if tensor is not None]
