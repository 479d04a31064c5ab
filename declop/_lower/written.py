"""A schema that is given, by hand or by an existing op, bound by name to the arguments and fields."""

from __future__ import annotations

import attrs

from .._errors import DefinitionError
from .._read.definition import NO_DEFAULT, Definition
from .._torch import library
from .._types.kind import Arity
from .signature import Binding, Signature, Slot


def bind_schema(definition: Definition, inferred: Signature, text: str) -> Signature:
    try:
        schema = library.parse_schema(text)
    except (RuntimeError, IndexError) as error:
        raise DefinitionError(
            f"{definition.title}: torch cannot read the schema {text!r}. Correct it.\n{error}"
        ) from None

    def refuse(problem: str) -> DefinitionError:
        return DefinitionError(
            f"{definition.title}.forward ({definition.forward.place}) disagrees with its schema: {problem}.\n"
            f"  schema:    {schema.text}\n  signature: {inferred.schema}\n"
            "Give both the same names, types and mutations. A name may end in an underscore in Python."
        )

    ours = {slot.name: index for index, slot in enumerate(inferred.slots)}
    moved: dict[int, int] = {}
    slots = []
    for position, argument in enumerate(schema.arguments):
        index = ours.get(argument.name, ours.get(argument.name + "_"))
        if index is None:
            raise refuse(f"no argument or field is called {argument.name}")
        slot = inferred.slots[index]
        problem = _problem(argument, slot)
        if problem:
            raise refuse(f"{argument.name} {problem}")
        moved[index] = position
        default = argument.default if argument.has_default else NO_DEFAULT
        slots.append(Slot(argument.name, slot.column, argument.keyword, default, slot.stand_in))
    for name, index in ours.items():
        if index not in moved:
            raise refuse(f"the schema has no {name}")

    written = [moved[index] for index in inferred.mutable]
    echoed = [position for position, value in enumerate(schema.returns) if value.written]
    actual = [value.type for value in schema.returns if not value.written]
    expected = [column.type for column in inferred.returns]
    if any(value.aliased and not value.written for value in schema.returns):
        raise refuse("it returns a view, and the results of a declop op never share memory with its arguments")
    if len(actual) != len(expected) or any(a not in (e, e.rstrip("?")) for a, e in zip(actual, expected)):
        raise refuse(f"it returns ({', '.join(actual)}), but the annotation means ({', '.join(expected)})")
    if len(echoed) > len(inferred.result.aliases):
        raise refuse("it returns an argument that it writes, so annotate that result as Mut[Tensor]")

    def rebound(bindings: tuple[Binding, ...]) -> tuple[Binding, ...]:
        return tuple(
            attrs.evolve(binding, slots=tuple(moved[index] for index in binding.slots)) for binding in bindings
        )

    return Signature(
        inferred.title,
        text,
        tuple(slots),
        rebound(inferred.arguments),
        rebound(inferred.fields),
        None if inferred.needs is None else moved[inferred.needs],
        inferred.result,
        inferred.residuals,
        tuple(zip(echoed, written)),
    )


def _problem(argument: library.ParsedArgument, slot: Slot) -> str | None:
    column = slot.column if slot.stand_in is None else attrs.evolve(slot.column, arity=Arity.ONE)
    if argument.type not in (column.type, slot.column.type):
        return f"is {argument.type} in the schema, but {column.type} in Python"
    if argument.written != column.mutable:
        return "is written in the schema, but not marked Mut" if argument.written else "is Mut, but not in the schema"
    ours = slot.default if slot.stand_in is None else slot.stand_in
    if argument.has_default and ours is not NO_DEFAULT and argument.default not in (ours, slot.default):
        return f"defaults to {argument.default!r} in the schema, but to {ours!r} in Python"
    return None
