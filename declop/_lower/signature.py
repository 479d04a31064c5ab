"""The link between an op's Python values and its schema.

A *slot* is one argument of the schema. A *flat* call is a list with one value for each slot, in order, with defaults
filled in. *Returns* is the same for the schema's returns: those of the result, and then those of the residuals. Every
rule works on these two lists.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn, TypeAlias

import attrs
from torch import Tensor

from .._errors import ArgumentError, ContractError, MissingRuleError
from .._markers import Needs, WithResiduals
from .._read.definition import NO_DEFAULT, Parameter, Style
from .._types.kept_objects import Unreadable
from .._types.kind import Column, Mismatch, describe
from .._types.results import Packing

Flat: TypeAlias = list[Any]


@attrs.frozen
class Slot:
    name: str
    column: Column
    keyword: bool
    default: object = NO_DEFAULT
    python_default: object = None
    """The default, where a schema cannot express it and has None in its place."""


@attrs.frozen
class Binding:
    """An argument or a field, and the positions of its slots."""

    title: str
    parameter: Parameter
    slots: tuple[int, ...]

    def flatten(self, value: object) -> list[Any]:
        try:
            return self.parameter.kind.flatten(value)
        except Mismatch as error:
            self._refuse(error)

    def rebuild(self, flat: Sequence[Any], gradient: bool = False) -> Any:
        kind = self.parameter.kind
        if kind.exact is not None and type(flat[self.slots[0]]) is kind.exact and not gradient:
            return flat[self.slots[0]]
        try:
            return kind.rebuild([flat[index] for index in self.slots], gradient)
        except Mismatch as error:
            self._refuse(error)

    def normalise(self, value: object) -> Any:
        """The value as a kernel would get it."""
        try:
            return self.parameter.kind.normalise(value)
        except Mismatch as error:
            self._refuse(error)

    def tensors(self, flat: Sequence[Any]) -> list[Tensor]:
        return tensors_in(flat[index] for index in self.slots)

    def _refuse(self, error: Mismatch) -> NoReturn:
        raise ArgumentError(f"{self.title}: {error}.") from None


def tensors_in(slots: Iterable[Any], kind: type = Tensor) -> list[Any]:
    """The tensors in some slots; or, given another `kind`, whatever stands in for them."""
    found = []
    for slot in slots:
        if isinstance(slot, kind):
            found.append(slot)
        elif isinstance(slot, (list, tuple)):
            found += [item for item in slot if isinstance(item, kind)]
    return found


def map_slots(
    function: Callable[[Any], Any], slots: Sequence[Any], only: Iterable[int] | None = None, kind: type = Tensor
) -> Flat:
    """The slots with each tensor replaced, in the order of `tensors_in`. `only` gives the positions to look at."""
    changed = list(slots)
    for index in range(len(slots)) if only is None else only:
        slot = slots[index]
        if isinstance(slot, kind):
            changed[index] = function(slot)
        elif isinstance(slot, (list, tuple)):
            changed[index] = [function(item) if isinstance(item, kind) else item for item in slot]
    return changed


def map_distinct(function: Callable[[Any], Any], slots: Sequence[Any], only: Iterable[int] | None = None) -> Flat:
    """Like `map_slots`, but a tensor that stands in several places is replaced by one, so that `x is y` still holds."""
    made: dict[int, object] = {}

    def once(tensor: Tensor) -> object:
        if id(tensor) not in made:
            made[id(tensor)] = function(tensor)
        return made[id(tensor)]

    return map_slots(once, slots, only)


def pick(slots: Sequence[Any], only: Iterable[int], kind: type = Tensor) -> list[Any]:
    return tensors_in(map(slots.__getitem__, only), kind)


def fill(slots: Sequence[Any], values: Iterable[Any], only: Iterable[int] | None = None, kind: type = Tensor) -> Flat:
    """The inverse of `pick`: the slots, with these values where the tensors were."""
    remaining = iter(values)
    return map_slots(lambda _: next(remaining), slots, only, kind)


def spread(styles: Iterable[tuple[str, Style]], values: Iterable[Any]) -> tuple[list[Any], dict[str, Any]]:
    """The arguments and keywords that give parameters of these names and styles these values."""
    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    for (name, style), value in zip(styles, values):
        if style <= Style.POSITIONAL_OR_KEYWORD:
            args.append(value)
        elif style is Style.KEYWORD_ONLY:
            kwargs[name] = value
        elif style is Style.VAR_POSITIONAL:
            args += value
        else:
            kwargs |= value
    return args, kwargs


@attrs.define(eq=False)
class Signature:
    title: str
    schema: str
    slots: tuple[Slot, ...]
    arguments: tuple[Binding, ...]
    fields: tuple[Binding, ...]
    needs: int | None
    """The position of the slot that carries `needs`."""
    result: Packing
    residuals: Packing | None
    returned_arguments: tuple[tuple[int, int], ...] = ()
    """For a given schema that returns a written argument, as `add_` does: that return's position, and the slot's."""

    positional: int = attrs.field(init=False)
    keywords: tuple[str, ...] = attrs.field(init=False)
    mutable: tuple[int, ...] = attrs.field(init=False)
    """`updated`, and then `scratch`."""
    updated: tuple[int, ...] = attrs.field(init=False)
    """The `Mut` slots, in the order of `forward`'s parameters."""
    scratch: tuple[int, ...] = attrs.field(init=False)
    with_values: tuple[int, ...] = attrs.field(init=False)
    """The tensor slots whose contents mean something: all but `scratch`."""
    read_only: tuple[int, ...] = attrs.field(init=False)
    views: tuple[int, ...] = attrs.field(init=False)
    """The positions of the `View` results among the returns."""
    differentiable: tuple[int, ...] = attrs.field(init=False)
    differentiable_updated: tuple[int, ...] = attrs.field(init=False)
    returns: tuple[Column, ...] = attrs.field(init=False)
    differentiable_returns: tuple[int, ...] = attrs.field(init=False)
    in_modules: tuple[int, ...] = attrs.field(init=False)
    """The slots that hold the tensors of `nn.Module` arguments."""
    updated_buffers: tuple[int, ...] = attrs.field(init=False)
    """Those of them that hold the buffers which a call may update."""
    handles: tuple[int, ...] = attrs.field(init=False)
    """The positions among the returns of the tensors that stand for `Opaque` residuals."""
    _defaults: list[object] = attrs.field(init=False)
    _styles: list[tuple[str, Style]] = attrs.field(init=False)
    _positions: dict[str, int] = attrs.field(init=False)
    _python_defaults: list[int] = attrs.field(init=False)
    int_lists: tuple[int, ...] = attrs.field(init=False)
    """AOTInductor passes None for an empty one."""
    _needs: dict[tuple[bool, ...], Needs] = attrs.field(init=False, factory=dict)

    def __attrs_post_init__(self) -> None:
        self.keywords = tuple(slot.name for slot in self.slots if slot.keyword)
        self.positional = len(self.slots) - len(self.keywords)
        in_order = [index for argument in self.arguments for index in argument.slots]
        tensors = [index for index, slot in enumerate(self.slots) if slot.column.is_tensor]
        self.scratch = tuple(index for index in in_order if self.slots[index].column.is_scratch)
        self.updated = tuple(i for i in in_order if self.slots[i].column.mutable and i not in self.scratch)
        self.mutable = self.updated + self.scratch
        self.with_values = tuple(index for index in tensors if index not in self.scratch)
        self.read_only = tuple(index for index in tensors if index not in self.mutable)
        self.views = tuple(index for index, column in enumerate(self.result.columns) if column.is_view)
        self.differentiable = tuple(index for index in in_order if self.slots[index].column.differentiable)
        self.differentiable_updated = tuple(index for index in self.updated if index in self.differentiable)
        self.returns = self.result.columns + (self.residuals.columns if self.residuals else ())
        self.differentiable_returns = tuple(i for i, column in enumerate(self.result.columns) if column.differentiable)
        self.in_modules = tuple(index for index in in_order if self.slots[index].column.in_module)
        self.updated_buffers = tuple(index for index in self.in_modules if self.slots[index].column.mutable)
        self.handles = tuple(index for index, column in enumerate(self.returns) if column.is_handle)
        self._defaults = [slot.default for slot in self.slots]
        self._styles = [(argument.parameter.name, argument.parameter.style) for argument in self.arguments]
        self._positions = {slot.name: index for index, slot in enumerate(self.slots)}
        self._python_defaults = [index for index, slot in enumerate(self.slots) if slot.python_default is not None]
        self.int_lists = tuple(index for index, slot in enumerate(self.slots) if slot.column.type == "SymInt[]")

    def bind(self, args: Sequence[object], kwargs: Mapping[str, object]) -> Flat:
        """From what the dispatcher passes, which leaves out whatever equals its default."""
        flat = [*args, *self._defaults[len(args) :]]
        for name, value in kwargs.items():
            flat[self._positions[name]] = value
        for index in self._python_defaults:
            if flat[index] is None:
                flat[index] = self.slots[index].python_default
        for index in self.int_lists:
            if flat[index] is None:
                flat[index] = []
        return flat

    def unbind(self, flat: Flat) -> tuple[list[Any], dict[str, Any]]:
        return flat[: self.positional], dict(zip(self.keywords, flat[self.positional :]))

    def values_of(self, args: Sequence[object], kwargs: Mapping[str, object]) -> list[object]:
        """One value for each parameter of `forward`, bound as Python would. Raises TypeError if they do not fit."""
        parameters = [argument.parameter for argument in self.arguments]
        header = inspect.Signature([inspect.Parameter(p.name, p.style, default=p.default) for p in parameters])
        bound = header.bind(*args, **kwargs)
        bound.apply_defaults()
        return list(bound.arguments.values())

    def flatten(self, op: object, values: Sequence[object]) -> Flat:
        """From an instance, and one value for each parameter of `forward`."""
        return self.place(op, [argument.flatten(value) for argument, value in zip(self.arguments, values)])

    def place(self, op: object, arguments: Sequence[Sequence[object]]) -> Flat:
        """From an instance, and the slots of each parameter of `forward`."""
        flat = self._defaults.copy()
        fields = [field.flatten(getattr(op, field.parameter.name)) for field in self.fields]
        for binding, slots in zip(self.arguments + self.fields, [*arguments, *fields]):
            for index, slot in zip(binding.slots, slots):
                flat[index] = slot
        return flat

    def rebuild(self, flat: Flat) -> tuple[list[Any], dict[str, Any]]:
        """The arguments and keywords for `forward`."""
        return self.spread([argument.rebuild(flat) for argument in self.arguments])

    def spread(self, values: Iterable[Any]) -> tuple[list[Any], dict[str, Any]]:
        return spread(self._styles, values)

    def differentiable_outputs(self, returns: Flat, flat: Flat) -> list[Tensor]:
        """The results that are not marked `NoGrad`, and then such `Mut` arguments."""
        return pick(returns, self.differentiable_returns) + pick(flat, self.differentiable_updated)

    def read_needs(self, flags: Sequence[bool]) -> Needs:
        key = tuple(flags)
        if key not in self._needs:
            values = {name: bool(key and key[index]) for index, (name, _) in enumerate(self._styles)}
            self._needs[key] = Needs(**values)
        return self._needs[key]

    def pack(self, value: object, flat: Flat | None, method: str) -> Flat:
        """The returns for what a method gave. With `flat`, it checks that a returned `Mut` tensor is its argument."""
        try:
            if self.residuals is None:
                return self.result.pack(value, flat and [flat[index] for index in self.mutable])
            if not isinstance(value, WithResiduals):
                raise Mismatch(f"it must return WithResiduals(result, residuals), but returned {describe(value)}")
            written = flat and [flat[index] for index in self.mutable]
            return self.result.pack(value.result, written) + self.residuals.pack(value.residuals)
        except Mismatch as error:
            raise ContractError(
                f"{self.title}.{method} did not return what {self.title}.forward declares: {error}.\n"
                "Correct the method, or the annotation."
            ) from None

    def unpack(self, returns: Sequence[Any], flat: Sequence[Any]) -> Any:
        """The result that a caller gets."""
        written = [flat[index] for index in self.mutable] if self.result.aliases else ()
        return self.result.unpack(returns[: len(self.result.columns)], written)

    def unpack_residuals(self, returns: Sequence[Any]) -> Any:
        try:
            return self.residuals and self.residuals.unpack(returns[len(self.result.columns) :])
        except Unreadable as error:
            reason, remedy = error.args
            raise MissingRuleError(f"{self.title} cannot read its residuals here: {reason}.\n{remedy}.") from None

    def to_dispatcher(self, returns: Flat, flat: Flat) -> Any:
        if self.returned_arguments:
            returns = list(returns)
            for position, slot in self.returned_arguments:
                returns.insert(position, flat[slot])
        return returns[0] if len(returns) == 1 else tuple(returns) if returns else None

    def from_dispatcher(self, value: Any) -> Flat:
        count = len(self.returns) + len(self.returned_arguments)
        returns = [value] if count == 1 else list(value) if count else []
        for position, _ in self.returned_arguments[::-1]:
            del returns[position]
        return returns
