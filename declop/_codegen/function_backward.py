"""The `backward` of a generated node.

It takes the usual case alone: a first derivative, of plain tensors, in the right shapes. Anything else is handed over.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._autograd import check_grads, compiled_autograd
from .._read.definition import Parameter, Rule, Source
from .._torch import guards, keys
from .._types.kind import Namer, all_of, tupled
from .._types.leaves import Nothing
from .._types.records import Record
from . import accept_grads, backward_fallback, recompute, saving
from .layout import Layout
from .source import Module, indented, passing
from .variables import Part, names, packing, unpacking


def _grad(part: Part) -> Part:
    return part.prefixed("grad")


def _grads(layout: Layout, parts: Sequence[Part]) -> list[str]:
    """The slots from which the gradient of a value is rebuilt. Of a NoGrad tensor, only its presence matters."""

    def slot(part: Part) -> str:
        if part.column.differentiable or not part.column.is_tensor:
            return _grad(part).name if part.column.is_tensor else part.name
        return layout.measure(part).name if part in layout.described else "None"

    return list(map(slot, parts))


def wanted(layout: Layout, rule: Rule, name: Namer, made: Mapping[Source, str]) -> list[str]:
    """The arguments for the parameters that a rule names. `made` has those that need no rebuilding."""
    definition, arguments = layout.operator.definition, []
    for want in rule.parameters:
        parts = layout.behind(want.source, want.argument)
        if want.source is Source.NEEDS or want.source in made:
            value = made.get(want.source, "_d_needs")
        elif want.source is Source.ARGUMENT:
            value = layout.value(want.argument, name)
        elif want.argument >= 0:
            is_grad, kind = want.source is Source.GRAD, layout.parameters[want.argument].kind
            value = kind.rebuilding(_grads(layout, parts) if is_grad else names(parts), name, is_grad)
        else:
            kind = (want.source is Source.RESIDUALS and definition.residuals) or definition.result
            value = kind.rebuilding(names(parts), name)
        arguments += passing([Parameter(want.name, definition.result, want.style)], [value])
    return arguments


def reading_needs(layout: Layout, name: Namer, unpack: Callable[[Sequence[Part], str], list[str]]) -> list[str]:
    """Lines that set `_d_needs`. `unpack` knows the lengths of the lists among the inputs."""
    flags = {part: part.prefixed("needs") for part in layout.inputs}
    tests = [
        " or ".join(f"{name(any)}({flags[p].name})" if p.is_list else flags[p].name for p in slots if p in flags)
        for slots in layout.slots
    ]
    read = f"{name(layout.operator.signature, 'signature')}.read_needs({tupled([test or 'False' for test in tests])})"
    return [
        *unpack([*flags.values()], "_d_ctx.needs_input_grad" + "[1:]" * bool(layout.constants)),
        f"_d_needs = {read}",
    ]


def _zeros(form: tuple[Any, ...] | None) -> Tensor | None:
    return None if form is None else torch.zeros(form[0], dtype=form[1], device=form[2])


def _filled(grads: Sequence[Tensor | None], forms: Sequence[tuple[Any, ...] | None]) -> list[Tensor | None]:
    return [_zeros(form) if grad is None else grad for grad, form in zip(grads, forms)]


def _all_none(grads: Sequence[Tensor | None]) -> bool:
    return all(grad is None for grad in grads)


def lines(layout: Layout, module: Module, is_bare: bool) -> list[str]:
    return _Writer(layout, module.name, is_bare).function()


class _Writer:
    def __init__(self, layout: Layout, name: Namer, is_bare: bool) -> None:
        self.layout, self.name, self.definition = layout, name, layout.operator.definition
        self.given = [_grad(part) for part in layout.outputs + layout.hidden]
        self.is_starred = layout.saves or any(part.is_list for part in self.given)
        self.parameters = ["*_d_grads"] if self.is_starred else names(self.given) + ["_d_"] * (not is_bare)
        self.grads = "_d_grads[:-1]" if self.is_starred else packing(self.given)
        self.general = f"return {name(backward_fallback.run_backward)}({name(layout, 'layout')}, _d_ctx, {self.grads})"

    def function(self) -> list[str]:
        name, rule = self.name, self.layout.rule
        replayed = tupled(
            [*map(repr, self.layout.no_gradient), f"*{name(compiled_autograd.traced)}(_d_ctx, {self.grads})"]
        )
        body = [f"if {name(torch.compiler.is_dynamo_compiling)}():", f"    return {replayed}"]
        again = f"return _d_ctx.apply({', '.join(self.parameters)})"
        body += ["if _d_any_autocast():", f"    with {name(keys.without_autocast)}():", f"        {again}"]
        if rule is not None:
            body += self._written(rule)
        else:
            body += self._derived() if recompute.is_enough(self.layout) else [self.general]
        return [f"def _d_backward({', '.join(['_d_ctx', *self.parameters])}):", *indented(body)]

    def _unpacking(self, parts: Sequence[Part], source: str, like: Sequence[Part], rest: str = "") -> list[str]:
        """Each of the `parts` is as long as the one that it is `like`."""
        lengths = {part: f"{self.name(len)}({self.layout.measure(other).name})" for part, other in zip(parts, like)}
        return unpacking(parts, source, lengths.__getitem__, self.name, rest)

    def _opening(self, used: Sequence[Part], must_be_plain: bool) -> list[str]:
        """Lines that hand over what is unusual, and give all else its name. The rule gets the gradients of `used`."""
        layout, name = self.layout, self.name
        given = layout.outputs + layout.hidden
        lines = [f"{tupled(layout.state)} = _d_ctx.state"] * bool(layout.state)
        if self.is_starred:
            lines += self._unpacking(self.given, self.grads, given, "_d_others" * layout.saves)

        def absent(part: Part) -> str:
            return f"{name(_all_none)}({part.name})" if part.is_list else f"{part.name} is None"

        unusual = [f"{name(torch.is_grad_enabled)}()", "_d_forward_ad._current_level >= 0", "_d_transforms_active()"]
        unusual += [all_of(*(absent(_grad(part)) for part in used)) or "True"]
        unusual += [f"not ({absent(_grad(part))})" for part in given if part not in used]
        unusual += [f"_d_others and not {name(_all_none)}(_d_others)"] * layout.saves
        if must_be_plain:
            unusual.append(f"not {name(guards.Plain(), 'plain')}.holds{packing(map(_grad, used))}")
        lines += [f"if {' or '.join(unusual)}:", f"    {self.general}"]
        lines += [f"_d_op = {name(layout.op, 'op')}"] * (layout.op is not None)
        lines.append("_d_saved = _d_ctx.saved_tensors" if layout.kept or layout.saves else "_d_saved = ()")
        return lines + self._unpacking(layout.kept, "_d_saved", layout.kept, "_d_leaves" * layout.saves)

    def _derived(self) -> list[str]:
        layout, name = self.layout, self.name
        values = [layout.value(index, name) for index in range(len(layout.parameters))]
        arguments = ["_d_op", *passing(layout.parameters, values)]
        lines = self._opening(layout.outputs, must_be_plain=True)
        if self.definition.forward.takes_needs:
            lines += self._needs()
            arguments.append("needs=_d_needs")
        run = self._unpacking(layout.inputs, "_d_inputs", layout.inputs)
        run.append(f"return {name(self.definition.forward.function)}({', '.join(arguments)})")
        given = f"{name(layout, 'layout')}, _d_ctx, _d_saved, {self.grads}, _d_again, {packing(layout.inputs)}"
        lines += ["def _d_again(*_d_inputs):", *indented(run)]
        return [*lines, f"return {name(recompute.backward, 'recompute')}({given})"]

    def _needs(self) -> list[str]:
        return reading_needs(self.layout, self.name, lambda flags, at: self._unpacking(flags, at, self.layout.inputs))

    def _written(self, rule: Rule) -> list[str]:
        layout, name, kind = self.layout, self.name, self.definition.saved
        taken = [
            part for w in rule.parameters if w.source is Source.GRAD for part in layout.behind(w.source, w.argument)
        ]
        used = [part for part in layout.outputs if part in layout.result + taken]
        lines = self._opening(used, must_be_plain=rule is not self.definition.backward)
        for part in used:
            grad, form = _grad(part).name, layout.measure(part).name
            if part.is_list:
                lines.append(f"{grad} = {name(_filled)}({grad}, {form})")
            elif len(used) > 1:
                lines += [f"if {grad} is None:", f"    {grad} = {name(_zeros)}({form})"]
        if rule.takes(Source.NEEDS):
            lines += self._needs()
        saved = f"{name(saving.restored)}(_d_saving, _d_leaves)" if layout.saves else ""
        made = {Source.SAVED: f"{name(kind, 'kind')}.rebuild({saved})" if kind else saved}
        arguments = ["_d_op", *self._first(rule), *wanted(layout, rule, name, made)]
        lines.append(f"_d_value = {name(rule.function)}({', '.join(arguments)})")
        matched = f"return {name(backward_fallback.match)}({name(layout, 'layout')}, _d_ctx, _d_saved, {self.grads}, _d_value)"
        return [*lines, *accept_grads.accepting(layout, name), matched]

    def _first(self, rule: Rule) -> list[str]:
        """The gradient in the result's shape."""
        kind, slots = self.definition.result, _grads(self.layout, self.layout.result)
        places = check_grads.gradient_places(kind, rule.width)
        if places is None or not isinstance(kind, Record):
            return [kind.rebuilding(slots, self.name, gradient=True)] * (not isinstance(kind, Nothing))
        members = kind.rebuilding_members(slots, self.name, gradient=True)
        return [members[places] if isinstance(places, int) else tupled([members[place] for place in places])]
