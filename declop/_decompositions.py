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

    Ops that a `forward` calls are replaced too. With no argument, the table holds every op that is defined.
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
