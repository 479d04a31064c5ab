"""An autograd node that is generated for one kernel of an op, and for its backward rule."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from .._autograd import backward, call_record
from .._dispatch.forcing import may_be_forced
from .._dispatch.operator import Operator
from .._read.definition import Source
from .._torch import autograd, functions, guards, keys, tracing
from .._types.kind import tupled
from . import accept_outputs, backward_fallback, function_backward, saving
from .arguments import is_recordable, slots_in
from .layout import Layout
from .source import Module, indented, passing
from .variables import Part, names, packing, unpacking


class Recorders:
    """A recorder takes a call as `Arguments` says, and gives its result. A `whole` one gives the residuals too."""

    def __init__(self, operator: Operator, module: Module) -> None:
        self.operator, self.module = operator, module
        self.made: dict[object, Callable[..., Any] | None] = {}

    def get(self, backend: str, kernel: Callable[..., Any], whole: bool = False) -> Callable[..., Any] | None:
        operator = self.operator
        if operator.definition.backward_kernels and may_be_forced(operator):
            return None
        if (backend, kernel, whole) not in self.made:
            self.made[backend, kernel, whole] = self._make(backend, kernel, whole)
        return self.made[backend, kernel, whole]

    def _make(self, backend: str, kernel: Callable[..., Any], whole: bool) -> Callable[..., Any] | None:
        if not is_recordable(self.operator) or backend.startswith("NestedTensor"):
            return None
        layout = Layout(self.operator, backward.choose_rule(self.operator, backend))
        return _Writer(layout, self.module, backend, kernel, whole).recorder() if layout.is_served() else None


class _Writer:
    def __init__(self, layout: Layout, module: Module, backend: str, kernel: Callable[..., Any], whole: bool) -> None:
        self.layout, self.module, self.name = layout, module, module.name
        self.operator, self.definition = layout.operator, layout.operator.definition
        self.backend, self.kernel, self.whole = backend, kernel, whole
        self.own = "_d_result.result" if self.definition.residuals else "_d_result"
        self.first = ["_d_constants"] * bool(layout.constants)
        self.has_lists = any(part.is_list for part in layout.inputs)
        self.parameters = ", ".join(self.first + (["*_d_inputs"] if self.has_lists else names(layout.inputs)))
        is_outputs = self.operator.signature.result.is_tensors and layout.outputs == layout.result
        self.is_bare = not whole and (layout.is_single or (is_outputs and not (layout.hidden or layout.saves)))
        """The node gives the result itself. Otherwise its last output is a tuple that begins with the result."""

    def recorder(self) -> Callable[..., Any]:
        module, layout = self.module, self.layout
        module.globals |= functions.NAMES | guards.NAMES
        forward = module.define("_d_forward", self._forward())
        pull = tracing.skip_dynamo(module.define("_d_backward", function_backward.lines(layout, module, self.is_bare)))
        apply = functions.bare(
            self.operator.title, forward, pull, functools.partial(backward_fallback.prepare_replay, layout)
        )
        return apply if self.is_bare else module.define("_d_record", self._record(apply))

    def _unpacking(self) -> list[str]:
        """Lines that give each slot its name."""
        layout = self.layout
        lines = [f"{tupled(layout.constants)} = _d_constants"] * bool(layout.constants)
        return lines + self._each_input(layout.inputs, "_d_inputs") * self.has_lists

    def _each_input(self, parts: Sequence[Part], source: str) -> list[str]:
        lengths = {part: own.prefixed("length").name for part, own in zip(parts, self.layout.inputs)}
        return unpacking(parts, source, lengths.__getitem__, self.name)

    def _record(self, apply: Callable[..., Any]) -> list[str]:
        """Where the kernel wrote to copies, `copy_` makes that an in-place op like any other."""
        layout, name = self.layout, self.name
        if not layout.copied:
            return [f"def _d_record({self.parameters}):", f"    return {name(apply)}({self.parameters})[-1][0]"]
        old = [part for part in layout.copied if part in layout.kept]
        given = [part.each("{}.clone()") if part in old else part.spread for part in layout.inputs]
        new = [layout.new[part].name for part in layout.copied]
        lines = [
            *self._unpacking(),
            f"_d_result, {', '.join(new)} = {name(apply)}({', '.join(self.first + given)})[-1]",
        ]
        lines += [part.each(f"{{}}.copy_({value})") for part, value in zip(layout.copied, new)]
        result, kind = "_d_result.result" if self.whole else "_d_result", self.definition.result
        if kind.mutable:
            echoed, slots = iter(layout.written), zip(kind.columns, slots_in(kind, result, name))
            lines.append(
                f"{result} = {kind.rebuilding([next(echoed).name if c.mutable else s for c, s in slots], name)}"
            )
        return [f"def _d_record({self.parameters}):", *indented([*lines, "return _d_result"])]

    def _forward(self) -> list[str]:
        layout = self.layout
        lines = self._unpacking() + [f"_d_op = {self.name(layout.op, 'op')}"] * (layout.op is not None)
        lines += self._running()
        read = layout.kept + (layout.named_by(self.definition.save) if layout.saves and self.definition.save else [])
        for part in dict.fromkeys(part for part in read if part in layout.tensors and not part.column.differentiable):
            lines.append(f"{part.name} = {part.each('({0}.detach() if {0}.requires_grad else {0})')}")
        shown = [part for part in layout.hidden if self.whole or part in layout.returned]
        lines += [f"{part.name} = {part.each('{}.detach()')}" for part in shown]  # the caller's stay out of the graph
        if layout.saves:
            lines += self._saving()
        if layout.kept or layout.saves:
            lines.append(functions.SAVING.format(packing(layout.kept, *["*_d_leaves"] * layout.saves)))
        state = {layout.measure(part).name: part.each("{}.shape") for part in layout.shaped}
        state |= {
            layout.measure(part).name: part.each("({0}.shape, {0}.dtype, {0}.device)") for part in layout.described
        }
        lines.append(functions.NOT_FILLING)
        lines += [f"_d_ctx.state = {tupled([state.get(item, item) for item in layout.state])}"] * bool(layout.state)
        result = "_d_result" if self.whole else self.own
        if not self.is_bare:
            last = tupled([result, *(layout.new[part].name for part in layout.copied)])
            result = packing(layout.outputs + layout.hidden, *["*_d_hidden"] * layout.saves, last)
        return [f"def _d_forward(_d_ctx, {self.parameters}):", *indented([*lines, f"return {result}"])]

    def _running(self) -> list[str]:
        """Lines that run the kernel, and give each slot of what it returned its name."""
        layout, definition, name = self.layout, self.definition, self.name
        lines = []
        if definition.forward.takes_needs or (layout.saves and definition.save and definition.save.takes(Source.NEEDS)):
            lines += function_backward.reading_needs(layout, name, self._each_input)
        for part in layout.written:
            old = part.prefixed("old").name
            if part in layout.copied:
                lines.append(f"{old}, {part.name} = {part.name}, {part.each('{}.clone()')}")
            else:
                lines.append(f"{old} = {part.each('{}.clone()') if part in layout.kept else part.name}")
                lines.append(part.each(f"{name(autograd.bump_versions, 'bump_versions')}(({{}},))"))
        values = [layout.value(index, name) for index in range(len(layout.parameters))]
        arguments = ["_d_op", *["_d_needs"] * definition.forward.takes_needs, *passing(layout.parameters, values)]
        lines.append(f"_d_result = {name(self.kernel)}({', '.join(arguments)})")
        finishing = accept_outputs.finishing(self.operator, self.module, values, repr(self.backend))
        lines += accept_outputs.accepting(
            self.operator, self.module, names(layout.written), finishing, is_recorded=True
        )
        used = [*layout.kept, *layout.described, *layout.outputs * (not self.is_bare or layout.saves)]
        slots = [
            *slots_in(definition.result, self.own, name),
            *slots_in(definition.residuals, "_d_result.residuals", name),
        ]
        for part, slot in zip(layout.result + layout.residuals, slots):
            if not part.column.mutable and (part in used or not part.column.is_tensor):
                lines.append(f"{part.name} = {slot}")
        for part, new in layout.new.items():
            lines.append(f"{new.name}, {part.name} = {part.name}, {part.prefixed('old').name}")
        return lines

    def _saving(self) -> list[str]:
        layout, name, save = self.layout, self.name, self.definition.save
        assert save is not None
        made = {Source.RESULT: self.own, Source.RESIDUALS: "_d_result.residuals"}
        call = f"{name(save.function)}({', '.join(['_d_op', *function_backward.wanted(layout, save, name, made)])})"
        if self.definition.saved is not None:
            call = f"{name(call_record.as_kept)}({name(self.definition, 'definition')}, {call})"
        named = [part for part in layout.tensors if part in layout.kept]
        known = ", ".join([*map(packing, (layout.unnamed, named, layout.outputs)), tupled(layout.held)])
        return [
            f"with {name(keys.without_autocast)}():",
            f"    _d_saved = {call}",
            f"_d_saving, _d_leaves, _d_hidden = {name(saving.Splitter(layout), 'split')}(_d_saved, {known})",
        ]
