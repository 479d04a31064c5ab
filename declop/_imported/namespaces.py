"""The modules `declop.ops.<namespace>`, and the finder that makes them."""

from __future__ import annotations

import difflib
import importlib.abc
import sys
from collections.abc import Collection
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from .._dispatch import registry
from .._errors import suggest
from .._op import Op
from .._read.keywords import TORCH_NAMESPACES
from .._torch import catalogue
from . import names
from .classes import Target, class_of, own_class

PACKAGE = "declop.ops"

_listed: dict[tuple[str, str], Target | None] = {}
"""What the names meant that only a search of their namespace can resolve. A search takes milliseconds."""


def _own_names(namespace: str) -> dict[str, list[Target]]:
    """The ops that declop defined here, by the names of their classes."""
    found: dict[str, list[Target]] = {}
    for operator in registry.operators():
        identity = operator.definition.identity
        if identity.namespace == namespace and not identity.existing:
            target = Target(namespace, identity.name, identity.overload or "default")
            found.setdefault(operator.cls.__name__, []).append(target)
    return found


def _preferring_own(target: Target, name: str) -> Target:
    """A class `Scale` with `overload="int"` is what `Scale` means, unless there is a default overload."""
    overloads = [target._replace(overload=overload) for overload in target.schemas()]
    if any(overload.overload == "default" for overload in overloads):
        return target
    own = [overload for overload in overloads if getattr(own_class(overload), "__name__", None) == name]
    return own[0] if len(own) == 1 else target


def exports(namespace: str, like: str | None = None) -> dict[str, Target]:
    """Every name that a namespace's module lists. `op_<name>` works for each op, listed or not.

    With `like`, only names that differ from it in no more than case and underscores are sure to be there.
    """
    unique = {name: targets[0] for name, targets in _own_names(namespace).items() if len(targets) == 1}
    own = {name: target for name, target in unique.items() if not name.startswith(names.VERBATIM)}
    titles = names.class_names(catalogue.names(namespace, like))
    return own | {name: _preferring_own(Target(namespace, op), name) for op, name in titles.items()}


def find(namespace: str, name: str) -> type[Op] | None:
    is_verbatim = name.startswith(names.VERBATIM)
    op = name.removeprefix(names.VERBATIM) if is_verbatim else names.plain_op(name)
    if op and catalogue.schemas(namespace, op):
        return class_of(_preferring_own(Target(namespace, op), name))
    if is_verbatim or (name.startswith("__") and name.islower()):  # tools probe modules for the likes of `__test__`
        return None
    target = _listed.get((namespace, name))
    if target is None or not target.schemas() or class_of(target).__name__ != name:
        target = _listed[namespace, name] = exports(namespace, like=name).get(name)
    return class_of(target) if target else None


def _nearest(word: str, known: Collection[str]) -> str:
    """Suggestions, blind to case and to inner underscores, so that `max_pool2d` finds `MaxPool2d`."""
    alike: dict[str, list[str]] = {}
    for name in known:
        alike.setdefault(names.camel_case(name).lower(), []).append(name)
    close = difflib.get_close_matches(names.camel_case(word).lower(), alike, n=3)
    return f" Did you mean {' or '.join(name for key in close for name in alike[key])}?" if close else ""


def _why_missing(namespace: str, name: str) -> str:
    namesakes = _own_names(namespace).get(name, [])
    if len(namesakes) > 1:
        ops = " and ".join(target.qualname for target in namesakes)
        return f"{ops} each have a class called {name}. Import one by its op's name, or use declop.lookup."
    hint = _nearest(name, exports(namespace)) or " If a library defines it, import or load that library first."
    return f"No op in torch.ops.{namespace} has that name.{hint}"


def fill(module: dict[str, Any]) -> None:
    """Make these globals a namespace's. Dynamo may refuse a subclass of ModuleType, so it stays a plain module.

    It is a package, so that Python asks the finder for a name that it lacks, and shows the finder's ImportError.
    """
    namespace = module["__name__"].rpartition(".")[2]

    def __getattr__(name: str) -> object:
        if name == "__all__":
            return sorted(exports(namespace))
        found = find(namespace, name)
        if found is None:
            reason = "" if name.startswith("__") else " " + _why_missing(namespace, name)
            raise AttributeError(f"module {module['__name__']!r} has no attribute {name!r}.{reason}")
        if namespace in TORCH_NAMESPACES:  # any other op may yet be defined again, by another class
            module[name] = found
        return found

    def __dir__() -> list[str]:
        return list({*module, *exports(namespace)})

    module.update(__path__=[], __getattr__=__getattr__, __dir__=__dir__, __doc__=f"The ops of torch.ops.{namespace}.")


def why_no_namespace(namespace: str) -> str | None:
    """None if the namespace has ops."""
    known = catalogue.namespaces()
    if namespace in known:
        return None
    if namespace == "higher_order":
        return "torch.ops.higher_order holds no ops of the dispatcher. Call them through torch.ops."
    remedy = "If a library defines them, import or load that library first."
    return f"torch.ops.{namespace} has no ops.{suggest(namespace, known)} {remedy}"


class Finder(importlib.abc.Loader):
    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if not fullname.startswith(PACKAGE + "."):
            return None
        namespace, _, name = fullname.removeprefix(PACKAGE + ".").partition(".")
        module = f"{PACKAGE}.{namespace}"
        if name and find(namespace, name) is not None:
            raise ModuleNotFoundError(f"{fullname} is a class. Write: from {module} import {name}", name=fullname)
        if name:
            why = _why_missing(namespace, name)
            raise ImportError(f"cannot import name {name!r} from {module!r}. {why}", name=module)
        reason = why_no_namespace(namespace)
        if reason is not None:
            # Without `name=`, or `from declop.ops import nope` would replace this error with one of its own.
            raise ModuleNotFoundError(f"No module named {fullname!r}. {reason}")
        return ModuleSpec(fullname, self, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        fill(vars(module))


def install() -> None:
    catalogue.interpreter_ops()
    if not any(isinstance(finder, Finder) for finder in sys.meta_path):
        sys.meta_path.append(Finder())


def package_attribute(namespace: str) -> ModuleType:
    """`declop.ops.aten`, where only `declop.ops` was imported."""
    reason = "" if namespace.startswith("__") else why_no_namespace(namespace)
    if reason is not None:
        raise AttributeError(f"module {PACKAGE!r} has no attribute {namespace!r}. {reason}".rstrip())
    return importlib.import_module(f"{PACKAGE}.{namespace}")


def package_names() -> list[str]:
    return [*vars(sys.modules[PACKAGE]), *catalogue.namespaces()]
