"""Writing a schema as the signature of a Python method, for a stub file."""

from __future__ import annotations

import keyword
import math
from collections.abc import Collection

from .._torch.catalogue import Declaration, DeclaredArgument, Type

ALIASES = {
    "_int": "int | torch.SymInt",
    "_float": "float | torch.SymFloat | torch.SymInt",
    "_bool": "bool | torch.SymBool",
    "_number": "complex | torch.SymInt | torch.SymFloat | torch.SymBool",
    "_device": "torch.device | str | int",
}
"""These cannot clash with a class of the stub, whose name has a capital after any leading underscore."""

# For each kind of type: what a caller may pass, and what a caller gets. A SymInt counts as an Int, and so on.
_LEAVES = {
    "Tensor": ("torch.Tensor", "torch.Tensor"),
    "Int": ("_int", "int"),
    "Float": ("_float", "float"),
    "Bool": ("_bool", "bool"),
    "Complex": ("complex", "complex"),
    "Number": ("_number", "bool | int | float | complex"),
    "String": ("str", "str"),
    "None": ("None", "None"),
    "DeviceObj": ("_device", "torch.device"),
    "ScalarType": ("torch.dtype", "int"),
    "Layout": ("torch.layout", "int"),
    "MemoryFormat": ("torch.memory_format", "int"),
    "QScheme": ("torch.qscheme", "int"),
    "Generator": ("torch.Generator", "torch.Generator"),
    "Storage": ("torch.UntypedStorage", "torch.UntypedStorage"),
    "StreamObj": ("torch.Stream", "torch.Stream"),
    "Var": ("typing.NoReturn", "object"),  # torch cannot convert a Python value to a type variable
}
_CONTAINERS = {"List": ("typing.Sequence", "list"), "Dict": ("dict", "dict"), "Tuple": ("tuple", "tuple")}
_BUILTINS = frozenset({"bool", "complex", "dict", "float", "int", "list", "object", "str", "tuple"})


class SignatureWriter:
    def __init__(self, hidden: Collection[str]) -> None:
        self.hidden = _BUILTINS.intersection(hidden)
        """The builtins that attributes of the class hide: `Add.int` is an overload."""

    def method(self, name: str, declaration: Declaration) -> str:
        return f"def {name}({', '.join(self._parameters(declaration))}) -> {self._result(declaration)}: ..."

    def _result(self, declaration: Declaration) -> str:
        returns = declaration.returns
        if declaration.open_returns:
            return self._name("object")
        if len(returns) == 1:
            return self._type(returns[0], is_result=True)
        return self._type(Type("Tuple", returns), is_result=True) if returns else "None"

    def _parameters(self, declaration: Declaration) -> list[str]:
        """A schema allows what Python does not: keywords as names, one name twice, no default after a default."""
        arguments, used = declaration.arguments, {"_"}
        positional = [argument for argument in arguments if not argument.keyword_only]
        required = max((at for at, argument in enumerate(positional) if not argument.has_default), default=-1)
        words, slash = ["_"], 1
        for at, argument in enumerate(positional):
            name = argument.name
            if name in used or not _is_name(name):
                name = _unused(name if name.isidentifier() else "arg", used | {a.name for a in arguments})
                slash = at + 2  # a renamed parameter cannot be passed by keyword
            used.add(name)
            words.append(self._parameter(name, argument, at > required))
        words.insert(slash, "/")
        keywords = [argument for argument in arguments if argument.keyword_only]
        named = [self._parameter(a.name, a, a.has_default) for a in keywords if _is_name(a.name) and a.name != "_"]
        used |= {argument.name for argument in keywords}
        if declaration.open_arguments:
            words.append(f"*{_unused('rest', used)}: {self._name('object')}")
        elif named:
            words.append("*")
        if len(named) < len(keywords):
            named.append(f"**{_unused('keywords', used)}: {self._name('object')}")
        return [*words, *named]

    def _parameter(self, name: str, argument: DeclaredArgument, has_default: bool) -> str:
        text = f"{name}: {self._type(argument.type, is_result=False)}"
        return f"{text} = {_default(argument)}" if has_default else text

    def _type(self, kind: Type, is_result: bool) -> str:
        parts = [self._type(part, is_result) for part in kind.parts]
        if kind.kind in ("Optional", "Union"):
            return " | ".join([*parts, "None"] if kind.kind == "Optional" else parts)
        if kind.kind in _CONTAINERS:
            return f"{self._name(_CONTAINERS[kind.kind][is_result])}[{', '.join(parts) or '()'}]"
        forms = _LEAVES.get(kind.kind.removeprefix("Sym"), ("object", "object"))
        return " | ".join(map(self._name, forms[is_result].split(" | ")))

    def _name(self, name: str) -> str:
        return f"builtins.{name}" if name in self.hidden else name


def is_callable(declaration: Declaration) -> bool:
    """False for the generic overloads of TorchScript's interpreter, such as `add` for two lists."""
    return not any(_has_variable(argument.type) for argument in declaration.arguments)


def _has_variable(kind: Type) -> bool:
    return kind.kind == "Var" or any(map(_has_variable, kind.parts))


def _is_name(name: str) -> bool:
    return name.isidentifier() and not keyword.iskeyword(name) and not name.startswith("__")


def _unused(name: str, used: Collection[str]) -> str:
    return _unused(name + "_", used) if name in used or keyword.iskeyword(name) else name


def _default(argument: DeclaredArgument) -> str:
    """The value, where the schema holds it as the caller would write it; it holds a dtype as a number."""
    value, kind = argument.default, argument.type
    while kind.kind == "Optional":
        kind = kind.parts[0]
    is_literal = kind.kind in ("Int", "SymInt", "Float", "Bool", "Number", "String")
    is_plain = is_literal and isinstance(value, int | float | str)
    is_finite = not isinstance(value, float) or math.isfinite(value)
    return ascii(value) if (is_plain and is_finite) or (value is None and kind is not argument.type) else "..."
