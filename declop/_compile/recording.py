"""What must be arranged when a tracer writes a call into a graph, so that the graph will run it as eager mode does."""

from __future__ import annotations

from .._dispatch import check_outputs
from .._dispatch.operator import Operator
from .._lower.signature import Flat, tensors_in
from .._torch import compilers, patches, tracing
from .._types.results import ENCODED_VALUES
from . import overlapping_arguments


def note_call(operator: Operator, flat: Flat, returns: Flat) -> None:
    """`returns` is what the fake has given for fake tensors, with or without a tracer."""
    check_outputs.of(operator).is_traced = True
    if not tracing.is_recording():
        return
    check_outputs.note_traced(operator, flat, returns)
    has_values = any(column is ENCODED_VALUES or not column.is_tensor for column in operator.signature.returns)
    if returns and may_give_placeholders(operator) and (has_values or not tensors_in(returns)):
        # Nothing in the graph may use the node, but only running it shows whether those constants are right.
        patches.keep_in_graphs(operator.overload)
    if any(slot.column.base in ("float", "Scalar") for slot in operator.signature.slots):
        patches.inline_float_arguments()
    if compilers.is_aot_inductor():
        patches.check_calls_in_packages()
    if operator.signature.mutable:
        patches.prepare_reinplacing(operator.overload, overlapping_arguments.may_overlap)
        patches.lower_storage_offset()
        patches.save_inputs_before_writes()
        overlapping_arguments.guard_inputs(operator, flat)
    if operator.definition.options.effects:
        patches.keep_effects_in_control_flow(operator.overload)
    if operator.forward_op is not None:
        patches.never_merge(operator.overload)  # A backward kernel may draw, or have effects, though forward does not.
    elif len(returns) > 1 or any(isinstance(value, list) for value in returns):
        # If two equal calls were merged, two outputs of the graph could become one tensor. torch prevents that only
        # for an op that returns a single tensor.
        patches.never_merge(operator.overload)


def may_give_placeholders(operator: Operator) -> bool:
    """A fake that is `forward` itself gives true values, unless `forward` gives something else on each run."""
    definition = operator.definition
    return definition.fake is not None or definition.is_random or definition.options.effects
