"""An autograd node that is generated for one kernel of an op, and its backward rule.

It takes the usual case alone: a first derivative, of real tensors, in the right shapes. Anything else is handed over.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._read.definition import Parameter, Rule, Source
from .._rules.derivatives import gradients, replay
from .._rules.forcing import may_be_forced
from .._rules.operator import Operator
from .._torch import functions, guards, tracing
from .._types.kind import Kind
from .._types.records import Tuple
from . import handover, results
from .layout import Layout, is_recordable, members, serves
from .source import Module, indented, passing, tupled


def _are_plain(*grads: Tensor | None) -> bool:
    return not guards.is_watched() and guards.are_plain([grad for grad in grads if grad is not None])


class Recorders:
    def __init__(self, operator: Operator, module: Module) -> None:
        self.operator, self.module = operator, module
        self.made: dict[object, Callable[..., Any]] = {}

    def get(self, backend: str, kernel: Callable[..., Any]) -> Callable[..., Any] | None:
        operator, definition = self.operator, self.operator.definition
        is_forced = definition.backward_kernels and may_be_forced(operator)
        if not is_recordable(definition) or is_forced or backend.startswith("NestedTensor"):
            return None
        rule = gradients.choose_rule(operator, backend)
        if serves(definition, rule) and (backend, kernel) not in self.made:
            self.made[backend, kernel] = _Writer(Layout(operator, rule), self.module, backend, kernel).recorder()
        return self.made.get((backend, kernel))


class _Writer:
    def __init__(self, layout: Layout, module: Module, backend: str, kernel: Callable[..., Any]) -> None:
        self.layout, self.module, self.name = layout, module, module.name
        self.operator, self.definition = layout.operator, layout.operator.definition
        self.backend, self.kernel = backend, kernel
        self.first = ["_d_constants"] * bool(layout.constants)
        self.nothing = ["None"] * bool(layout.constants)
        self.op = [] if layout.op is None else [f"_d_op = {module.name(layout.op, 'op')}"]

    def recorder(self) -> Callable[..., Any]:
        module = self.module
        module.globals |= functions.NAMES | guards.NAMES
        forward = module.define("_d_forward", self._forward())
        backward = tracing.never_captured(module.define("_d_backward", self._backward()))
        apply = functions.bare(
            self.operator.title, forward, backward, functools.partial(handover.prepare_replay, self.layout)
        )
        return module.define("_d_write_back", self._write_back(apply)) if self.layout.new else apply

    def _shaped(self, kind: Kind | None, items: Sequence[str]) -> str:
        if not isinstance(kind, Tuple):
            return items[0] if items else "None"
        return ("" if kind.cls is tuple else self.name(kind.cls)) + tupled(items)

    def _write_back(self, apply: Callable[..., Any]) -> list[str]:
        """The kernel wrote to copies. `copy_` makes that an in-place op like any other."""
        layout = self.layout
        given = [layout.of(n, f"{n}.clone()") if n in layout.new and n in layout.kept else n for n in layout.inputs]
        lines = [f"{tupled(layout.outputs + layout.hidden)} = {self.name(apply)}({', '.join(self.first + given)})"]
        lines += [layout.of(old, f"{old}.copy_({new})") for old, new in layout.new.items()]
        arguments = {new: old for old, new in layout.new.items()}
        lines.append(f"return {self._shaped(self.definition.result, [arguments.get(n, n) for n in layout.result])}")
        return [f"def _d_write_back({', '.join(self.first + layout.inputs)}):", *indented(lines)]

    def _forward(self) -> list[str]:
        layout, definition = self.layout, self.definition
        result = "_d_result.result" if definition.residuals else "_d_result"
        sources = members(definition.result, result) + members(definition.residuals, "_d_result.residuals")
        lines = self.op + [f"{tupled(layout.constants)} = _d_constants"] * bool(layout.constants)
        lines += [f"_d_old_{old}, {old} = {old}, {layout.of(old, old + '.clone()')}" for old in layout.new]
        arguments = ", ".join(["_d_op", *passing(definition.parameters)])
        lines += [f"_d_result = {self.name(self.kernel)}({arguments})", "while True:"]
        lines += indented(results.accept(self.operator, self.module, list(layout.new), ["break"]))
        lines += indented([f"_d_result = {results.finishing(self.operator, self.module, repr(self.backend))}", "break"])
        lines += [f"{local} = {source}" for local, (source, _) in zip(layout.result + layout.residuals, sources)]
        lines += [f"{new}, {old} = {old}, _d_old_{old}" for old, new in layout.new.items()]
        for name in [name for name in layout.constants if name in layout.kept]:
            lines += [f"if {layout.of(name, name + '.requires_grad')}:", f"    {name} = {name}.detach()"]
        if layout.kept:
            lines.append(f"_d_ctx.save_for_backward({', '.join(layout.kept)})")
        constant = [name for name in layout.returns if not layout.kinds[name].differentiable]
        if constant:
            lines.append(f"_d_ctx.mark_non_differentiable(*[t for t in {tupled(constant)} if t is not None])")
        state = [*layout.held, *(layout.of(name, f"{name}.shape") for name in layout.unsaved)]
        state += [layout.of(name, f"({name}.shape, {name}.dtype, {name}.device)") for name in layout.described]
        lines += ["_d_ctx.materialize_grads = False", *[f"_d_ctx.state = {tupled(state)}"] * bool(state)]
        lines.append(f"return {layout.outputs[0] if layout.is_bare else tupled(layout.outputs + layout.hidden)}")
        return [f"def _d_forward({', '.join(['_d_ctx', *self.first, *layout.inputs])}):", *indented(lines)]

    def _backward(self) -> list[str]:
        layout, rule, name = self.layout, self.layout.rule, self.name
        grads = [f"_d_grad{output}" for output in layout.outputs + layout.hidden]
        header = f"def _d_backward({', '.join(['_d_ctx', *grads])}):"
        general = f"return {name(handover.run_backward)}({name(layout)}, _d_ctx, {tupled(grads)})"
        replayed = f"*{name(replay.traced)}(_d_ctx, {tupled(grads)})"
        traced = [f"if {name(torch.compiler.is_dynamo_compiling)}():"]
        traced.append(f"    return {tupled([*self.nothing, replayed])}")
        if rule is None:
            return [header, *indented([*traced, general])]
        taken = [
            n for want in rule.wants if want.source is Source.GRAD for n in layout.behind(want.source, want.argument)
        ]
        used = [n for n in layout.outputs if n in layout.result + taken and layout.kinds[n].differentiable]
        unusual = [f"{name(torch.is_grad_enabled)}()", "_d_forward_ad._current_level >= 0", "_d_transforms_active()"]
        unusual += ["_d_any_autocast()", " and ".join(f"_d_grad{n} is None" for n in used) or "True"]
        unusual += [f"_d_grad{n} is not None" for n in [*layout.new.values(), *layout.hidden] if n not in used]
        if rule is not self.definition.backward:
            unusual.append(f"not {name(_are_plain)}({', '.join(f'_d_grad{n}' for n in used)})")
        state = [
            *layout.held,
            *(f"_d_shape_{n}" for n in layout.unsaved),
            *(f"_d_is{n}" for n in layout.described),
        ]
        lines = [f"if {' or '.join(unusual)}:", f"    {general}", *self.op]
        lines += [f"{tupled(state)} = _d_ctx.state"] * bool(state)
        lines.append(f"{tupled(layout.kept)} = _d_saved = _d_ctx.saved_tensors" if layout.kept else "_d_saved = ()")
        for n in used if len(used) > 1 else ():
            zeros = f"{name(torch.zeros)}(_d_is{n}[0], dtype=_d_is{n}[1], device=_d_is{n}[2])"
            lines += [f"if _d_grad{n} is None and _d_is{n} is not None:", f"    _d_grad{n} = {zeros}"]
        lines.append(
            f"_d_value = {name(rule.function)}({', '.join(['_d_op', *self._first(rule), *self._wanted(rule)])})"
        )
        matched = f"return {name(handover.match)}({name(layout)}, _d_ctx, _d_saved, {tupled(grads)}, _d_value)"
        return [header, *indented([*traced, *lines, *self._accept_gradients(), matched])]

    def _accept_gradients(self) -> list[str]:
        layout, name = self.layout, self.name
        found = [f"_d_for_{argument}" for argument in layout.inputs]
        shapes = [f"_d_shape_{n}" if n in layout.unsaved else layout.of(n, f"{n}.shape") for n in layout.inputs]
        tests = [
            f"({grad} is None or {name(type)}({grad}) is {name(Tensor)} and {grad}.shape == {shape})"
            for grad, shape in zip(found, shapes)
        ]
        lines = [
            f"{', '.join(found)} = _d_value",
            f"if {' and '.join(tests)}:",
            f"    return {tupled(self.nothing + found)}",
        ]
        if len(found) == 1:
            return lines
        return [
            f"if {name(type)}(_d_value) is {name(tuple)} and {name(len)}(_d_value) == {len(found)}:",
            *indented(lines),
        ]

    def _first(self, rule: Rule) -> list[str]:
        """The gradient in the result's shape, as `matching.result_shaped` makes it."""
        layout, kind = self.layout, self.definition.result
        items = [f"_d_grad{n}" if layout.kinds[n].differentiable else "None" for n in layout.result]
        if not kind.differentiable:
            return ["None"] * bool(items)
        if isinstance(kind, Tuple) and kind.cls is tuple and rule.width != len(items):
            kept = [item for item in items if item != "None"]
            return kept if len(kept) == 1 < len(items) and rule.width != 1 else [tupled(kept)]
        return [self._shaped(kind, items)]

    def _wanted(self, rule: Rule) -> list[str]:
        shapes = {Source.RESULT: self.definition.result, Source.RESIDUALS: self.definition.residuals}
        arguments = []
        for want in rule.wants:
            names = [
                f"_d_grad{n}" if want.source is Source.GRAD else n
                for n in self.layout.behind(want.source, want.argument)
            ]
            value = self._shaped(shapes.get(want.source), names)
            if want.source is Source.NEEDS:
                value = f"{self.name(_Needs(self.layout), 'needs')}[_d_ctx.needs_input_grad]"
            arguments += passing([Parameter(want.parameter, self.definition.result, want.style)], [value])
        return arguments


class _Needs(dict[tuple[bool, ...], object]):
    """`needs`, for each value of the node's `needs_input_grad`."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout

    def __missing__(self, flags: tuple[bool, ...]) -> object:
        return self.setdefault(flags, self.layout.operator.signature.read_needs(handover.needed(self.layout, flags)))
