"""A written `backward` that a compiler cannot trace faithfully. The graph holds one op that runs it eagerly.

That is so where tracing it fails, as for NumPy or a branch on data, and where `unfaithful_traces` objects to the trace.
It is also so where it runs autograd on parameters that it reaches by itself: their fake counterparts are other tensors,
so a trace would give them no gradient, or leave a fake one in their `grad`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .._dispatch.mentioned import Mentioned
from .._dispatch.operator import Operator
from .._errors import DeclopError, MissingRuleError
from .._read.definition import Rule
from .._torch import discarded_effects, guards, tracing
from .._types import handles
from . import deferred, serialized_backward, written_backward
from .call_record import CallRecord, TensorMeta


def _parameters_under_autograd(record: CallRecord, rule: Rule) -> list[Tensor]:
    objects = [token.value for token in handles.keep_alive(record.values)]
    mentioned = Mentioned(record.operator.cls, [rule.function, *objects])
    return [] if mentioned.names.isdisjoint({"autograd", "backward"}) else mentioned.parameters()


def why_untraceable(record: CallRecord, rule: Rule) -> MissingRuleError | None:
    """As far as can be told without tracing it."""
    with tracing.real_tensors():
        if record.operator.python_call or not _parameters_under_autograd(record, rule):
            return None
    reason = "backward runs autograd on parameters that are not its arguments"
    return record.operator.missing(
        "cannot be differentiated here", reason, "Name the values that it needs in place of `saved`"
    )


def may_avoid(error: Exception) -> bool:
    """Whether eager mode may be free of this error from a trace. If it is not, the opaque op raises it again."""
    return isinstance(error, MissingRuleError) or not isinstance(error, DeclopError | Warning)


@contextlib.contextmanager
def trial_trace(record: CallRecord, function: object, tensors: Sequence[Tensor]) -> Iterator[None]:
    """Around a backward pass that is being traced. It raises `LeftTorch` where an opaque op should take over."""
    from .._dispatch import reached_state, traced_methods, unfaithful_traces

    # Where no opaque op can take over, a mere doubt would turn code that works into an error.
    has_subclass = any(hasattr(tensor, "__tensor_flatten__") for tensor in tensors)
    has_choice = deferred.fits_in_graph(record) and not has_subclass
    values = [item for value in record.values for item in (value if isinstance(value, list | tuple) else [value])]
    sizes = [size for value in (*values, *tensors) if isinstance(value, Tensor | TensorMeta) for size in _shape(value)]
    is_symbolic = any(isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool) for value in values + sizes)

    def objection(state: reached_state.ReachedState) -> str | None:
        doubt = unfaithful_traces.why_doubtful(state, is_symbolic) if has_choice else None
        return unfaithful_traces.why_wrong(state) or doubt

    with discarded_effects.on_error(), traced_methods.traced(record.operator.title, function, record.values, objection):
        yield


def _shape(value: Tensor | TensorMeta) -> Sequence[object]:
    return () if isinstance(value, Tensor) and value.is_nested else value.shape or ()


def run(operator: Operator, grads: list[Tensor], saved: list[Tensor], sizes: list[int], text: str) -> list[Tensor]:
    """The kernel of `declop::opaque_backward`."""
    rule = operator.definition.backward
    assert rule is not None
    record, output_grads = serialized_backward.deserialize(operator, rule, grads, sizes, text)
    # A graph passes an alias of a parameter, where eager mode passes the parameter itself.
    parameters = {
        _memory(tensor): tensor for tensor in _parameters_under_autograd(record, rule) if guards.is_plain(tensor)
    }
    own = [parameters.get(_memory(tensor), tensor) for tensor in saved] if parameters else saved
    if rule.consumes:
        own = written_backward.with_copied_residuals(record, own)
    return deferred.unless_all_zero(
        lambda: written_backward.run_rule(record, rule, own, output_grads), record, grads, saved
    )


def _memory(tensor: Tensor) -> object:
    if tensor.layout is not torch.strided or not guards.is_plain(tensor):
        return id(tensor)
    return tensor.data_ptr(), tensor.device, tensor.dtype, tensor.shape, tensor.stride()
