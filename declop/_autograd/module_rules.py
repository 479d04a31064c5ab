"""The module that a written `backward` gets, and rules that run autograd on it.

`torch.autograd.grad(net(y), list(net.parameters()))` needs real leaves, and its result has no history. So a rule with
such code is treated like a backward kernel: tracers and transforms hold it as one op, and higher derivatives and
forward mode come from `forward`, if that agrees with it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .._dispatch import module_calls
from .._dispatch.mentioned import Mentioned
from .._dispatch.operator import Operator, cached_per_operator
from .._lower.signature import Flat, map_slots
from .._read.definition import Function, Rule, Source
from .._torch import autograd
from .._types.module_template import GradEnabled

_AUTOGRAD = {"autograd", "backward", "grad", "enable_grad", "set_grad_enabled", "requires_grad_"}


@cached_per_operator
def _names(operator: Operator, function: Function) -> set[str]:
    return Mentioned(operator.cls, [function]).names


def mentions_autograd(operator: Operator, rule: Rule) -> bool:
    """Whether a backward rule takes a module, and may run autograd."""
    definition = operator.definition
    kinds = [definition.parameters[want.argument].kind for want in rule.parameters if want.source is Source.ARGUMENT]
    if rule.name in ("save", "jvp") or not any(kind.holds_modules for kind in kinds):
        return False
    is_kernel = definition.backward is None or rule.function is not definition.backward.function
    return is_kernel or not _names(operator, rule.function).isdisjoint(_AUTOGRAD)


def slots_for(operator: Operator, rule: Rule, values: Flat, differentiable: Sequence[int]) -> Flat:
    """A rule may call the module, and that updates no buffer a second time.

    One that runs autograd gets leaves, for frozen parameters too, so that it cannot reach into the caller's graph.
    """
    values = module_calls.with_cloned_buffers(operator.signature, values)
    return map_slots(_leaf, values, differentiable) if mentions_autograd(operator, rule) else values


def _leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(autograd.is_inexact(tensor))


def record_calls(operator: Operator, rule: Rule, values: Sequence[Any]) -> None:
    """Let autograd follow the calls of the modules among a rule's values, although rules run with grad mode off."""
    if mentions_autograd(operator, rule):
        given = {want.argument: value for want, value in zip(rule.parameters, values) if want.source is Source.ARGUMENT}
        arguments = [given.get(index) for index in range(len(operator.signature.arguments))]
        for _, module in module_calls.submodules(operator.signature, arguments):
            vars(module)["forward"] = GradEnabled(module.forward)
