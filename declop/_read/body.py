"""`read_class`: it builds the `Definition` from the methods, fields and keywords of a class, and checks them."""

from __future__ import annotations

import inspect
import sys
import types
import typing
from collections.abc import Callable, Collection, Mapping
from typing import Any

import attrs

from .._errors import DefinitionError, Place, place_of, unwrapped
from .._markers import Mark
from .._torch import keys
from .._types.annotations import Site
from .._types.collections import Items, OptionalItems
from .._types.kind import Kind
from .._types.leaves import Nothing, TensorKind
from .._types.records import Tuple
from .._types.scope import Scope
from .._types.unions import Union
from . import backward_kernels, code
from .definition import Definition, Function, Identity, Method, Options, Parameter, Source, Style
from .inheritance import Member, is_method_name, methods_of
from .marks import KernelMark, marks_of
from .methods import Template, as_function, check_ties, parameters_after, signature_of
from .parameters import blaming, check_returned_arguments, is_needs, read_fields, read_parameter, read_result
from .rules import RuleReader, read_saved


@attrs.frozen
class Statement:
    """A class, with the keywords, the place and the local names of its `class` statement."""

    cls: type
    place: Place
    identity: Identity
    options: Options
    concrete: Collection[type]
    """The bases that are ops themselves."""
    names: tuple[Mapping[str, Any], ...]
    """The local names that its annotations, and those that it inherits, can see."""
    read_first: Callable[[inspect.Parameter, Site], Parameter] = read_parameter
    """Reads the first parameter of `forward`, which for a higher-order op is a function."""


class _Reader:
    def __init__(self, statement: Statement) -> None:
        self.statement, self.cls, self.title = statement, statement.cls, statement.cls.__name__
        self.members = methods_of(self.cls, statement.concrete)
        self.functions = {name: as_function(self.title, name, member.value) for name, member in self.members.items()}
        self.signature = signature_of(self.title, "forward", self.functions["forward"])
        self.types: dict[type, dict[str, object]] = {}
        """For each class, the types that its body defines."""
        self.sites: dict[object, Site] = {}
        self.variables = _type_arguments(self.cls)

    def site(self, owner: type, function: Function | None = None) -> Site:
        module = getattr(sys.modules.get(owner.__module__), "__dict__", {})
        inner = unwrapped(function) if function else None
        parameters = (*getattr(owner, "__type_params__", ()), *getattr(inner, "__type_params__", ()))
        if owner not in self.types:
            members = ((name, value) for name, value in vars(owner).items() if type(value) is not types.FunctionType)
            self.types[owner] = {name: value for name, value in members if _is_type(name, value)}
        own = self.types[owner] | {parameter.__name__: parameter for parameter in parameters}
        scope = Scope(getattr(inner, "__globals__", module), own, *self.statement.names)
        has_schema = self.statement.identity.schema is not None or self.statement.identity.existing
        return Site("", scope, self.variables, has_schema=has_schema)

    def site_of(self, name: str) -> Site:
        owner, function = self.members[name].owner, unwrapped(self.functions[name])
        key = owner, id(getattr(function, "__globals__", None)), getattr(function, "__type_params__", ())
        if key not in self.sites:
            self.sites[key] = self.site(owner, function)
        return self.sites[key]

    def template(self) -> Template:
        function, site = self.functions["forward"], self.site_of("forward")
        place = place_of(function)
        written = parameters_after(self.title, "forward", function, "self", signature=self.signature)
        if self.statement.options.mutates:
            site = site._replace(marks=frozenset({Mark.MUT}))
        with blaming(f"{self.title}.forward ({place})"):
            needs = [parameter for parameter in written if is_needs(parameter, site)]
            readers = [self.statement.read_first, *[read_parameter] * len(written)]
            parameters = tuple(read(p, site) for read, p in zip(readers, written) if p not in needs)
        if needs and needs[0].kind is not Style.KEYWORD_ONLY:
            raise DefinitionError(f"{self.title}.forward ({place}): write needs as `*, needs: Needs = Needs()`.")
        return Template(
            self.title, Method("forward", function, place, bool(needs), signature=self.signature), parameters
        )

    def marks(self, name: str, member: Member) -> tuple[KernelMark, ...]:
        """A method that is named after a device needs no mark."""
        marks, key = marks_of(member.value), keys.method_key(name.removeprefix("backward_"))
        is_backward = name.startswith("backward_") and key is not None
        if marks and is_method_name(name) and (key is None or (is_backward and not marks[0].backward)):
            remedy = "Add backward=True to its mark" if is_backward else "Give it another name"
            raise DefinitionError(f"{self.title}.{name} is a rule, so it cannot be a kernel too. {remedy}.")
        if len({mark.backward for mark in marks}) > 1:
            raise DefinitionError(f"{self.title}.{name} has backward=True in only some of its marks. Give it to all.")
        return marks or ((KernelMark(key, 0, None, backward=is_backward),) if key else ())

    def definition(self) -> Definition:
        statement, title, functions = self.statement, self.title, self.functions
        template = self.template()
        forward = template.forward
        with blaming(f"{title}.forward ({forward.place})"):
            result, residuals = read_result(self.signature.return_annotation, self.site_of("forward"))
            check_returned_arguments(result, template.parameters)
        marks = [(name, mark) for name, member in self.members.items() for mark in self.marks(name, member)]
        kernels = tuple(
            template.kernel(n, functions[n], mark, self.site_of(n)) for n, mark in marks if not mark.backward
        )
        check_ties(title, kernels)
        reader = RuleReader(title, template.parameters, result, residuals is not None, "save" in functions)
        names = {"backward", "save", "jvp", *(name for name, mark in marks if mark.backward)}
        rules = {name: reader.rule(name, functions[name], self.site_of(name)) for name in functions if name in names}
        own = tuple(backward_kernels.read(title, rules[name], mark, result) for name, mark in marks if mark.backward)
        check_ties(title, own)
        may_lack_body = kernels or statement.identity.existing or not isinstance(result, Nothing)
        is_empty = may_lack_body and code.is_empty(forward.function)
        definition = Definition(
            title=title,
            place=statement.place,
            identity=statement.identity,
            options=statement.options,
            parameters=template.parameters,
            fields=read_fields(self.cls, self.site),
            result=result,
            residuals=residuals,
            forward=forward,
            has_body=not (is_empty or code.only_raises(forward.function)),
            kernels=kernels,
            fake=self.optional(template, "fake"),
            flops=self.optional(template, "flops"),
            vmap=self.optional(template, "vmap", "dims"),
            backward=rules.get("backward"),
            own_backward_kernels=own,
            save=rules.get("save"),
            jvp=rules.get("jvp"),
            sharding=functions.get("sharding"),
            samples=functions.get("samples"),
        )
        if not own:
            return definition
        by_key = backward_kernels.by_backend(definition, own)
        user = next((rule for rule in by_key.values() if rule.takes(Source.SAVED)), None)
        saved = read_saved(title, rules["save"], user, self.site_of("save")) if user else None
        return attrs.evolve(definition, backward_kernels=by_key, saved=saved)

    def check_annotations(self, definition: Definition) -> None:
        """Each method once. Those of a parent that is an op were checked there."""
        kernels = {kernel.method.name: kernel for kernel in definition.kernels}
        rules = [definition.fake, definition.flops, definition.vmap, definition.backward, definition.save]
        rules += [definition.jvp, *(kernel.method for kernel in definition.own_backward_kernels)]
        for name, member in {**kernels, **{rule.name: rule for rule in rules if rule}}.items():
            if self.members[name].owner not in self.statement.concrete:
                from . import check_annotations

                check_annotations.check(definition, member, self.site_of(name))

    def optional(self, template: Template, name: str, *leading: str) -> Method | None:
        if name not in self.functions:
            return None
        return template.method(name, self.functions[name], self.site_of(name), *leading)


def _is_type(name: str, value: object) -> bool:
    if name.startswith(("__", "_declop", "_abc")):
        return False
    return isinstance(value, type) or typing.get_origin(value) is not None or type(value).__module__ == "typing"


def _type_arguments(cls: type) -> dict[object, object]:
    """What the TypeVars of generic bases stand for in this class."""
    variables: dict[object, object] = {}
    for owner in cls.__mro__:
        for base in vars(owner).get("__orig_bases__", ()):
            for variable, value in zip(getattr(typing.get_origin(base), "__parameters__", ()), typing.get_args(base)):
                if value is not variable:
                    variables.setdefault(variable, value)
    return variables


def _check(definition: Definition) -> None:
    """Refuse parts of a class that are each valid, but do not fit together."""
    title, options = definition.title, definition.options
    where = f"{title} ({definition.place})"
    arguments = [parameter.name for parameter in definition.parameters]
    if definition.forward.takes_needs:
        arguments.append("needs")
    for field in definition.fields:
        if field.name in arguments:
            raise DefinitionError(f"{where}: {field.name} is both a field and an argument of forward. Rename one.")
    returns = definition.result.columns or definition.residuals
    if not (returns or definition.mutates or options.effects or definition.identity.existing):
        problem = "returns nothing, mutates nothing and declares no effects, so a compiler would drop its calls"
        raise DefinitionError(f"{where} {problem}.\nMark what it writes with Mut[...], or pass effects=True.")
    backward = definition.backward or next(iter(definition.backward_kernels.values()), None)
    if options.surrogate and backward is None:
        problem = "surrogate=True says that backward is not forward's derivative"
        raise DefinitionError(f"{where}: {problem}. Write backward.")
    if backward and not any(parameter.kind.differentiable for parameter in definition.parameters):
        problem = "could never run: no argument is a differentiable tensor"
        raise DefinitionError(f"{title}.{backward.name} ({backward.place}) {problem}. Remove it, or a NoGrad mark.")
    if definition.samples is not None:
        parameters_after(title, "samples", definition.samples, "self", "device")
    if options.linear is not None:
        _check_linear(definition, options.linear)


def _is_vector(kind: Kind) -> bool:
    if isinstance(kind, TensorKind):
        return kind.differentiable
    return isinstance(kind, Items | OptionalItems | Union | Nothing) or (isinstance(kind, Tuple) and kind.cls is tuple)


def _check_linear(definition: Definition, name: str) -> None:
    options, kinds = definition.options, {parameter.name: parameter.kind for parameter in definition.parameters}
    offered = [other for other, kind in kinds.items() if kind.differentiable]
    writes = any(column.mutable and not column.is_scratch for kind in kinds.values() for column in kind.columns)
    again = "and its derivatives would be further calls of it"
    if name not in offered:
        problem = f"{name} is no differentiable tensor" if name in kinds else f"forward has no argument {name}"
        remedy = f"Name one of: {', '.join(offered)}" if offered else "Remove linear=, or a NoGrad mark"
    elif not all(map(_is_vector, kinds[name].walk())):
        problem = f"{name} is {kinds[name].label}, so not all of it need be linear"
        remedy = "Pass the linear part as an argument of its own: a Tensor, or a list or tuple of them"
    elif not definition.result.differentiable:
        problem, remedy = "its result holds no differentiable tensor", "Remove linear=, or a NoGrad mark"
    elif writes:
        problem, remedy = f"it writes to an argument, {again}", "Return the new value, or remove linear="
    elif definition.is_random:
        problem, remedy = f"it draws random numbers, {again}", "Draw outside the op and pass them in, or remove linear="
    elif options.effects:
        problem, remedy = f"it has effects, {again}", "Move the effects to another op, or remove linear="
    elif options.surrogate:
        problem, remedy = "surrogate=True says that backward is not its adjoint", "Remove one of the two"
    else:
        return
    raise DefinitionError(f"{definition.title} ({definition.place}) has linear={name!r}, but {problem}.\n{remedy}.")


def read_class(statement: Statement) -> Definition:
    reader = _Reader(statement)
    definition = reader.definition()
    _check(definition)
    reader.check_annotations(definition)
    return definition
