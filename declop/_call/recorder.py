"""An autograd node that is generated for one op, where its tensors are plain arguments and results.

It takes the usual case alone: a first derivative, of real tensors, in the right shapes. For anything else it describes
the call to the general backward pass, and leaves the rest to that.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._lower.signature import fill, tensors_in
from .._read.definition import Parameter, Rule, Source
from .._rules import derived, gradients
from .._rules.forcing import may_be_forced
from .._rules.matching import match_gradients
from .._rules.nodes import Gradients
from .._rules.operator import Operator
from .._rules.record import Record, Ref
from .._torch import functions, guards, keys, memory, tracing
from .._types.kind import Kind
from .._types.records import Tuple
from . import results
from .source import Module, indented, passing


def _members(kind: Kind | None, source: str) -> list[tuple[str, Kind]]:
    if isinstance(kind, Tuple):
        return [(f"{source}[{index}]", member) for index, member in enumerate(kind.members)]
    return [(source, kind)] if kind else []


def is_tensor(kind: Kind) -> bool:
    """A Tensor, or an optional one."""
    return kind.exact is Tensor or (len(kind.columns) == 1 and [m.exact for m in kind.members] == [Tensor, None])


def tensor_parameters(operator: Operator) -> list[Parameter]:
    return [parameter for parameter in operator.definition.parameters if parameter.kind.holds_tensors]


def is_recordable(operator: Operator) -> bool:
    definition = operator.definition
    returned = _members(definition.result, "") + _members(definition.residuals, "")
    return (
        all(is_tensor(parameter.kind) for parameter in tensor_parameters(operator))
        and all(kind.exact is Tensor for _, kind in returned)
        and definition.result.differentiable
        and not (definition.mutates or definition.forward.takes_needs or definition.draws or definition.options.effects)
    )


def record_call(operator: Operator, values: Sequence[str]) -> str:
    """Source that calls `_d_recorder`, which gives the results and then, perhaps, the residuals."""
    pairs = list(zip(operator.definition.parameters, values))
    constants = "".join(f", {value}" for parameter, value in pairs if not parameter.kind.differentiable)
    inputs = "".join(f", {value}" for parameter, value in pairs if parameter.kind.differentiable)
    return f"_d_recorder((_d_kernel, _d_backend, _d_op{constants}){inputs})"


class Recorders:
    def __init__(self, operator: Operator, module: Module) -> None:
        self.operator, self.module = operator, module
        self.by_rule: dict[Rule | None, Callable[..., Any]] = {}

    def get(self, backend: str) -> Callable[..., Any] | None:
        operator = self.operator
        if not is_recordable(operator) or (operator.definition.backward_kernels and may_be_forced(operator)):
            return None
        rule = gradients.choose_rule(operator, backend)
        if rule is not None:
            has_constant_result = not all(kind.differentiable for _, kind in _members(operator.definition.result, ""))
            if rule.consumes or rule.takes(Source.SAVED) or (rule.takes(Source.RESULT) and has_constant_result):
                return None
        if rule not in self.by_rule:
            self.by_rule[rule] = _Recorder(operator, rule).generate(self.module)
        return self.by_rule[rule]


class _Recorder:
    """The node keeps `(op, *plain arguments, *shapes)` as its `state`, beside the tensors that the rule names."""

    def __init__(self, operator: Operator, rule: Rule | None) -> None:
        definition = operator.definition
        self.operator, self.rule = operator, rule
        self.parameters = definition.parameters
        self.plain = [p.name for p in self.parameters if not p.kind.holds_tensors]
        self.inputs = [p.name for p in self.parameters if p.kind.differentiable]
        self.result_kinds = [kind for _, kind in _members(definition.result, "")]
        self.results = [f"_d_out{index}" for index in range(len(self.result_kinds))]
        self.residuals = [f"_d_residual{index}" for index in range(len(_members(definition.residuals, "")))]
        tensors = [p.name for p in tensor_parameters(operator)]
        if rule is None:
            self.kept = [] if derived.obstacle(operator) else tensors
        else:
            self.kept = [
                p.name for i, p in enumerate(self.parameters) if p.name in tensors and rule.takes(Source.ARGUMENT, i)
            ]
            self.kept += self.results * rule.takes(Source.RESULT) + self.residuals * rule.takes(Source.RESIDUALS)
        self.unsaved = [name for name in tensors if name not in self.kept]
        # As outputs of the node, residuals show it when a higher derivative passes through them.
        can_derive = not self.unsaved and not derived.obstacle(operator)
        self.hidden = [name for name in self.residuals if name in self.kept and not can_derive]
        self.described = self.results if len(self.results) > 1 else []

    def generate(self, module: Module) -> Callable[..., Any]:
        module.globals |= functions.NAMES | guards.NAMES
        forward = module.define("_d_forward", self._forward(module))
        backward = tracing.never_captured(module.define("_d_backward", self._backward(module)))
        return functions.bare(self.operator.title, forward, backward)

    def _shape(self, name: str) -> str:
        is_optional = any(p.name == name and p.kind.exact is None for p in self.parameters)
        return f"None if {name} is None else {name}.shape" if is_optional else f"{name}.shape"

    def _forward(self, module: Module) -> list[str]:
        operator, definition, name = self.operator, self.operator.definition, module.name
        constants = [p.name for p in self.parameters if not p.kind.differentiable]
        result = "_d_result.result" if definition.residuals else "_d_result"
        sources = _members(definition.result, result) + _members(definition.residuals, "_d_result.residuals")
        lines = [
            f"{', '.join(['_d_kernel', '_d_backend', '_d_op', *constants])} = _d_constants",
            f"_d_result = _d_kernel({', '.join(['_d_op', *passing(self.parameters)])})",
            "while True:",
            *indented(results.accept(operator, module, (), ["break"])),
            f"    _d_result = {results.finishing(operator, module)}",
            "    break",
            *(f"{local} = {source}" for local, (source, _) in zip(self.results + self.residuals, sources)),
        ]
        for constant in set(constants) & set(self.kept):
            lines += [
                f"if {constant} is not None and {constant}.requires_grad:",
                f"    {constant} = {constant}.detach()",
            ]
        if self.kept:
            lines.append(f"_d_ctx.save_for_backward({', '.join(self.kept)})")
        constant_results = [local for local, kind in zip(self.results, self.result_kinds) if not kind.differentiable]
        if constant_results:
            lines.append(f"_d_ctx.mark_non_differentiable({', '.join(constant_results)})")
        state = [
            *self.plain,
            *map(self._shape, self.unsaved),
            *(f"{name(Ref.to, 'refer')}({n})" for n in self.described),
        ]
        outputs = self.results + self.hidden
        is_bare = definition.result.exact is Tensor and not definition.residuals
        lines += [
            "_d_ctx.materialize_grads = False",
            f"_d_ctx.state = ({', '.join(['_d_op', *state])},)",
            f"return {', '.join(outputs)}{',' * (not is_bare)}",
        ]
        return [f"def _d_forward({', '.join(['_d_ctx', '_d_constants', *self.inputs])}):", *indented(lines)]

    def _backward(self, module: Module) -> list[str]:
        rule, name, definition = self.rule, module.name, self.operator.definition
        grads, hidden = [f"_d_grad{n}" for n in range(len(self.results))], [f"_d_grad{n}" for n in self.hidden]
        everything = f"({', '.join(grads + hidden)},)"
        header = f"def _d_backward({', '.join(['_d_ctx', *grads, *hidden])}):"
        general = f"return {name(self.general)}(_d_ctx, {everything})"
        if rule is None:
            return [header, f"    {general}"]
        given = [grad for grad, kind in zip(grads, self.result_kinds) if kind.differentiable]
        unusual = [f"{name(torch.is_grad_enabled)}()", "_d_forward_ad._current_level >= 0", "_d_transforms_active()"]
        unusual += ["_d_any_autocast()", *(f"{grad} is None" for grad in given), *(f"{g} is not None" for g in hidden)]
        if rule is not definition.backward:
            unusual.append(f"not {name(_are_plain)}({', '.join(given)})")
        shapes = [f"_d_shape_{unsaved}" for unsaved in self.unsaved]
        lines = [f"if {' or '.join(unusual)}:", f"    {general}"]
        lines.append(f"{', '.join(['_d_op', *self.plain, *shapes, *['_d_'] * len(self.described)])}, = _d_ctx.state")
        if self.kept:
            lines.append(f"{', '.join(self.kept)}, = _d_saved = _d_ctx.saved_tensors")
        arguments = ["_d_op", self._first(module, grads), *self._wanted(module)]
        lines.append(f"_d_value = {name(rule.function)}({', '.join(arguments)})")

        found = [f"_d_grad_{input}" for input in self.inputs]
        tests = [
            f"({grad} is None or {name(type)}({grad}) is {name(Tensor)} and {grad}.shape == "
            f"{f'_d_shape_{input}' if input in self.unsaved else f'({self._shape(input)})'})"
            for grad, input in zip(found, self.inputs)
        ]
        accept = [
            f"{', '.join(found)} = _d_value",
            f"if {' and '.join(tests)}:",
            f"    return None, {', '.join(found)}",
        ]
        if len(found) > 1:
            is_tuple = f"if {name(type)}(_d_value) is {name(tuple)} and {name(len)}(_d_value) == {len(found)}:"
            accept = [is_tuple, *indented(accept)]
        matched = f"return {name(self.matched)}(_d_ctx, {'_d_saved' if self.kept else '()'}, {everything}, _d_value)"
        return [header, *indented([*lines, *accept, matched])]

    def _shaped(self, module: Module, kind: Kind | None, items: Sequence[str]) -> str:
        if not isinstance(kind, Tuple):
            return items[0]
        return f"{'' if kind.cls is tuple else module.name(kind.cls)}({', '.join(items)},)"

    def _first(self, module: Module, grads: Sequence[str]) -> str:
        assert self.rule is not None
        kind = self.operator.definition.result
        items = [grad if member.differentiable else "None" for grad, member in zip(grads, self.result_kinds)]
        if isinstance(kind, Tuple) and kind.cls is tuple and self.rule.width != len(items):
            kept = [item for item in items if item != "None"]
            return kept[0] if len(kept) == 1 < len(items) and self.rule.width != 1 else self._shaped(module, kind, kept)
        return self._shaped(module, kind, items)

    def _wanted(self, module: Module) -> list[str]:
        assert self.rule is not None
        definition, arguments = self.operator.definition, []
        for want in self.rule.wants:
            if want.source is Source.ARGUMENT:
                value = self.parameters[want.argument].name
            elif want.source is Source.RESULT:
                value = self._shaped(module, definition.result, self.results)
            elif want.source is Source.RESIDUALS:
                value = self._shaped(module, definition.residuals, self.residuals)
            else:
                value = f"{module.name(self.needs)}(_d_ctx.needs_input_grad)"
            arguments += passing([Parameter(want.parameter, definition.result, want.style)], [value])
        return arguments

    def needs(self, flags: tuple[bool, ...]) -> object:
        known = self.operator.cache
        if ("needs", flags) not in known:
            known["needs", flags] = self.operator.signature.read_needs(self._needed(flags))
        return known["needs", flags]

    def _needed(self, flags: Sequence[bool]) -> list[bool]:
        needed = dict(zip(self.inputs, flags[1:]))
        return [needed.get(parameter.name, False) for parameter in self.parameters]

    def _describe(
        self, ctx: Any, saved: Sequence[Tensor | None], grads: Gradients
    ) -> tuple[gradients.Backward, list[Tensor]]:
        """The general backward pass for this call, and the tensors that it has to be given."""
        operator, signature = self.operator, self.operator.signature
        op, *state = ctx.state
        values = dict(zip([*self.plain, *self.unsaved, *self.described], state))
        kept = [tensor for tensor in saved if tensor is not None]
        refs: dict[str, Ref] = {name: values[name] for name in self.described}
        some = next(grad for grad in grads if grad is not None)
        for name in self.unsaved:
            if values[name] is not None:
                refs[name] = Ref(values[name], some.dtype, some.device)
        present = [(name, tensor) for name, tensor in zip(self.kept, saved) if tensor is not None]
        for index, (name, tensor) in enumerate(present):
            refs[name] = Ref.to(tensor)
            refs[name].kept = index
        inputs = [name for name in self.inputs if name in refs]
        for index, name in enumerate(inputs):
            refs[name].dtype, refs[name].device = memory.edge_metadata(ctx, index) or (refs[name].dtype, some.device)

        returns = [refs.get(name) or Ref.to(some) for name in self.results + self.residuals]
        for position, index in enumerate(self._outputs(returns)):
            returns[index].output = position
        holding = [p.name for p in tensor_parameters(operator)]
        arguments = [
            (some if p.name in refs else None) if p.name in holding else values[p.name] for p in self.parameters
        ]
        flat = signature.flatten(op, arguments)
        flat = fill(
            flat,
            [refs[n] for n in holding if n in refs],
            [a.slots[0] for a in signature.arguments if a.parameter.name in holding],
        )
        needed = self._needed(ctx.needs_input_grad)
        wanted = [need for need, p in zip(needed, self.parameters) if p.name in inputs]
        backward = gradients.Backward(
            Record(operator, flat, flat, returns, needed), self.rule, wanted, len(self._outputs(returns))
        )
        backward.named_all = all(ref.kept >= 0 for ref in tensors_in(flat, Ref))
        backward.hides = any(_is_inexact(refs[name]) for name in self.residuals if name in self.kept)
        backward.is_transformed = False
        return backward, kept

    def _outputs(self, returns: Sequence[Ref]) -> list[int]:
        return [index for index in self.operator.signature.differentiable_returns if _is_inexact(returns[index])]

    def _spread(self, backward: gradients.Backward, found: Gradients) -> tuple[Tensor | None, ...]:
        """One gradient for each argument of the node, absent ones too."""
        by_ref = dict(zip(backward.inputs, found))
        slots = self.operator.signature.differentiable
        return None, *(by_ref.get(backward.record.flat[slot]) for slot in slots)

    def general(self, ctx: Any, grads: Gradients) -> tuple[Tensor | None, ...]:
        if all(grad is None for grad in grads):
            return (None,) * (1 + len(self.inputs))
        backward, kept = self._describe(ctx, ctx.saved_tensors, grads)
        given = [grads[index] for index in self._outputs(backward.record.returns)] + list(grads[len(self.results) :])
        return self._spread(backward, backward(kept, given))

    def matched(
        self, ctx: Any, saved: Sequence[Tensor | None], grads: Gradients, value: object
    ) -> tuple[Tensor | None, ...]:
        assert self.rule is not None
        backward = self._describe(ctx, saved, grads)[0]
        found = dict(zip(backward.wanted, match_gradients(backward.record, self.rule, value, backward.wanted)))
        return self._spread(backward, [found.get(ref) for ref in backward.inputs])


def _is_inexact(ref: Ref) -> bool:
    return ref.dtype.is_floating_point or ref.dtype.is_complex


def _are_plain(*tensors: Tensor) -> bool:
    return (
        all(map(guards.is_plain, tensors))
        and not guards.is_watched()
        and bool(keys.plain_backend(keys.of_call(tensors)))
    )
