"""The op `<name>_backward`, whose kernels are `backward_cpu`, `backward_cuda` and so on. Graphs hold it whole."""

from __future__ import annotations

import functools

import attrs
from torch import Tensor

from .._dispatch.operator import Operator
from .._lower.inferred import infer
from .._markers import Mark
from .._read.definition import Definition, Identity, Kernel, Method, Options, Parameter, Rule
from .._types.annotations import Site, read
from .._types.kind import Kind
from .._types.scope import Scope
from . import serialized_backward
from .written_backward import run_rule, with_copied_residuals


class _NoFields:
    pass


@functools.cache
def _types() -> tuple[tuple[Parameter, ...], Kind]:
    site = Site("result", Scope({}), marks=frozenset({Mark.NO_GRAD}))
    types = {"grads": list[Tensor], "saved": list[Tensor], "sizes": list[int], "outline": str}
    parameters = tuple(Parameter(name, read(kind, attrs.evolve(site, path=name))) for name, kind in types.items())
    return parameters, read(list[Tensor], site)


def _kernel(operator: Operator, rule: Rule) -> Method:
    def run(_: object, grads: list[Tensor], saved: list[Tensor], sizes: list[int], text: str) -> list[Tensor]:
        record, output_grads = serialized_backward.deserialize(operator, rule, grads, sizes, text)
        if rule.consumes:  # to a compiler this op writes nothing, so it overwrites only copies
            saved = with_copied_residuals(record, saved)
        return serialized_backward.as_declared(run_rule(record, rule, saved, output_grads), record.wanted())

    return Method(rule.name, run, rule.place)


def make(operator: Operator) -> Operator:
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
        kernels=tuple(Kernel(_kernel(operator, rule), key) for key, rule in own.backward_kernels.items()),
        fake=Method("fake", fake, own.place),
    )
    return Operator(_NoFields, definition, infer(definition), forward_op=operator)
