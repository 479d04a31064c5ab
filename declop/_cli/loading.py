"""Turning the names on a command line into modules and ops, with a short error where that fails."""

from __future__ import annotations

import contextlib
import importlib
import importlib.machinery
import importlib.util
import os
import sys
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType

import torch

from .._dispatch import registry
from .._errors import DeclopError, suggest
from .._functions import lookup
from .._meta import OpMeta
from .._op import Op

TARGET_HELP = "MODULE, a path to a .py file, either with :Class after it, or namespace::name"


class CommandError(DeclopError):
    """The command cannot do its job. Its message is shown in place of a traceback."""


def load_all(names: Iterable[str]) -> None:
    for name in names:
        if Path(name).suffix in (".so", ".dylib", ".dll") and Path(name).is_file():
            with _reporting(name):
                torch.ops.load_library(name)
        else:
            load_module(name)


def load_module(name: str) -> ModuleType:
    """A module by its dotted name, or by its path."""
    _search(Path.cwd())
    if name.endswith(".py") or os.sep in name:
        return _load_path(Path(name))
    if not all(name.split(".")):
        raise CommandError(f"{name!r} is not the name of a module. Pass {TARGET_HELP}.")
    with _reporting(name):
        return importlib.import_module(name)


def _search(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))


def _load_path(given: Path) -> ModuleType:
    """A file inside a package is imported under its full name, which its ops' default namespace comes from."""
    path = given.resolve() / "__init__.py" if given.is_dir() else given.resolve()
    if not path.is_file():
        raise CommandError(f"there is no file {given / '__init__.py' if given.is_dir() else given}.")
    parts, root = [] if path.stem == "__init__" else [path.stem], path.parent
    while (root / "__init__.py").is_file():
        parts, root = [root.name, *parts], root.parent
    _search(root)
    name = ".".join(parts)
    with _reporting(name):
        spec = None if any("." in part for part in parts) else importlib.util.find_spec(name)
        if spec is not None and spec.origin is not None and Path(spec.origin).resolve() == path:
            return importlib.import_module(name)
        # Another module has the file's name, or it is no name at all.
        loader = importlib.machinery.SourceFileLoader(name.replace(".", "_") + "_", str(path))
        if loader.name not in sys.modules:
            module = sys.modules[loader.name] = ModuleType(loader.name)
            module.__file__ = str(path)
            loader.exec_module(module)
        return sys.modules[loader.name]


@contextlib.contextmanager
def _reporting(name: str) -> Iterator[None]:
    """Turn a failed import into a short error. What the module prints goes to stderr, to keep JSON output clean."""
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise CommandError(f"there is no module {error.name}. Install it, or pass the path of its file.") from error
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
        place = "".join(f" at {frame.filename}:{frame.lineno}" for frame in frames[-1:])
        place = "" if isinstance(error, SyntaxError) else place
        raise CommandError(f"importing {name} failed{place}.\n{type(error).__name__}: {error}") from error


def ops_in(module: ModuleType) -> list[type[Op]]:
    """The ops that a module or its loaded submodules define, and those that it imports, in the order of definition."""
    named = {value for value in vars(module).values() if isinstance(value, OpMeta)}
    classes = [operator.cls for operator in registry.operators()]
    inside = f"{module.__name__}."
    return [cls for cls in classes if issubclass(cls, Op) and (cls in named or f"{cls.__module__}.".startswith(inside))]


def load_op(target: str) -> type[Op]:
    """The class that `MODULE:Class` or `namespace::name` means."""
    if "::" in target:
        return _by_qualname(target)
    name, attribute = _split(target)
    module = load_module(name)
    known = [cls.__qualname__ for cls in ops_in(module)]
    if not attribute:
        raise CommandError(f"name one op, as in {name}:Class. {name} has: {', '.join(known) or 'no ops'}.")
    found: object = module
    for part in attribute.split("."):
        try:
            found = getattr(found, part)
        except (AttributeError, ImportError):
            raise CommandError(f"{name} has no {attribute}.{suggest(attribute, known)}") from None
    cls = found if isinstance(found, type) else type(found)
    if not issubclass(cls, Op):
        raise CommandError(f"{target} is no subclass of declop.Op.{suggest(attribute, known)}")
    return cls


def load_ops(target: str) -> list[type[Op]]:
    """The one op that the target names, or all those of a module. Never none."""
    if "::" in target or _split(target)[1]:
        return [load_op(target)]
    found = ops_in(load_module(target.removesuffix(":")))
    if not found:
        raise CommandError(f"{target} has no ops. Name the module that defines them.")
    return found


def _split(target: str) -> tuple[str, str]:
    name, colon, attribute = target.rpartition(":")
    return (name, attribute) if colon and os.sep not in attribute else (target, "")


def _by_qualname(qualname: str) -> type[Op]:
    """The default namespace is the package's name, so that package is worth a try."""
    with contextlib.suppress(LookupError):
        return lookup(qualname)
    package = qualname.partition("::")[0]
    _search(Path.cwd())
    if package.isidentifier() and package not in sys.modules and importlib.util.find_spec(package) is not None:
        load_module(package)
    try:
        return lookup(qualname)
    except LookupError as error:
        raise CommandError(f"{error}\nTo import a module here, pass --import MODULE.") from None
