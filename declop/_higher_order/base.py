"""The base class of ops that take a function."""

from __future__ import annotations

import collections.abc
import inspect
import typing
from collections.abc import Sequence
from typing import Any

import attrs
import torch
from typing_extensions import dataclass_transform

from .._compile import invalidation
from .._dispatch import autocast
from .._dispatch.operator import Operator
from .._errors import ArgumentError, DefinitionError
from .._lower.lowering import lower
from .._lower.signature import Signature, tensors_in
from .._meta import OpMeta
from .._op import Op
from .._read.body import Statement, read_class
from .._read.definition import NO_DEFAULT, Definition, Parameter, Style
from .._register import registration
from .._torch import higher_order, library, tracing, transforms
from .._types.annotations import Site, UnknownType, peel
from .._types.kind import describe
from . import capture, dynamo_subgraphs, rules, running
from .closure import FUNCTION_SLOTS, FunctionKind
from .node import CALLS, HigherOrderNode, node_for


def _read_function(parameter: inspect.Parameter, site: Site) -> Parameter:
    annotation = peel(parameter.annotation, site)[0]
    origin = typing.get_origin(annotation) or annotation
    is_callable = not isinstance(origin, type) or origin in (Any, object, inspect.Parameter.empty)
    is_callable = is_callable or issubclass(origin, collections.abc.Callable)  # type: ignore[arg-type]
    if not is_callable or parameter.kind > Style.POSITIONAL_OR_KEYWORD or parameter.default is not NO_DEFAULT:
        problem = f"{parameter.name} comes first, so it is the function. It must be positional, and have no default"
        raise UnknownType(f"{problem}: write `def forward(self, fn: Callable[..., Tensor], x: Tensor)`.")
    return Parameter(parameter.name, FunctionKind(parameter.name), parameter.kind)


def _check(definition: Definition) -> None:
    identity, where = definition.identity, f"{definition.title} ({definition.place})"
    faults = [
        (not definition.parameters, "forward takes no function", "Write `def forward(self, fn, x: Tensor)`"),
        (definition.mutates, "it writes to an argument, which a subgraph cannot", "Return the new value"),
        (any(c.is_view for c in definition.result.columns), "a subgraph cannot return a view", "Remove View"),
        (definition.options.effects, "it has effects, which a subgraph cannot", "Move them to an Op"),
        (identity.schema or identity.existing, "a schema has no type for a function", "Remove schema= or existing="),
        (definition.sharding, "its placements depend on the function", "Remove sharding"),
        (definition.options.gufunc is not None, "its shapes depend on the function", "Remove gufunc="),
        (definition.options.linear is not None, "whether it is linear depends on the function", "Remove linear="),
        (any(p.name == CALLS for p in definition.parameters + definition.fields), f"{CALLS} is reserved", "Rename it"),
    ]
    for holds, reason, remedy in faults:
        if holds:
            raise DefinitionError(f"{where} cannot be a HigherOrderOp: {reason}.\n{remedy}.")


@tracing.assume_constant_result
def _is_transformed() -> bool:
    """Inside a torch.func transform, Dynamo cannot make the tensors that a subgraph is traced on."""
    return transforms.active()


@tracing.assume_constant_result
def _is_only_forward(qualname: str) -> bool:
    """Whether the op's `forward`, as plain code, is the op."""
    operator = node_for(qualname).operator
    definition = operator.definition
    invalidation.note_traced(operator)
    rules = operator.kernels, definition.has_written_derivative, definition.vmap, definition.fake, definition.residuals
    return (
        definition.has_body and not any(rules) and not (definition.options.autocast and higher_order.is_autocasting())
    )


class _ClassCall:
    """A call. Dynamo traces this."""

    def __init__(self, signature: Signature, node: HigherOrderNode) -> None:
        self.signature, self.node, self.qualname = signature, node, node.qualname

    @tracing.skip_dynamo_in_callees
    def call(self, op: Any, function: Any, *values: object) -> Any:
        signature = self.signature
        if not callable(function):
            name = signature.arguments[0].parameter.name
            raise ArgumentError(f"{signature.title}: {name} must be a function, but is {describe(function)}.")
        operands: list[Any] = []
        for binding, value in zip(signature.arguments[1:], values):
            operands += binding.flatten(value)
        for binding in signature.fields:
            operands += binding.flatten(getattr(op, binding.parameter.name))
        if signature.needs is not None:
            operands.append([])
        if torch.compiler.is_dynamo_compiling():
            if not _is_transformed():
                return signature.unpack(dynamo_subgraphs.trace_call(self.node, self.qualname, function, operands), ())
            if _is_only_forward(self.qualname):
                args, kwargs = signature.spread([function, *values])
                if not (casting := dynamo_subgraphs.casting_device(operands)):
                    return op.forward(*args, **kwargs)
                with torch.autocast(casting, enabled=False):
                    return op.forward(*args, **kwargs)
            library.break_graph(
                "A HigherOrderOp with kernels, rules or autocast= cannot be compiled inside torch.func."
            )
        return signature.unpack(self._run(function, operands), ())

    def _run(self, function: Any, operands: list[Any]) -> Sequence[Any]:
        operator = self.node.operator
        if not higher_order.wants_nodes(tensors_in(operands)) or higher_order.is_functionalizing():
            return running.run_python(operator, function, operands)
        operands = autocast.cast(operator, [None] * FUNCTION_SLOTS + operands)[FUNCTION_SLOTS:]
        graphs, closed, text = capture.capture(operator, function, operands)
        return self.node.emit(graphs, operands, closed, text)


# Not every type checker lets a metaclass inherit this.
@dataclass_transform(kw_only_default=True, frozen_default=True, field_specifiers=(attrs.field,))
class HigherOrderMeta(OpMeta):
    def _declop_register(cls, statement: Statement) -> None:
        definition = read_class(attrs.evolve(statement, read_first=_read_function))
        _check(definition)
        # Unless it is opaque, as a written fake suggests, a compiler had better see the function.
        options = attrs.evolve(definition.options, inline=definition.options.inline or definition.fake is None)
        definition = rules.with_closed_tensors(attrs.evolve(definition, options=options), lambda: operator)
        signature = lower(definition)
        call = _ClassCall(signature, node_for(definition.identity.qualname)).call
        operator = cls._declop = Operator(cls, definition, signature, python_call=call)
        registration.register(operator)


class HigherOrderOp(Op, metaclass=HigherOrderMeta):
    """An op whose `forward(self, fn, *operands)` takes a function, which tracing keeps as a subgraph.

    >>> import declop, torch
    >>> class Twice(declop.HigherOrderOp):
    ...     def forward(self, fn, x: torch.Tensor) -> torch.Tensor:
    ...         return fn(fn(x))
    >>> Twice.apply(lambda x: x * 3, torch.ones(2))
    tensor([9., 9.])

    Kernels and rules get the function as `forward` does. Gradients reach the tensors that it closes over.
    """

    __module__ = "declop"
