"""Choosing where the schema comes from: the `schema=` keyword, an existing op, or the annotations."""

from __future__ import annotations

from .._errors import DefinitionError, suggest
from .._read.definition import Definition
from .._torch import library
from .inferred import infer
from .signature import Signature
from .written import bind_schema


def lower(definition: Definition) -> Signature:
    identity = definition.identity
    if identity.schema is not None:
        return bind_schema(definition, identity.qualname + identity.schema)
    if not identity.existing:
        return infer(definition)
    if library.is_defined(identity.qualname):
        return bind_schema(definition, library.schema_of(library.find(identity.qualname)))
    known = library.names_in(identity.namespace)
    overloads = [name for name in known if name.partition(".")[0] == identity.qualname.partition(".")[0]]
    remedy = f"Load the library that defines it before this class statement runs.{suggest(identity.qualname, known)}"
    raise DefinitionError(
        f"{definition.title} ({definition.place}): there is no op {identity.qualname}.\n"
        + (f"Name one of its overloads: {', '.join(overloads)}." if overloads else remedy)
    )
