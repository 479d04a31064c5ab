"""The shortcut for `recompute=False`: a call that needs gradients goes straight to `forward`, with autograd on.

`_autograd/single_run.py` is the general rule. It keeps the calls that are checked, and all ops that are not simple.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from .._autograd import plain_code
from .._dispatch import escape_detection, first_calls
from .._dispatch.operator import Operator
from .._torch import memory
from .._types.kind import tupled
from .source import Module, passing

_LINES = """
    if _d_requires_grad and $is_grad_enabled():
        _d_result = $run($tensors, _d_kernel, $arguments)
        if _d_result is not $declined:
            return _d_result
"""


def lines(operator: Operator, module: Module, values: Sequence[str], tensors: Sequence[str]) -> list[str]:
    """They follow the look-up of `_d_kernel`. `values` and `tensors` are the source of the arguments."""
    definition, signature = operator.definition, operator.signature
    if definition.options.recompute or not definition.has_body or definition.has_written_derivative:
        return []
    if not definition.is_pure or definition.forward.takes_needs or signature.views:
        return []
    columns = [
        column for column in (*(slot.column for slot in signature.slots), *signature.returns) if column.is_tensor
    ]
    if operator.python_call or not all(column.differentiable and column.cls is None for column in columns):
        return []  # NoGrad tensors are detached, and subclasses are restored
    return module.fill(
        _LINES,
        run=_SingleRun(operator).run,
        tensors=tupled(tensors),
        arguments=", ".join(["_d_op", *passing(definition.parameters, values)]),
        declined=module.name(NotImplemented, "declined"),
    )


class _SingleRun:
    def __init__(self, operator: Operator) -> None:
        self.operator, self.first_calls = operator, first_calls.of(operator)
        self.is_plain_code = True

    def run(self, tensors: Sequence[Tensor], forward: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
        operator, signature = self.operator, self.operator.signature
        if operator.kernels or not (self.is_plain_code and self.first_calls.count_unchecked_single_run(tensors)):
            return NotImplemented
        try:
            result = forward(*args, **kwargs)
        except Exception as error:
            if not escape_detection.leaves_torch(error):
                raise
            self.is_plain_code = False
            return NotImplemented
        is_usual = (
            signature.result.is_plain and type(result) is Tensor and result.grad_fn and not memory.is_view(result)
        )
        if is_usual and memory.storage_identity(result) not in map(memory.storage_identity, tensors):
            return result
        returns = signature.pack(result, None, "forward")
        return signature.unpack(plain_code.finished(operator, returns, [list(tensors)], tensors), ())
