"""Kernels that are added from outside the class, with `@declop.kernel(..., of=...)`."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from .._dispatch.operator import Operator
from .._errors import DefinitionError
from .._read import backward_kernels, inheritance
from .._read.definition import BackwardKernel, Definition, Function, Kernel
from .._read.marks import KernelMark
from .._read.methods import Template, as_function, check_ties, rank_of
from .._read.rules import RuleReader
from .._read.statement import is_same_module
from .._types.annotations import Site
from .._types.scope import Scope
from . import borrowed

_ATTRIBUTE = "_declop_plugins"


class Plugin(NamedTuple):
    kernel: Kernel | BackwardKernel
    module: str
    qualname: str
    run: object
    """Its module's spec, which is another object each time that the module is loaded."""

    def replaces(self, other: Plugin) -> bool:
        """Whether this is a later run of the code that added the other."""
        if self.module != other.module or self.run is not other.run:
            return is_same_module(self.module, other.module)
        if self.qualname != other.qualname or self.kernel.target != other.kernel.target:
            return False
        # One function may be marked twice, and one factory may make several.
        may_be_several = "<" in self.qualname or self.kernel.method.function is other.kernel.method.function
        return self.kernel.priority == other.kernel.priority or not may_be_several


def read(operator: Operator, function: Function, mark: KernelMark) -> Plugin:
    inner = inspect.unwrap(function)
    name, scope = getattr(function, "__name__", type(function).__name__), getattr(inner, "__globals__", {})
    if name == "forward" or (mark.backward and name in ("backward", "save", "jvp")):
        raise DefinitionError(f"A kernel of {operator.title} cannot be called {name}, which is taken. Rename it.")
    if inspect.isfunction(function):
        as_function(operator.title, name, function)
    site = Site("", Scope(scope))
    kernel = _kernel(operator.definition, name, function, mark, site)
    from .._read import check_annotations

    check_annotations.check(operator.definition, kernel if isinstance(kernel, Kernel) else kernel.method, site)
    qualname = getattr(function, "__qualname__", f"<{id(function)}>")
    return Plugin(kernel, getattr(function, "__module__", ""), qualname, scope.get("__spec__"))


def _kernel(own: Definition, name: str, function: Function, mark: KernelMark, site: Site) -> Kernel | BackwardKernel:
    if not mark.backward:
        return Template(own.title, own.forward, own.parameters).kernel(name, function, mark, site)
    if not any(parameter.kind.differentiable for parameter in own.parameters):
        raise DefinitionError(f"{name} could never run: no argument of {own.title} is a differentiable tensor.")
    reader = RuleReader(own.title, own.parameters, own.result, own.residuals is not None, own.save is not None)
    return backward_kernels.read(own.title, reader.rule(name, function, site), mark, own.result)


def of(cls: type) -> tuple[Plugin, ...]:
    """Those that were added to this very class."""
    found: tuple[Plugin, ...] = vars(cls).get(_ATTRIBUTE, ())
    return found


def store(cls: type, plugins: Sequence[Plugin]) -> None:
    setattr(cls, _ATTRIBUTE, tuple(plugins))


def _own(operator: Operator) -> list[Kernel | BackwardKernel]:
    return [*operator.definition.kernels, *operator.definition.own_backward_kernels]


def kernels_of(operator: Operator) -> tuple[Kernel | BackwardKernel, ...]:
    """The class's kernels, its plug-ins, and those of parents that mean the same. A subclass's own win a tie."""
    cls = operator.cls
    kernels = [*_own(operator), *(plugin.kernel for plugin in of(cls))]
    check_ties(operator.title, kernels)
    for parent in cls.__mro__[1:]:
        offered, their = [plugin.kernel for plugin in of(parent)], vars(parent).get("_declop")
        if their is not None and their.definition.identity.existing and not operator.definition.identity.existing:
            offered.append(borrowed.for_subclasses(their))
        if offered and inheritance.means_the_same(cls, parent):
            taken = {rank_of(kernel) for kernel in kernels}
            kernels += [kernel for kernel in offered if rank_of(kernel) not in taken]
    return tuple(kernels)


def ops_under(cls: Any) -> Iterator[Operator]:
    """The ops of a class and of all its subclasses. One with several parents may come more than once."""
    if cls._declop is not None:
        yield cls._declop
    for subclass in reversed(type.__subclasses__(cls)):
        yield from ops_under(subclass)


def hand_over(old: Operator, new: Operator) -> list[Plugin]:
    """Hand a redefined op the plug-ins that still compute what it means. Gives those of other modules that do not."""
    plugins = of(old.cls)
    if not plugins:
        return []
    module = new.cls.__module__
    spec = getattr(inspect.getmodule(new.cls), "__spec__", None)
    is_same = old.signature.schema == new.signature.schema and inheritance.has_same_code(old.cls, new.cls)
    taken = {rank_of(kernel) for kernel in _own(new)}
    own = [plugin for plugin in plugins if is_same_module(plugin.module, module)]
    kept = []
    if is_same and old.cls is new.cls:  # a method was assigned
        kept = list(plugins)
    elif is_same and "<locals>" not in new.cls.__qualname__:
        free = [plugin for plugin in plugins if rank_of(plugin.kernel) not in taken]
        # A module that is loading again will add its own.
        kept = [plugin for plugin in free if plugin not in own or (plugin.module == module and plugin.run is spec)]
    store(new.cls, kept)
    return [plugin for plugin in plugins if plugin not in kept and plugin not in own]
