"""Writing the .pyi file of one namespace, with a class for each op, so that type checkers know their signatures."""

from __future__ import annotations

import sys

from .._imported import names
from .._imported.classes import Target, own_class
from .._imported.namespaces import exports
from .._torch import VERSION, catalogue
from .signatures import ALIASES, SignatureWriter, is_callable

# The overloads of an op overlap, and their order decides, as it does when the op is called.
_HEADER = """\
# Written by `declop stubs {namespace}` with torch {version}. Do not edit.
# mypy: disable-error-code="overload-overlap, overload-cannot-match, override"
# pyright: reportOverlappingOverload=false, reportIncompatibleMethodOverride=false, reportSelfClsParameterName=false
# pyright: reportUnusedImport=false, reportUnusedClass=false
# ruff: noqa
# fmt: off

import builtins
import typing

import torch
import typing_extensions

from declop import Op as _op
from declop.ops import ImportedOp as _imported
"""
_OVERLOADED = """
class _overloaded(_imported):
    apply: typing.ClassVar[typing_extensions.Self]
    forward: typing.ClassVar[typing_extensions.Self]
"""


def render(namespace: str) -> str:
    """The same ops always give the same text."""
    module = _StubWriter()
    targets = exports(namespace)
    blocks = ["\n".join(module.block(name, targets[name])) + "\n" for name in sorted(targets)]
    header = _HEADER.format(namespace=namespace, version=".".join(map(str, VERSION)))
    imports = "".join(f"import {name} as {alias}\n" for name, alias in module.imports.items())
    aliases = "".join(f"{name}: typing.TypeAlias = {meaning}\n" for name, meaning in ALIASES.items())
    # Without `__all__`, checkers would take `_Softmax` for private.
    exported = "".join(f'    "{name}",\n' for name in sorted(targets))
    return "\n".join([header + imports, aliases + _OVERLOADED, *blocks, f"__all__ = [\n{exported}]\n"])


class _StubWriter:
    def __init__(self) -> None:
        self.imports: dict[str, str] = {}

    def block(self, name: str, target: Target) -> list[str]:
        own = own_class(target)
        if own is not None:
            return [self._alias(name, own, may_import=True)]
        schemas = target.schemas()
        writer = SignatureWriter(schemas)
        if len(schemas) == 1 and own_class(target._replace(overload=next(iter(schemas)))) is None:
            ((overload, schema),) = schemas.items()
            attribute = f"    {names.attribute_name(overload)}: typing.ClassVar[builtins.type[typing_extensions.Self]]"
            return [*_overload(name, schema, writer), attribute]
        lines = []
        for overload, schema in schemas.items():
            attribute, own = names.attribute_name(overload), own_class(target._replace(overload=overload))
            lines += _overload(attribute, schema, writer) if own is None else [self._alias(attribute, own)]
        in_order = sorted(schemas.values(), key=lambda schema: not catalogue.is_dispatched(schema))
        declarations = [catalogue.declaration(schema) for schema in in_order]
        usable = [*filter(is_callable, declarations)] or declarations
        calls = dict.fromkeys(writer.method("__call__", declaration) for declaration in usable)
        for call in calls:
            lines += ["@typing.overload", call] if len(calls) > 1 else [call]
        return [f"class {name}(_overloaded):", *("    " + line for line in lines)]

    def _alias(self, name: str, cls: type, may_import: bool = False) -> str:
        """A class that declop defined has its types in its own source."""
        module, title = cls.__module__, cls.__qualname__
        is_named = module != "__main__" and all(part.isidentifier() for part in f"{module}.{title}".split("."))
        if not is_named or module not in sys.modules:
            return f"{name}: builtins.type[_op]  # {module}.{title} cannot be imported"
        if may_import and name == title:
            return f"from {module} import {name} as {name}"
        return f"{name} = {self.imports.setdefault(module, f'_module{len(self.imports)}')}.{title}"


def _overload(name: str, schema: object, writer: SignatureWriter) -> list[str]:
    text = str(schema).encode("unicode_escape").decode().replace('"', '\\"')
    forward = writer.method("forward", catalogue.declaration(schema))
    return [f"class {name}(_imported):", f'    """{text}"""', f"    {forward}"]
