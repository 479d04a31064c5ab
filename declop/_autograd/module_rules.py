"""The module that a written `backward` gets, and rules that run autograd on it.

`torch.autograd.grad(net(y), list(net.parameters()))` needs real leaves, and its result has no history. So a rule with
such code is treated like a backward kernel: tracers and transforms hold it as one op, and higher derivatives and
forward mode come from `forward`, if that agrees with it.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._dispatch import module_calls, random_state
from .._dispatch.mentioned import Mentioned
from .._dispatch.operator import Operator, cached_per_operator
from .._errors import ContractError, place_of, warn
from .._lower.signature import Flat, map_slots
from .._read.definition import Function, Rule, Source
from .._torch import autograd, tracing
from .._torch import modules as internals
from .._types import tree
from .._types.module_template import WrappedCall

_AUTOGRAD = {"autograd", "backward", "grad", "enable_grad", "set_grad_enabled", "requires_grad_"}
_SEEDING = {"manual_seed", "set_rng_state", "set_state"}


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


def run(operator: Operator, rule: Rule, values: Sequence[Any], call: Callable[[], Any]) -> Any:
    """`call()` runs the rule on these values. Mistakes in its use of their modules would give a wrong gradient."""
    given = {want.argument: value for want, value in zip(rule.parameters, values) if want.source is Source.ARGUMENT}
    arguments = [given.get(index) for index in range(len(operator.signature.arguments))]
    modules = list(module_calls.submodules(operator.signature, arguments))
    calls = _ModuleCalls(operator, rule)
    with (
        calls.wrapping(modules),
        module_calls.repeated(calls.where, modules),
        internals.without_cached_parametrizations(),
    ):
        result = call()
    if calls.runs_autograd and not _has_named_tensors(result):
        for path, module in modules:
            if any(parameter.is_leaf and parameter.grad is not None for parameter in module.parameters(recurse=False)):
                warn(
                    place_of(rule.function),
                    f"{calls.where} leaves gradients in the parameters of {path}, which is a copy, so they are lost.\n"
                    "Return them, as in {name: parameter.grad for name, parameter in net.named_parameters()}.",
                )
                break
    return result


def _has_named_tensors(gradients: object) -> bool:
    """Whether there is a dict of tensors inside these, or they are one. A module's gradient has that form."""
    parts = tree.children(gradients) or {}
    if isinstance(gradients, Mapping) and any(isinstance(part, Tensor) for part in parts.values()):
        return True
    return any(map(_has_named_tensors, parts.values()))


class _ModuleCalls:
    """The calls of modules in one run of a rule."""

    def __init__(self, operator: Operator, rule: Rule) -> None:
        self.operator, self.rule, self.where = operator, rule, f"{operator.title}.{rule.name}"
        self.runs_autograd = mentions_autograd(operator, rule)
        self.is_inside = False
        self.called = set[str]()
        """The paths of the modules that the rule has called itself."""

    @contextlib.contextmanager
    def wrapping(self, modules: Sequence[tuple[str, nn.Module]]) -> Iterator[None]:
        """The wrappers go afterwards, since they make a cycle that would keep the modules' tensors alive."""
        own = [{name: vars(each)[name] for name in internals.CALLS if name in vars(each)} for _, each in modules]
        for path, module in modules:
            wrapper = functools.partial(self._run, path, module)
            vars(module).update({name: WrappedCall(getattr(module, name), wrapper) for name in internals.CALLS})
        try:
            yield
        finally:
            for (_, module), methods in zip(modules, own):
                for name in internals.CALLS:
                    vars(module).pop(name, None)
                vars(module).update(methods)

    def _run(self, path: str, module: nn.Module, call: Callable[[], Any], arguments: object) -> Any:
        """Autograd follows the call if the rule runs autograd, although rules run with grad mode off."""
        if self.is_inside:
            return call()
        tensors = [leaf for leaf in tree.leaves(arguments) if isinstance(leaf, Tensor)]
        may_be_cut = self.runs_autograd and bool(self.called) and not torch.is_grad_enabled()
        self.is_inside = True
        try:
            with torch.enable_grad() if self.runs_autograd else contextlib.nullcontext():
                if path in self.called:
                    result = call()
                else:
                    result = self._without_draws(path, call, [*tensors, *itertools.islice(module.parameters(), 1)])
        finally:
            self.is_inside = False
        self.called.add(path)
        if may_be_cut and any(map(autograd.is_inexact, tensors)) and not any(each.requires_grad for each in tensors):
            for leaf in tree.leaves(result):
                if isinstance(leaf, Tensor) and leaf.grad_fn is not None:
                    leaf.register_hook(functools.partial(_warn_of_cut, self.where, self.rule, path))
        return result

    def _without_draws(self, path: str, call: Callable[[], Any], tensors: Sequence[Tensor]) -> Any:
        """The gradient for another dropout mask is simply wrong. The first call of each module is checked for that."""
        operator, rule = self.operator, self.rule
        if operator.definition.options.surrogate or not _names(operator, rule.function).isdisjoint(_SEEDING):
            return call()
        if tracing.has_no_data(tensors):
            with random_state.RandomOpMode() as mode:
                result = call()
        else:
            state, result = random_state.current(tensors), call()
            if state == random_state.current(tensors):
                return result
            with random_state.RandomOpMode() as mode:  # Another thread may have moved the generator.
                call()
        if mode.drew:
            raise ContractError(
                f"{self.where} calls {path}, which draws other random numbers than it did in forward.\n"
                f"Put {path} in eval mode, or remove {rule.name} and pass random=True as a class keyword. Or return "
                "torch.get_rng_state() as a residual, and restore it under torch.random.fork_rng()."
            )
        return result


def _warn_of_cut(where: str, rule: Rule, path: str, _grad: Tensor) -> None:
    warn(
        place_of(rule.function),
        f"{where} differentiates a call of {path} whose input has no history, since grad mode is off between calls.\n"
        "Put the call, and the code that computes its input, under torch.enable_grad().",
    )
