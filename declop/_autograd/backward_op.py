"""The op `<name>_backward`, whose kernels run the backward kernels of an op. Graphs hold it whole."""

from __future__ import annotations

import functools

import attrs
from torch import Tensor

from .._dispatch import kernel_options
from .._dispatch.operator import Operator
from .._lower.inferred import infer
from .._lower.signature import Flat
from .._markers import Mark
from .._read.definition import (
    BackwardKernel,
    Declarations,
    Definition,
    Function,
    Identity,
    Kernel,
    Method,
    Options,
    Parameter,
)
from .._types.annotations import Site, read
from .._types.kind import Kind
from .._types.scope import Scope
from . import deferred, serialized_backward, written_backward

_MAX_TEXTS = 256


class _NoFields:
    pass


@functools.cache
def _types() -> tuple[tuple[Parameter, ...], Kind]:
    site = Site("result", Scope({}), marks=frozenset({Mark.NO_GRAD}))
    types = {"grads": list[Tensor], "saved": list[Tensor], "sizes": list[int], "outline": str}
    parameters = tuple(Parameter(name, read(kind, site._replace(path=name))) for name, kind in types.items())
    return parameters, read(list[Tensor], site)


def kernels_for(operator: Operator) -> tuple[Kernel, ...]:
    by_key = operator.definition.backward_kernels.items()
    return tuple(
        _kernel(operator, each) for key, rule in by_key for each in rule.kernels or [BackwardKernel(rule, key)]
    )


def _kernel(operator: Operator, kernel: BackwardKernel) -> Kernel:
    rule = kernel.method

    def run(_: object, grads: list[Tensor], saved: list[Tensor], sizes: list[int], text: str) -> list[Tensor]:
        if rule.name == "forward":
            return deferred.run_derived_backward(operator, grads, saved, sizes, text)
        record, output_grads = serialized_backward.deserialize(operator, rule, grads, sizes, text)
        if rule.consumes:  # to a compiler this op writes nothing, so it overwrites only copies
            saved = written_backward.with_copied_residuals(record, saved)
        found = written_backward.run_rule(record, kernel_options.wrap_backward(operator, kernel), saved, output_grads)
        return serialized_backward.as_declared(found, record.wanted())

    def refusal(flat: Flat, when: Function | None) -> str | None:
        grads, saved, sizes, text = flat
        if when is None and kernel.declared == Declarations() and text in known_to_fit:
            return None
        record, output_grads = serialized_backward.deserialize(operator, rule, grads, sizes, text)
        reason = written_backward.refusal(record, kernel, when, saved, output_grads)
        if reason is None and len(known_to_fit) < _MAX_TEXTS:
            known_to_fit.add(text)
        return reason

    known_to_fit: set[str] = set()  # For a kernel with no conditions, that depends on nothing but the text.
    method = Method(rule.name, run, rule.place)
    declared = attrs.evolve(kernel.declared, contiguous=False)  # `run` sees to that
    return Kernel(method, kernel.target, kernel.priority, kernel.when, declared, kernel, refusal)


def make(operator: Operator) -> Operator:
    """It has no kernels yet."""
    own = operator.definition

    def fake(_: object, grads: list[Tensor], saved: list[Tensor], sizes: list[int], text: str) -> list[Tensor]:
        return serialized_backward.fake_grads(operator, grads, saved, sizes, text)

    parameters, result = _types()
    # The ops of an existing namespace are not ours to add to.
    namespace = f"declop_{own.identity.namespace}" if own.identity.existing else own.identity.namespace
    definition = Definition(
        title=f"{own.title}.backward",
        place=own.place,
        identity=Identity(namespace, own.identity.name + "_backward", own.identity.overload),
        options=Options(),
        parameters=parameters,
        fields=(),
        result=result,
        forward=Method("forward", fake, own.place),
        has_body=False,
        fake=Method("fake", fake, own.place),
    )
    return Operator(_NoFields, definition, infer(definition), forward_op=operator)
