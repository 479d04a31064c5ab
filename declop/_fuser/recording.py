"""Running code on fake tensors, and writing down what it computes as terms."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._dispatch import registry
from .._torch import fx_graphs, keys, tracing
from . import spellings, terms
from .terms import Term

_UNDECLARED_WRITES = ("batch_norm", "instance_norm")
"""They update running statistics, and their schemas do not say so."""
_READ_MEMORY = ("aten::as_strided", "aten::view.dtype", "aten::_reshape_alias")
"""Their values depend on strides or bits, which terms do not keep."""


class Unmatchable(Exception):
    """The code does something that a term cannot express. The message says what, as in "it calls aten::item"."""


class InPlace(Unmatchable):
    """The code was about to write to a tensor."""


class TermRecorder(tracing.DispatchMode):
    """It raises before an op writes to anything, since the fake tensors belong to a graph."""

    supports_higher_order_operators = True

    def __init__(self, fake_mode: Any, *, may_guard: bool = True, expands_ops: bool = False) -> None:
        """With `expands_ops`, a call of another declop op is recorded as that op's `forward`."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.fake_mode, self.may_guard, self.expands_ops = fake_mode, may_guard, expands_ops
        self._known: dict[int, tuple[Tensor, Term]] = {}

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        guards = contextlib.nullcontext() if self.may_guard else fx_graphs.refusing_guards(self.fake_mode)
        with fx_graphs.undecomposed(self.fake_mode), guards, self:
            yield

    def define(self, tensor: Tensor, term: Term) -> None:
        self._known[id(tensor)] = tensor, term

    def knows(self, tensor: Tensor) -> bool:
        return id(tensor) in self._known

    def term_of(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return tuple(map(self.term_of, value))
        if not isinstance(value, Tensor):
            return value
        if not self.knows(value):
            raise Unmatchable("it uses a tensor that is neither an argument nor computed from them")
        return self._known[id(value)][1]

    def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not fx_graphs.is_overload(func):
            raise Unmatchable(f"it calls {func}")
        if func.namespace == "prim":
            return func(*args, **kwargs)
        if func.namespace != "aten" and self.expands_ops:
            return self._expand(func, args, kwargs)
        arguments = tracing.schema_arguments(func, args, kwargs)
        _check(func, arguments)
        operands = {name: self.term_of(value) for name, value in arguments.items()}
        with contextlib.nullcontext() if self.may_guard else fx_graphs.ignoring_guards(self.fake_mode):
            result = func(*args, **kwargs)
        device = args[0].device if args and isinstance(args[0], Tensor) else None
        if isinstance(result, Tensor):
            self.define(result, terms.normal_form(func, operands, device, result))
        elif isinstance(result, list | tuple):
            whole = terms.normal_form(func, operands, device, result)
            for index, item in enumerate(result):
                if isinstance(item, Tensor):
                    self.define(item, Term("item", (whole, index), item.dtype, item.shape, is_view=whole.is_view))
        return result

    def _expand(self, func: Any, args: Any, kwargs: Any) -> Any:
        operator = registry.current(func.name())
        if operator is None:
            raise Unmatchable(f"it calls {func.name()}, which is no op of torch's or of declop's")
        definition, signature = operator.definition, operator.signature
        if reason := spellings.why_never_fused(operator) or (not definition.has_body and "forward has no body"):
            raise Unmatchable(f"it calls {operator.title}, which cannot be matched ({reason})")
        flat = signature.bind(args, kwargs)
        with keys.below_in_place(), self:
            return signature.to_dispatcher(operator.run(definition.forward, flat), flat)


def _check(func: Any, arguments: dict[str, Any]) -> None:
    name, tags = func.name(), func.tags
    if fx_graphs.writes(func) or any(word in name for word in _UNDECLARED_WRITES):
        raise InPlace(f"it writes in place, with {name}")
    if not torch.is_grad_enabled():
        raise Unmatchable("it turns gradients off, or calls an autograd.Function")
    if func.namespace != "aten" or name in _READ_MEMORY:
        raise Unmatchable(f"it calls {name}")
    if torch.Tag.nondeterministic_seeded in tags and not _is_dropout_off(name, arguments):
        raise Unmatchable(f"it draws random numbers, with {name}")
    depends_on_data = torch.Tag.dynamic_output_shape in tags or torch.Tag.data_dependent_output in tags
    if name == "aten::index.Tensor":
        indices = [index for index in arguments["indices"] if index is not None]
        depends_on_data = any(index.dtype in (torch.bool, torch.uint8) for index in indices)
    if depends_on_data:
        raise Unmatchable(f"it takes a number or a size from the data, with {name}")


def _is_dropout_off(name: str, arguments: dict[str, Any]) -> bool:
    if name == "aten::dropout":
        return not arguments["train"] or tracing.surely(arguments["p"] == 0)
    return name == "aten::scaled_dot_product_attention" and tracing.surely(arguments["dropout_p"] == 0)
