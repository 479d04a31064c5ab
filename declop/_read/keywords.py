"""Reading and checking class keywords, which give the op's name and its options."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from typing import Any

import attrs
import torch

from .._errors import DefinitionError
from .._torch import library
from .definition import Identity, Options

OPTIONS = frozenset(attrs.fields_dict(Options))
KEYWORDS = OPTIONS | {"namespace", "name", "overload", "abstract", "schema", "existing", "override"}
TORCH_NAMESPACES = ("aten", "at", "prim", "prims", "torch", "pytorch")

# The schema grammar is TorchScript's, so its keywords cannot be names.
SCHEMA_KEYWORDS = frozenset(
    "and as assert break class continue def del elif else Ellipsis False for global if import in is None "  # noqa: SIM905
    "NoneType not or pass raise return True while with".split()
)


def snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()


def package_of(cls: type) -> str:
    return _package_of(str(cls.__module__))


@functools.cache
def _package_of(module: str) -> str:
    package = module.partition(".")[0]
    # `__mp_main__` is the script in a spawned worker; `builtins` is code run by a bare `exec`.
    return "main" if package in ("__main__", "__mp_main__", "builtins") else re.sub(r"\W|^(?=\d)", "_", package)


def check_name(title: str, level: str, name: object) -> str:
    """`level` is the keyword that sets the name: namespace, name or overload."""
    if not (isinstance(name, str) and name.isidentifier() and name.isascii()):
        problem = "is not an ASCII identifier"
    elif level == "namespace" and name in TORCH_NAMESPACES:
        problem = "is reserved for torch's own ops"
    elif name in SCHEMA_KEYWORDS:
        problem = "is a keyword of the schema language"
    elif library.reserved(level, name):
        problem = "is an attribute that torch.ops keeps for itself"
    else:
        return name
    raise DefinitionError(f"{title}: the {level} {name!r} {problem}. Pass another as a class keyword: {level}=...")


def read_identity(cls: type, keywords: Mapping[str, Any], inherited_namespace: str | None) -> Identity:
    title, schema, existing = cls.__name__, keywords.get("schema"), keywords.get("existing")
    for key in ("schema", "existing"):
        if not isinstance(keywords.get(key), str | None):
            raise DefinitionError(f"{title}: {key}= must be a string, but is {keywords[key]!r}.")
    if existing is not None:
        return _existing(title, existing, keywords)
    if keywords.get("override"):
        raise DefinitionError(f"{title}: override=True has no meaning without existing=. Remove it.")
    named = _names_in(schema or "")
    for key, value in named.items():
        if keywords.get(key) not in (None, value):
            raise DefinitionError(f"{title}: {key}={keywords[key]!r}, but the schema says {value!r}. Give it once.")
    given = {key: value for key, value in keywords.items() if value is not None} | named
    return Identity(
        check_name(title, "namespace", given.get("namespace", inherited_namespace or package_of(cls))),
        check_name(title, "name", given["name"] if "name" in given else snake_case(title)),
        check_name(title, "overload", given["overload"]) if given.get("overload") else "",
        schema and schema[schema.find("(") :],
    )


def _names_in(text: str) -> dict[str, str]:
    match = re.match(r"\s*(?:(?P<namespace>\w+)::)?(?P<name>\w+)(?:\.(?P<overload>\w+))?\s*(\(|$)", text)
    return {key: value for key, value in match.groupdict().items() if value} if match else {}


def _existing(title: str, existing: str, keywords: Mapping[str, Any]) -> Identity:
    names = _names_in(existing)
    if "namespace" not in names:
        raise DefinitionError(f"{title}: existing={existing!r} must have the form 'namespace::name[.overload]'.")
    for key in ("namespace", "name", "overload", "schema"):
        if keywords.get(key) is not None:
            raise DefinitionError(f"{title}: existing= already fixes the {key}. Remove {key}=.")
    overload = names.get("overload", "")
    overload = "" if overload == "default" else overload
    return Identity(names["namespace"], names["name"], overload, None, True, bool(keywords.get("override")))


def read_options(title: str, keywords: Mapping[str, Any]) -> Options:
    given = {key: value for key, value in keywords.items() if key in OPTIONS}

    def require(key: str, holds: bool, expected: str) -> None:
        if not holds:
            raise DefinitionError(f"{title}: {key}= must be {expected}, but is {given[key]!r}.")

    mutates, autocast, tags = given.get("mutates"), given.get("autocast"), given.get("tags", ())
    require("mutates", mutates in (None, "unknown"), '"unknown" (mark single arguments with Mut[...])')
    floating = isinstance(autocast, torch.dtype) and autocast.is_floating_point
    policies = '"lower", "float32", "promote" or a floating dtype'
    require("autocast", floating or autocast in (None, "lower", "float32", "promote"), policies)
    for key in ("random", "effects", "surrogate", "inline", "recompute"):
        require(key, isinstance(given.get(key, False), bool), "True or False")
    require("gufunc", isinstance(given.get("gufunc"), str | None), 'a signature such as "(n,n),(n)->(n)"')
    require("linear", isinstance(given.get("linear"), str | None), 'the name of one argument, such as "x"')
    tags = tuple(tags) if isinstance(tags, list | tuple | set | frozenset) else (tags,)
    require("tags", all(isinstance(tag, torch.Tag) for tag in tags), "a sequence of torch.Tag")
    given["random"] = given.get("random", False) or torch.Tag.nondeterministic_seeded in tags
    return Options(**{**given, "tags": tags})
