"""What must be arranged when a tracer writes a call into a graph, so that the graph will run it as eager mode does."""

from __future__ import annotations

from .._dispatch import check_outputs
from .._dispatch.operator import Operator
from .._lower.signature import Flat, tensors_in
from .._torch import patches
from .._types.results import ENCODED_VALUES


def note_call(operator: Operator, flat: Flat, returns: Flat) -> None:
    """`returns` is what the fake has given the tracer."""
    check_outputs.note_traced(operator, flat, returns)
    has_values = any(column is ENCODED_VALUES or not column.is_tensor for column in operator.signature.returns)
    if returns and may_give_placeholders(operator) and (has_values or not tensors_in(returns)):
        # Nothing in the graph may use the node, but only running it shows whether those constants are right.
        patches.keep_in_graphs(operator.overload)


def may_give_placeholders(operator: Operator) -> bool:
    """A fake that is `forward` itself gives true values, unless `forward` gives something else on each run."""
    definition = operator.definition
    return definition.fake is not None or definition.is_random or definition.options.effects
