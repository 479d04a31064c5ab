"""The backward kernels of each backend, joined into the one rule that the forward pass saves for.

Which kernel runs is not known until the gradient arrives. So the joined rule names every value that any of them names.
If all of them may decline, it also names what `backward` takes, or all the arguments for a second run of `forward`.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterable, Sequence
from typing import NoReturn

from .._errors import DefinitionError, place_of
from .._types.leaves import Nothing
from .definition import BackwardKernel, Declarations, Definition, Function, Rule, RuleParameter, Source, Style
from .marks import KernelMark


def read(title: str, rule: Rule, mark: KernelMark, result: object) -> BackwardKernel:
    if mark.when is not None:
        leading = [None] if isinstance(result, Nothing) else [None, None]
        positional = [None for want in rule.parameters if want.style <= Style.POSITIONAL_OR_KEYWORD]
        keywords = {want.name: None for want in rule.parameters if want.style is Style.KEYWORD_ONLY}
        try:
            inspect.signature(mark.when).bind(*leading, *positional, **keywords)
        except ValueError:  # a builtin with no signature
            pass
        except TypeError as error:
            problem = f"its `when` ({place_of(mark.when)}) cannot be called with the op and what the kernel takes"
            raise DefinitionError(f"{title}.{rule.name}: {problem}: {error}. Give it the same parameters.") from None
    return BackwardKernel(rule, str(mark.target), mark.priority, mark.when, mark.declared)


def by_backend(definition: Definition, kernels: Sequence[BackwardKernel]) -> dict[str, Rule]:
    backends = dict.fromkeys(kernel.target for kernel in kernels)
    ranked = sorted(kernels, key=lambda kernel: -kernel.priority)
    return {backend: _joined(definition, [k for k in ranked if k.target == backend]) for backend in backends}


def _joined(definition: Definition, kernels: list[BackwardKernel]) -> Rule:
    first = kernels[0]
    if len(kernels) == 1 and first.when is None and first.declared == Declarations():
        return first.method
    fallback = _fallback(definition)
    if fallback is not None and (not any(map(_is_unconditional, kernels)) or _costs_nothing(fallback, kernels)):
        kernels = [*kernels, BackwardKernel(fallback, first.target, kernels[-1].priority - 1)]
    rules = [kernel.method for kernel in kernels]
    for rule in rules:
        if rule.name != "forward" and _grads(rule) != _grads(first.method):
            raise _grads_differ(definition, first.method, rule)
    wanted = {(want.source, want.argument): want for rule in rules for want in rule.parameters}
    # The function only leads code that reads a rule to those of the kernels.
    function = functools.partial(_not_to_be_called, [rule.function for rule in rules])
    consumes = any(rule.consumes for rule in rules)
    return Rule(first.method.name, function, first.method.place, (*wanted.values(),), consumes, kernels=(*kernels,))


def _not_to_be_called(functions: Iterable[Function], *args: object, **kwargs: object) -> NoReturn:
    raise AssertionError("A joined rule is not called. One of its kernels is.")


def _fallback(definition: Definition) -> Rule | None:
    """A derivative of `forward` would pass over a written `jvp`."""
    if definition.backward or definition.jvp or definition.why_not_rerun:
        return definition.backward
    # A second run gets new workspaces. An argument is saved whole or not at all, so it cannot hold other tensors too.
    arguments = [(index, p) for index, p in enumerate(definition.parameters) if not p.kind.holds_scratch]
    beside_scratch = [column for p in definition.parameters if p.kind.holds_scratch for column in p.kind.columns]
    if any(column.is_tensor and not column.is_scratch for column in beside_scratch):
        return None
    wanted = tuple(RuleParameter(p.name, p.style, Source.ARGUMENT, index) for index, p in arguments)
    return Rule("forward", definition.forward.function, definition.forward.place, wanted)


def _is_unconditional(kernel: BackwardKernel) -> bool:
    return kernel.when is None and kernel.declared in (Declarations(), Declarations(contiguous=True))


def _costs_nothing(fallback: Rule, kernels: Sequence[BackwardKernel]) -> bool:
    """Whether the kernels save all that it takes, so that `prefer` or a tuning may as well have it to choose."""
    is_saved = all(any(k.method.takes(want.source, want.argument) for k in kernels) for want in fallback.parameters)
    takes_the_same_grads = fallback.name == "forward" or _grads(fallback) == _grads(kernels[0].method)
    return is_saved and takes_the_same_grads and not fallback.consumes


def _grads(rule: Rule) -> set[int]:
    return {want.argument for want in rule.parameters if want.source is Source.GRAD}


def _grads_differ(definition: Definition, one: Rule, other: Rule) -> DefinitionError:
    name = definition.parameters[min(_grads(one) ^ _grads(other))].name
    both = "".join(f"  {rule.name} ({rule.place})\n" for rule in (one, other))
    return DefinitionError(
        f"{definition.title}: only one of these takes grad_{name}, and either may get the same backward pass.\n{both}"
        f"Give both the parameter grad_{name}."
    )
