"""Where the schema comes from: the annotations, or else `schema=` or an existing op, which is then bound by name."""

from __future__ import annotations

import re

import attrs

from .._errors import DefinitionError, suggest
from .._read.definition import NO_DEFAULT, Definition, Parameter
from .._torch import library
from .._torch.library import ParsedArgument, ParsedSchema
from .._types.kind import Arity
from .._types.results import Packing
from .fitting import fit, without_encoding
from .inferred import infer
from .signature import Binding, Signature, Slot


class _Disagreement(Exception):
    pass


def lower(definition: Definition) -> Signature:
    identity = definition.identity
    _check_marks(definition)
    if identity.schema is not None:
        return _bind_schema(definition, identity.qualname + identity.schema)
    if not identity.existing:
        return infer(definition)
    if library.is_defined(identity.qualname):
        return _bind_schema(definition, library.schema_of(library.find(identity.qualname)))
    known = library.names_in(identity.namespace)
    overloads = [name for name in known if name.partition(".")[0] == identity.qualname.partition(".")[0]]
    remedy = f"Load the library that defines it before this class statement runs.{suggest(identity.qualname, known)}"
    if overloads:
        remedy = f"Name one of its overloads: {', '.join(overloads)}."
    raise DefinitionError(f"{definition.title} ({definition.place}): there is no op {identity.qualname}.\n{remedy}")


def _check_marks(definition: Definition) -> None:
    if definition.identity.existing and any(column.is_view for column in definition.result.columns):
        problem = "its result is marked View, but an existing op's schema says itself what it aliases"
        raise DefinitionError(f"{definition.title} ({definition.place}): {problem}.\nDrop the mark.")
    rules = [definition.backward, definition.save, definition.jvp, *definition.backward_kernels.values()]
    for rule in filter(None, rules):
        if rule.consumes and definition.residuals and definition.residuals.holds_handles:
            raise DefinitionError(
                f"{definition.title}.{rule.name} ({rule.place}) may not overwrite the residuals: one is Opaque, so it "
                "cannot be copied for a second backward pass.\nDrop Mut from `residuals`."
            )
        for want in rule.parameters:
            if want.argument >= 0 and (parameter := definition.parameters[want.argument]).kind.holds_scratch:
                raise DefinitionError(
                    f"{definition.title}.{rule.name} ({rule.place}) names {want.name!r}, but {parameter.name} holds a "
                    "Scratch tensor, which is never saved.\nAllocate a workspace there; or, if its contents matter, "
                    "return them as residuals."
                )


def _bind_schema(definition: Definition, text: str) -> Signature:
    try:
        schema = library.parse_schema(text)
    except (RuntimeError, IndexError, ValueError) as error:
        problem = f"torch cannot read the schema {text!r}. Correct it.\n{error}"
        raise DefinitionError(f"{definition.title} ({definition.place}): {problem}") from None
    types = {argument.name: argument.type for argument in schema.arguments}

    def fitted(parameters: tuple[Parameter, ...]) -> tuple[Parameter, ...]:
        wanted = [types.get(p.name) or types.get(p.name.removesuffix("_"), "") for p in parameters]
        return tuple(attrs.evolve(p, kind=fit(p.kind, kind)) for p, kind in zip(parameters, wanted))

    parameters, fields = fitted(definition.parameters), fitted(definition.fields)
    inferred = infer(attrs.evolve(definition, parameters=parameters, fields=fields))
    text = re.sub(r"\)\s*->\s*(?!.*->)", ") -> ", text.strip(), flags=re.DOTALL)
    try:
        return _bind(definition, inferred, schema, text)
    except _Disagreement as problem:
        where = f"{definition.title}.forward ({definition.forward.place})"
        both = f"  schema:    {schema.text}\n  signature: {inferred.schema}"
        remedy = "Give both the same names, types and mutations. A name may end in an underscore in Python."
        raise DefinitionError(f"{where} disagrees with its schema: {problem}.\n{both}\n{remedy}") from None


def _bind(definition: Definition, inferred: Signature, schema: ParsedSchema, text: str) -> Signature:
    unbound = {slot.name: index for index, slot in enumerate(inferred.slots)}
    labels = {parameter.name: parameter.kind.label for parameter in definition.parameters + definition.fields}
    moved: dict[int, int] = {}
    slots = []
    for position, argument in enumerate(schema.arguments):
        name = argument.name if argument.name in unbound else argument.name + "_"
        if name not in unbound:
            if argument.name in labels and argument.name not in [slot.name for slot in inferred.slots]:
                raise _Disagreement(f"{argument.name} is {argument.type} there, but {labels[argument.name]} in Python")
            hint = suggest(argument.name, unbound).rstrip("?").replace(" Did you mean", ", though one is called")
            raise _Disagreement(f"no argument or field is called {argument.name}{hint}")
        index = unbound.pop(name)
        moved[index] = position
        slots.append(_slot(argument, inferred.slots[index]))
    if unbound:
        raise _Disagreement(f"the schema has no {' and no '.join(unbound)}")

    def rebound(bindings: tuple[Binding, ...]) -> tuple[Binding, ...]:
        return tuple(attrs.evolve(binding, slots=tuple(map(moved.__getitem__, binding.slots))) for binding in bindings)

    returned = _returned_arguments(schema, [moved[index] for index in inferred.mutable[: len(inferred.result.aliases)]])
    arguments, fields = rebound(inferred.arguments), rebound(inferred.fields)
    needs = None if inferred.needs is None else moved[inferred.needs]
    result, residuals = _packings(definition, inferred, schema)
    return Signature(inferred.title, text, tuple(slots), arguments, fields, needs, result, residuals, returned)


def _slot(argument: ParsedArgument, slot: Slot) -> Slot:
    name, column, stand_in = argument.name, slot.column, slot.python_default
    ours = slot.default if stand_in is None else stand_in
    if stand_in is not None and argument.type != column.type:  # None does not stand for the default here
        column, stand_in = attrs.evolve(column, arity=Arity.ONE), None
    if argument.type != column.type:
        raise _Disagreement(f"{name} is {argument.type} in the schema, but {column.type} in Python")
    if argument.written and not column.mutable:
        raise _Disagreement(f"{name} is written in the schema, but not marked Mut")
    if column.mutable and not argument.written:
        raise _Disagreement(f"{name} is marked Mut, but not written in the schema")
    if argument.has_default and ours is not NO_DEFAULT and argument.default not in (ours, slot.default):
        raise _Disagreement(f"{name} defaults to {argument.default!r} in the schema, but to {ours!r} in Python")
    return Slot(name, column, argument.keyword, argument.default if argument.has_default else NO_DEFAULT, stand_in)


def _returned_arguments(schema: ParsedSchema, annotated: list[int]) -> tuple[tuple[int, int], ...]:
    """Each return that is a written argument, and that argument. `annotated` are those that Python returns."""
    returned = []
    for position, value in enumerate(schema.returns):
        if value.written:
            same = [index for index, argument in enumerate(schema.arguments) if argument.alias == value.alias]
            if len(same) != 1 or not value.alias:
                raise _Disagreement(f"no single argument has the alias of its return {position}")
            returned.append((position, same[0]))
    arguments = [slot for _, slot in returned]
    if annotated and returned and annotated != arguments:
        theirs, ours = ([schema.arguments[slot].name for slot in slots] for slots in (arguments, annotated))
        raise _Disagreement(f"it returns {', '.join(theirs)}, but Mut in the result stands for {', '.join(ours)}")
    return tuple(returned)


def _packings(definition: Definition, inferred: Signature, schema: ParsedSchema) -> tuple[Packing, Packing | None]:
    views = tuple(i for i, value in enumerate(v for v in schema.returns if not v.written) if value.aliased)
    if views != inferred.views and not definition.identity.existing:
        if set(views) - set(inferred.views):
            raise _Disagreement("it returns a view, so annotate that result as View[Tensor]")
        raise _Disagreement("a result is marked View, but has no alias annotation there, as in Tensor(a)")
    actual = [value.type for value in schema.returns if not value.written]
    result, residuals = inferred.result, inferred.residuals
    for packings in ((result, residuals), (without_encoding(result), residuals and without_encoding(residuals))):
        expected = [column.type for packing in filter(None, packings) for column in packing.columns]
        if len(actual) == len(expected) and all(a in (e, e.rstrip("?")) for a, e in zip(actual, expected)):
            return packings
    if len(schema.returns) - len(actual) > len(result.aliases):
        raise _Disagreement("it returns an argument that it writes, so annotate that result as Mut[Tensor]")
    raise _Disagreement(f"it returns ({', '.join(actual)}), but the annotation means ({', '.join(expected)})")
