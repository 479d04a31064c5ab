"""Choosing between an inferred schema and a given one."""

from __future__ import annotations

from .._errors import DefinitionError
from .._read.definition import Definition
from .._torch import library
from .inferred import infer
from .signature import Signature
from .written import bind_schema


def lower(definition: Definition) -> Signature:
    identity, signature = definition.identity, infer(definition)
    if identity.schema is not None:
        return bind_schema(definition, signature, identity.qualname + identity.schema)
    if not identity.existing:
        return signature
    if not library.is_defined(identity.qualname):
        raise DefinitionError(
            f"{definition.title} ({definition.place}): there is no op {identity.qualname}.\n"
            "Load the library that defines it before this class statement runs."
        )
    return bind_schema(definition, signature, library.schema_of(library.find(identity.qualname)))
