"""The frozen record of everything that a class says about its op. All later steps read this, and not the class."""

from __future__ import annotations

import enum
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

import attrs
import torch

from .._errors import Place
from .._types.handles import holds_opaque
from .._types.kind import Kind

Function: TypeAlias = Callable[..., Any]
Style: TypeAlias = inspect._ParameterKind
Autocast: TypeAlias = Literal["lower", "float32", "promote"] | torch.dtype

NO_DEFAULT = inspect.Parameter.empty


@attrs.frozen
class Parameter:
    """An argument of `forward`, or a field."""

    name: str
    kind: Kind
    style: Style = Style.POSITIONAL_OR_KEYWORD
    default: object = NO_DEFAULT

    @property
    def by_keyword(self) -> bool:
        return self.style in (Style.KEYWORD_ONLY, Style.VAR_KEYWORD)


@attrs.frozen(eq=False)
class Method:
    """A function that takes `forward`'s parameters."""

    name: str
    function: Function
    place: Place
    takes_needs: bool = False
    takes_mode: bool = False
    takes_out: bool = False
    signature: inspect.Signature | None = None
    """Only `forward` has it, for `help`."""


@attrs.frozen
class Declarations:
    """What a kernel needs, by the options of `declop.kernel`."""

    requires: tuple[str, ...] = ()
    dtypes: tuple[torch.dtype, ...] = ()
    """Empty for any."""
    contiguous: bool = False
    deterministic: bool = True
    numpy: bool = False


@attrs.frozen(eq=False)
class Kernel:
    method: Method
    target: str | type
    """A dispatch key, a Tensor subclass or a dispatch mode."""
    priority: int = 0
    when: Function | None = None
    declared: Declarations = Declarations()
    backward: BackwardKernel | None = None
    """For a kernel of the op `<name>_backward`, the backward kernel that it runs."""
    refusal: Callable[[list[Any], Function | None], str | None] | None = None
    """Such a kernel must unpack its flat call to test its declarations, and the `when` that it is given."""


class Source(enum.Enum):
    """What a parameter of `backward`, `save` or `jvp` can name."""

    ARGUMENT = "argument"
    NEW = "new"
    GRAD = "grad"
    RESULT = "result"
    RESIDUALS = "residuals"
    SAVED = "saved"
    NEEDS = "needs"
    SHAPES = "shapes"


class RuleParameter(NamedTuple):
    name: str
    style: Style
    source: Source
    argument: int = -1
    """Which argument of `forward`, where the source is about one."""


@attrs.frozen(eq=False)
class Rule:
    """A function that picks its parameters by name."""

    name: str
    function: Function
    place: Place
    parameters: tuple[RuleParameter, ...]
    consumes: bool = False
    """It may overwrite the residuals."""
    width: int | None = None
    """The length of the tuple that its first parameter is annotated with."""
    overwrites: frozenset[str] = frozenset()
    """Its other parameters that are annotated `Mut`, with "" for the first. It gets copies of those."""
    derived_slots: tuple[int, ...] = ()
    """For a higher-order op, the slots whose gradients it takes from `forward`. It is told first which need one,
    and which results have a gradient."""
    kernels: tuple[BackwardKernel, ...] = ()
    """Where it stands for several backward kernels, or for one with conditions: those, in the order of priority."""
    first: str = ""
    """The name of the parameter that gets the gradient or the tangents, if there is one."""

    def takes(self, source: Source, argument: int = -1) -> bool:
        return any(want.source is source and want.argument == argument for want in self.parameters)


@attrs.frozen(eq=False)
class BackwardKernel:
    method: Rule
    """Its name is "forward" for the last resort that differentiates `forward`."""
    target: str
    priority: int = 0
    when: Function | None = None
    declared: Declarations = Declarations()


@attrs.frozen
class Options:
    """The class keywords that a subclass inherits."""

    mutates: Literal["unknown"] | None = None
    autocast: Autocast | None = None
    random: bool = False
    effects: bool = False
    surrogate: bool = False
    inline: bool = False
    recompute: bool = True
    gufunc: str | None = None
    linear: str | None = None
    tags: tuple[torch.Tag, ...] = ()


@attrs.frozen
class Identity:
    namespace: str
    name: str
    overload: str = ""
    schema: str | None = None
    existing: bool = False
    override: bool = False

    @property
    def qualname(self) -> str:
        return f"{self.namespace}::{self.name}.{self.overload}" if self.overload else f"{self.namespace}::{self.name}"


@attrs.frozen(eq=False)
class Definition:
    title: str
    """The name of the class, as errors give it."""
    place: Place
    identity: Identity
    options: Options
    parameters: tuple[Parameter, ...]
    fields: tuple[Parameter, ...]
    result: Kind
    forward: Method
    has_body: bool
    """False where `forward` is a signature alone."""
    residuals: Kind | None = None
    kernels: tuple[Kernel, ...] = ()
    fake: Method | None = None
    backward: Rule | None = None
    own_backward_kernels: tuple[BackwardKernel, ...] = ()
    backward_kernels: Mapping[str, Rule] = attrs.Factory(dict)
    """By dispatch key, one rule for all its backward kernels. Registration adds those of plug-ins."""
    save: Rule | None = None
    saved: Kind | None = None
    """What `save` returns, where a backward kernel takes it."""
    jvp: Rule | None = None
    vmap: Method | None = None
    flops: Method | None = None
    sharding: Function | None = None
    samples: Function | None = None

    @property
    def mutates(self) -> bool:
        return any(parameter.kind.mutable for parameter in self.parameters)

    @functools.cached_property
    def is_random(self) -> bool:
        """Whether it may draw random numbers, from torch's generator or from one that it is given."""
        kinds = (kind for parameter in self.parameters + self.fields for kind in parameter.kind.walk())
        return self.options.random or any(getattr(kind, "cls", None) is torch.Generator for kind in kinds)

    @property
    def why_not_rerun(self) -> str | None:
        """Why no derivative may be taken from a second run of `forward`, as far as the class shows."""
        if not self.has_body:
            return "forward has no body"
        if self.options.surrogate:
            return "surrogate=True says that forward's derivative is not the one to use"
        if self.is_random:
            return "a second run of forward would draw other random numbers"
        return "a second run of forward would repeat its effects" if self.options.effects else None

    @property
    def takes_opaque(self) -> bool:
        return any(holds_opaque(each.kind) for each in self.parameters + self.fields)

    @property
    def is_pure(self) -> bool:
        """It writes to no argument, draws no random numbers and has no effects."""
        return not (self.is_random or self.options.effects or self.mutates)

    @property
    def may_run_once(self) -> bool:
        """Whether its gradients may come from the one run of `forward`, under autograd."""
        is_asked = self.is_random or self.options.effects or not self.options.recompute
        return is_asked and not self.has_written_derivative

    @property
    def may_overwrite_residuals(self) -> bool:
        return any(rule.consumes for rule in filter(None, [self.backward, *self.backward_kernels.values()]))

    @property
    def has_written_derivative(self) -> bool:
        return bool(self.backward or self.backward_kernels or self.jvp)
