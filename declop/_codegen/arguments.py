"""How a call reaches a generated autograd node."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from .._dispatch import aliasing
from .._dispatch.operator import Operator
from .._lower.signature import Signature
from .._read.definition import Parameter
from .._torch import autograd, memory
from .._types.kind import Arity, Kind, Namer, tupled
from .source import Module
from .variables import Part, names, packing, tensors


def _unnamed(value: object, hint: str = "", /) -> str:
    return hint


def is_one_tensor(kind: Kind) -> bool:
    """Of a kind that holds tensors: whether it is a single one, or an optional one."""
    return kind.is_own_slot and kind.columns[0].arity is not Arity.MANY


def is_recordable(operator: Operator) -> bool:
    """Whether generated code can take apart all that holds tensors, and all that the op returns."""
    definition = operator.definition
    kinds = [parameter.kind for parameter in definition.parameters if parameter.kind.holds_tensors]
    written = [kind for kind in kinds if kind.mutable]
    return (
        all(kind.inline("", _unnamed) for kind in filter(None, [*kinds, definition.result, definition.residuals]))
        and all(map(is_one_tensor, written))
        and any(kind.differentiable for kind in kinds)
        and any(kind.differentiable for kind in [definition.result, *written])
        and not definition.options.mutates
    )


def _slots_of(signature: Signature) -> list[list[Part]]:
    """For each argument. One that holds no tensor has none: it stays the value that it is."""
    found = []
    for argument in signature.arguments:
        name, kind = argument.parameter.name, argument.parameter.kind
        words = [name] if len(kind.columns) == 1 else [f"_d_slot{index}" for index in argument.slots]
        found.append([*map(Part, words, kind.columns)] * kind.holds_tensors)
    return found


class Arguments:
    """How a node takes a call: a tuple of `constants` if there is any, and then the entries of the `inputs`."""

    def __init__(self, operator: Operator) -> None:
        self.parameters = operator.definition.parameters
        self.slots = _slots_of(operator.signature)
        parts = [part for slots in self.slots for part in slots]
        self.tensors = tensors(parts)
        self.inputs = [part for part in parts if part.column.differentiable]
        self.written = [part for part in parts if part.column.mutable]
        self.copied = [part for part in self.written if part.column.differentiable]
        """The kernel writes to copies of these."""
        self.held = ["_d_op"] * bool(operator.definition.fields)
        """All that is no tensor."""
        self.held += [parameter.name for parameter in self.parameters if not parameter.kind.holds_tensors]
        self.held += [part.name for part in parts if not part.column.is_tensor]
        lists = [part for part in self.inputs if part.is_list]
        self.counted = lists * (len(lists) > 1)
        """The lists whose lengths are among the constants."""
        self.constants = self.held + [part.name for part in self.tensors if not part.column.differentiable]
        self.constants += [part.prefixed("length").name for part in self.counted]

    def value(self, index: int, name: Namer) -> str:
        """Source for an argument, as a method gets it: what that could change is made anew."""
        parameter: Parameter = self.parameters[index]
        if parameter.kind.holds_tensors:
            return parameter.kind.rebuilding(names(self.slots[index]), name)
        shortcut = parameter.kind.shortcut(parameter.name, name)
        return (shortcut and shortcut.value) or parameter.name


def slots_in(kind: Kind | None, source: str, name: Namer) -> Sequence[str]:
    """Source for each slot of a value that has exactly the declared types."""
    inline = kind and kind.inline(source, name)
    return inline.slots if inline else ()


def calling(
    operator: Operator, module: Module, given: Sequence[Sequence[str]], otherwise: str
) -> tuple[list[str], str]:
    """Lines that run `otherwise` if `_d_recorder` cannot take the call; and source for that call.

    For each argument, `given` has the sources of its slots; or, if it holds no tensor, that of its value.
    """
    arguments, name = Arguments(operator), module.name
    sources = {"_d_op": "_d_op"}
    for parameter, slots, own in zip(arguments.parameters, arguments.slots, given):
        sources.update(zip(names(slots) or [parameter.name], own))
    sources |= {part.prefixed("length").name: f"{name(len)}({sources[part.name]})" for part in arguments.counted}

    def here(parts: Sequence[Part]) -> list[Part]:
        return [part.called(sources[part.name]) for part in parts]

    copied = arguments.copied
    unfit = ["_d_recorder is None"]
    unfit += [part.each("{}.requires_grad") for part in here(arguments.written) if not part.column.differentiable]
    if copied:
        others = [part for part in arguments.tensors if part not in copied]
        unfit.append(f"not {name(_can_copy)}({packing(here(copied))}, {packing(here(others))})")
    first = [tupled([sources[constant] for constant in arguments.constants])] * bool(arguments.constants)
    call = f"_d_recorder({', '.join(first + [part.spread for part in here(arguments.inputs)])})"
    return [f"if {' or '.join(unfit)}:", f"    {otherwise}"], call


def _can_copy(written: Sequence[Tensor | None], read: Sequence[Tensor | None]) -> bool:
    """Whether the kernel can plainly write to copies: of floating tensors, which no other argument overlaps."""
    copied = [tensor for tensor in written if tensor is not None]
    given = copied + [tensor for tensor in read if tensor is not None]
    if not all(map(autograd.is_inexact, copied)):
        return False
    if len(set(map(memory.storage_identity, given))) == len(given):
        return True
    return aliasing.find_overlap(given, [index < len(copied) for index in range(len(given))]) is None
