"""Kernels, `fake`, `flops` and `vmap`: the methods that take `forward`'s parameters."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import types
from collections.abc import Collection, Sequence
from typing import Any

import attrs

from .._errors import DefinitionError, place_of, unwrapped
from .._torch import tracing
from .._types import lazy_annotations
from .._types.annotations import Site, UnknownType
from .._types.kind import Mismatch
from .._types.lazy_annotations import annotations_of
from . import code
from .definition import NO_DEFAULT, BackwardKernel, Function, Kernel, Method, Parameter, Style
from .marks import KernelMark
from .parameters import read_parameter

_POSITIONAL = (Style.POSITIONAL_ONLY, Style.POSITIONAL_OR_KEYWORD)
_PLAIN = (int, float, bool, str)


def as_function(title: str, name: str, member: Any) -> Function:
    """A function that takes the op first, whatever sort of attribute the method is."""
    if isinstance(member, types.FunctionType):
        function: Function = member
    else:
        if isinstance(member, functools.partial):  # Python binds one to the instance only from 3.14 on.
            takes_self = next(iter(signature_of(title, name, member).parameters), None) == "self"
            member = functools.partialmethod(member) if takes_self else staticmethod(member)
        bind = getattr(member, "__get__", lambda op, cls: member)
        example = bind(object(), object) if not isinstance(member, property) else None
        if not callable(example):
            raise DefinitionError(f"{title}.{name} must be a method, but is {member!r}. Give it another name.")

        @functools.wraps(example)
        def function(op: object, /, *args: object, **kwargs: object) -> Any:
            return bind(op, type(op))(*args, **kwargs)

        signature = signature_of(title, name, example)
        first = inspect.Parameter("_op", Style.POSITIONAL_ONLY)
        vars(function)["__signature__"] = signature.replace(parameters=[first, *signature.parameters.values()])
    yields = inspect.isgeneratorfunction(function) and name not in ("samples", "sharding")
    if yields or inspect.iscoroutinefunction(function):
        raise DefinitionError(f"{title}.{name} ({place_of(function)}) must return its result, not yield or await it.")
    return function


def signature_of(title: str, name: str, function: Function) -> inspect.Signature:
    try:
        return lazy_annotations.signature(function)
    except (TypeError, ValueError) as error:
        if inspect.isfunction(unwrapped(function)):  # from Python 3.14 on, its annotations are evaluated only now
            problem = f"{title}.{name} ({place_of(function)}) has an annotation that cannot be evaluated"
            raise DefinitionError(f"{problem}.\n{error}") from error
        remedy = "Wrap it in a method that names its parameters."
        raise DefinitionError(f"{title}.{name} has no signature. {remedy}") from None


def parameters_after(
    title: str, name: str, function: Function, *leading: str, signature: inspect.Signature | None = None
) -> list[inspect.Parameter]:
    """The parameters that follow `leading`, which go by position under any name."""
    parameters = list((signature or signature_of(title, name, function)).parameters.values())
    if len(parameters) < len(leading) or any(p.kind not in _POSITIONAL for p in parameters[: len(leading)]):
        problem = f"must begin with the parameters ({', '.join(leading)}), but takes {show(parameters)}"
        remedy = "Add them; a decorator must use functools.wraps."
        raise DefinitionError(f"{title}.{name} ({place_of(function)}) {problem}. {remedy}")
    return parameters[len(leading) :]


def show(parameters: Sequence[inspect.Parameter | Parameter]) -> str:
    words: list[str] = []
    for parameter in parameters:
        style = parameter.style if isinstance(parameter, Parameter) else parameter.kind
        if style is Style.KEYWORD_ONLY and not any(word.startswith("*") for word in words):
            words.append("*")
        words.append({Style.VAR_POSITIONAL: "*", Style.VAR_KEYWORD: "**"}.get(style, "") + parameter.name)
    return f"({', '.join(words)})"


@attrs.frozen
class Template:
    """`forward`'s parameters, which kernels and other such methods must repeat."""

    title: str
    forward: Method
    parameters: tuple[Parameter, ...]

    def method(
        self, name: str, function: Function, site: Site | None = None, *leading: str, extras: Collection[str] = ()
    ) -> Method:
        """With a `site`, annotations and defaults are compared too. `extras` are other parameters that it may take."""
        if not leading and code.repeats_header(function, self.forward.function):
            return Method(name, function, place_of(function), self.forward.takes_needs)
        written = parameters_after(self.title, name, function, "self", *leading)
        own = {parameter.name for parameter in self.parameters}
        allowed = {"needs", *extras} if self.forward.takes_needs else set(extras)
        extra = {p.name for p in written[len(self.parameters) :] if p.name in allowed and p.name != "out"}
        extra |= {p.name for p in written if p.kind is Style.KEYWORD_ONLY and p.name in allowed}
        extra -= own
        rest = [parameter for parameter in written if parameter.name not in extra]
        method = Method(name, function, place_of(function), "needs" in extra, "mode" in extra, "out" in extra)
        if not all(_fits(actual, expected) for actual, expected in itertools.zip_longest(rest, self.parameters)):
            raise self._differs(method, show(self.parameters), show(rest), "the same names in the same order")
        if site is not None:
            self._compare(method, rest, site)
        return method

    def _compare(self, method: Method, written: Sequence[inspect.Parameter], site: Site) -> None:
        annotations = annotations_of(self.forward.function)
        for actual, expected in zip(written, self.parameters):
            if actual.default is not NO_DEFAULT and not _same_default(actual.default, expected):
                default = "" if expected.default is NO_DEFAULT else f"={expected.default!r}"
                ours, theirs = expected.name + default, f"{actual.name}={actual.default!r}"
                raise self._differs(method, ours, theirs, "the same default, or none")
            if actual.annotation in (inspect.Parameter.empty, annotations.get(actual.name)):
                continue
            with contextlib.suppress(UnknownType, Mismatch):  # a looser annotation, such as Any, does no harm
                kind = read_parameter(actual, site).kind
                types_differ = expected.kind.exact and kind.exact and expected.kind.exact is not kind.exact
                if types_differ or (expected.kind.holds_tensors and kind.exact in _PLAIN):
                    ours, theirs = (f"{actual.name} is {k.label}" for k in (expected.kind, kind))
                    raise self._differs(method, ours, theirs, "the same annotation, or none")

    def _differs(self, method: Method, expected: str, actual: str, remedy: str) -> DefinitionError:
        problem = f"{self.title}.{method.name} does not take the parameters of {self.title}.forward"
        width, rows = max(len(method.name), len("forward")), [(self.forward, expected), (method, actual)]
        table = "".join(f"  {each.name:{width}} ({each.place}): {text}\n" for each, text in rows)
        return DefinitionError(f"{problem}.\n{table}Give {method.name} {remedy}.")

    def kernel(self, name: str, function: Function, mark: KernelMark, site: Site | None = None) -> Kernel:
        is_mode = isinstance(mark.target, type) and issubclass(mark.target, tracing.DispatchMode)
        kernel = Kernel(self.method(name, function, site, extras=("out", "mode") if is_mode else ("out",)), *mark[:4])
        if mark.when is not None:
            self._check_predicate(name, mark.when)
        return kernel

    def _check_predicate(self, name: str, when: Function) -> None:
        positional = [None for p in self.parameters if p.style in _POSITIONAL]
        keywords = {p.name: None for p in self.parameters if p.style is Style.KEYWORD_ONLY}
        try:
            lazy_annotations.signature(when).bind(None, *positional, **keywords)
        except ValueError:  # a builtin with no signature
            pass
        except TypeError as error:
            problem = f"its `when` ({place_of(when)}) cannot be called with the op and {show(self.parameters)}: {error}"
            raise DefinitionError(f"{self.title}.{name}: {problem}. Give it the parameters of a kernel.") from None


def _fits(actual: inspect.Parameter | None, expected: Parameter | None) -> bool:
    if actual is None or expected is None or actual.name != expected.name:
        return False
    if expected.style in _POSITIONAL:
        return actual.kind in _POSITIONAL
    if expected.style is Style.KEYWORD_ONLY:
        return actual.kind in (Style.KEYWORD_ONLY, Style.POSITIONAL_OR_KEYWORD)
    return actual.kind is expected.style


def _same_default(default: object, expected: Parameter) -> bool:
    if default is expected.default or default is ...:
        return True
    if expected.default is NO_DEFAULT:
        return False
    try:
        return repr(expected.kind.flatten(default)) == repr(expected.kind.flatten(expected.default))
    except Mismatch:
        return False


def rank_of(kernel: Kernel | BackwardKernel) -> object:
    """No two kernels of an op may have the same."""
    return type(kernel), kernel.target, kernel.priority


def check_ties(title: str, kernels: Sequence[Kernel | BackwardKernel]) -> None:
    seen: dict[object, Kernel | BackwardKernel] = {}
    for kernel in kernels:
        other = seen.setdefault(rank_of(kernel), kernel)
        if other is not kernel:
            target = getattr(kernel.target, "__name__", kernel.target)
            sort = "backward kernels" if isinstance(kernel, BackwardKernel) else "kernels"
            problem = f"{title} has two {sort} for {target} with priority {kernel.priority}"
            both = "".join(f"  {each.method.name} ({each.method.place})\n" for each in (other, kernel))
            remedy = "Give one of them another priority: @declop.kernel(..., priority=...)."
            raise DefinitionError(f"{problem}.\n{both}{remedy}")
