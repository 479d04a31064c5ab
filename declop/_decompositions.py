"""Tables that take ops out of an exported program."""

from __future__ import annotations

from collections.abc import Callable

from ._compile import decompose
from ._dispatch import registry
from ._errors import DeclopError
from ._op import Op, operator_of
from ._torch.export import AnyOperator


def decompositions(*ops: Op | type[Op]) -> dict[AnyOperator, Callable[..., object]]:
    """A table for `ExportedProgram.run_decompositions`, which replaces these ops by their `forward`.

    >>> import declop, torch
    >>> class Double(declop.Op):
    ...     def forward(self, x: torch.Tensor) -> torch.Tensor:
    ...         return x * 2
    >>> program = torch.export.export(declop.as_module(Double()), (torch.ones(2),))
    >>> plain = program.run_decompositions(declop.decompositions(Double))
    >>> [str(node.target) for node in plain.graph.nodes if node.op == "call_function"]
    ['aten.mul.Tensor']

    Args:
        *ops: Classes or instances. Ops that a `forward` calls are replaced too. With none, it is every defined op.
    """
    chosen = []
    for op in ops:
        operator = operator_of(op)
        current = registry.current(operator.qualname)
        if operator.retired or current is None:
            raise DeclopError(operator.retired or f"{operator.title} ({operator.qualname}) was unregistered.")
        decompose.check(current)
        chosen.append(current)
    own = [operator for operator in registry.operators() if decompose.is_foreign_to_torch(operator)]
    return {operator.overload: decompose.Decomposition(operator) for operator in chosen or own}
