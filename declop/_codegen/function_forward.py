"""The `forward` of an autograd Function that is generated for one kernel of an op and its backward rule."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from .._autograd import in_place, overwritten_arguments, saved_tensors
from .._autograd.first_outputs import FirstOutputs
from .._autograd.plan import choose_rule, plan_for
from .._dispatch.operator import Operator
from .._dispatch.shared_results import ResidualUse
from .._read.definition import Source
from .._torch import autograd, functions, keys, tracing
from .._types.kind import tupled
from . import accept_outputs, backward_fallback, function_backward
from .node_inputs import can_generate_nodes
from .node_variables import NodeVariables, can_print
from .source import Module, passing
from .variables import Variable, names, packing, slots_in, unpacking

_FORWARD = """
    def _d_forward(_d_ctx, $parameters):
        $unpack_arguments
        $prepare
        _d_result = $kernel($arguments)
        $accept_result
        $unpack_result
        $save
        $store_state
        return $outputs
"""

_RUN_SAVE = """
    with $without_autocast():
        _d_value = $call
    _d_from_save, _d_more, _d_extra = $split_saved($plan, _d_value, $unsaved, $tracked, $plain, $outputs)
"""

_WITH_WRITES = """
    def _d_record($parameters):
        $unpack_arguments
        _d_result, $new = $apply($arguments)[-1]
        $finish_writes
        return _d_result
"""


def generate_node(
    operator: Operator, module: Module, backend: str, kernel: Callable[..., Any], with_residuals: bool
) -> Callable[..., Any] | None:
    """A function that runs the kernel and records its gradient. None where the general rules must."""
    if not can_generate_nodes(operator) or backend.startswith("NestedTensor"):
        return None
    plan = plan_for(operator, choose_rule(operator, backend))
    if not can_print(plan):
        return None
    return _ForwardWriter(NodeVariables(plan), module, with_residuals).node(backend, kernel)


class _ForwardWriter:
    def __init__(self, node: NodeVariables, module: Module, with_residuals: bool) -> None:
        self.variables, self.plan, self.module, self.name = node, node.plan, module, module.name
        self.definition, self.with_residuals = node.operator.definition, with_residuals
        self.result = "_d_result.result" if self.definition.residuals else "_d_result"
        self.constants = ["_d_constants"] if node.constants else []
        self.has_lists = any(variable.is_list for variable in node.inputs)
        self.parameters = ", ".join(self.constants + (["*_d_inputs"] if self.has_lists else names(node.inputs)))
        self.lengths = [variable.prefixed("length").name for variable in node.inputs]
        is_tuple_of_outputs = node.operator.signature.result.is_tensors and node.outputs == node.result
        has_extra_outputs = node.extra_outputs or self.plan.takes_saved
        self.returns_result = not with_residuals and (node.is_single or (is_tuple_of_outputs and not has_extra_outputs))
        """Otherwise it returns its flat outputs, for autograd, and last a tuple with the result first."""

    def node(self, backend: str, kernel: Callable[..., Any]) -> Callable[..., Any]:
        module, node = self.module, self.variables
        module.globals |= functions.NAMES
        forward = module.define("_d_forward", self._forward(backend, kernel))
        backward = module.define("_d_backward", function_backward.lines(node, module, self.returns_result))
        prepare = functools.partial(backward_fallback.prepare_for_compiled_autograd, node)
        apply = functions.bare(node.operator.title, forward, tracing.skip_dynamo(backward), prepare)
        return apply if self.returns_result else module.define("_d_record", self._record(apply))

    def _unpack_arguments(self) -> list[str]:
        node = self.variables
        lines = [f"{tupled(node.constants)} = _d_constants"] if node.constants else []
        return lines + unpacking(node.inputs, "_d_inputs", self.lengths, self.name) if self.has_lists else lines

    def _forward(self, backend: str, kernel: Callable[..., Any]) -> list[str]:
        node, module = self.variables, self.module
        values = [node.value(index, self.name) for index in range(len(node.parameters))]
        first = ["_d_op", "_d_needs"] if self.definition.forward.takes_needs else ["_d_op"]
        use = ResidualUse.NODE if self.plan.residuals_may_be_saved else ResidualUse.NOBODY
        use = ResidualUse.UNKNOWN if self.with_residuals else use
        slowly = accept_outputs.finishing(node.operator, module, values, use, repr(backend))
        viewed = accept_outputs.viewable(node.operator)
        state = [f"_d_ctx.state = {tupled(list(node.state.values()))}"] if node.state else []
        return module.fill(
            _FORWARD,
            parameters=self.parameters,
            unpack_arguments=self._unpack_arguments(),
            prepare=self._prepare(),
            kernel=kernel,
            arguments=", ".join(first + passing(node.parameters, values)),
            accept_result=accept_outputs.accepting(node.operator, module, names(node.written), slowly, True, viewed),
            unpack_result=self._unpack_result(),
            save=self._save(),
            store_state=[functions.NOT_FILLING, *state],
            outputs=self._outputs(),
        )

    def _prepare(self) -> list[str]:
        """Lines that make the instance, `needs`, and the aliases of `Mut` arguments."""
        node, save = self.variables, self.definition.save
        lines = [] if node.op is None else [f"_d_op = {self.name(node.op, 'op')}"]
        if self.definition.forward.takes_needs or (self.plan.takes_saved and save and save.takes(Source.NEEDS)):
            lines += node.reading_needs(self.lengths, self.name)
        for tensor in node.written:
            old, clone = tensor.prefixed("old").name, tensor.each("{}.clone()")
            if tensor in node.tracked:
                alias = tensor.prefixed("target").each(self.name(in_place.begin) + "({})")
                lines.append(f"{old}, {tensor.name} = {tensor.name}, {alias}")
            else:
                lines.append(f"{old} = {clone if tensor in node.saved else tensor.name}")
                lines.append(tensor.each(self.name(autograd.bump_versions, "bump_versions") + "(({},))"))
        return lines

    def _unpack_result(self) -> list[str]:
        node, definition, lines = self.variables, self.definition, []
        used = node.saved + node.with_meta + (node.outputs if node.compares_runs or not self.returns_result else [])
        slots = [*slots_in(definition.result, self.result, self.name)]
        slots += slots_in(definition.residuals, "_d_result.residuals", self.name)
        for variable, slot in zip(node.result + node.residuals, slots):
            if not variable.column.mutable and (variable in used or not variable.column.is_tensor):
                lines.append(f"{variable.name} = {slot}")
        for tensor, new in node.new.items():
            lines.append(f"{new.name}, {tensor.name} = {tensor.name}, {tensor.prefixed('old').name}")
        if node.compares_runs:
            given = f"{self.name(node.operator, 'operator')}, {packing(node.outputs)}, {packing(node.saved)}"
            lines.append(f"_d_ctx.first_outputs = {self.name(FirstOutputs.of, 'first_outputs')}({given})")
        for tensor in node.tracked:
            lines += self._declare_write(tensor)
        return lines

    def _declare_write(self, tensor: Variable) -> list[str]:
        new, target, lines = self.variables.new[tensor].name, tensor.prefixed("target"), []
        if tensor not in self.variables.saved:
            lines.append(f"{new} = " + target.each_with(new, self.name(in_place.as_output) + "({0}, {1})", self.name))
        declare = f"{self.name(in_place.declare)}(_d_ctx, {{0}}, {{1}}, {self.plan.saves_new_values})"
        return [*lines, target.each_with(new, declare, self.name)]

    def _save(self) -> list[str]:
        node, plan, lines = self.variables, self.plan, []
        for tensor in node.of(slot for slot in plan.constants if slot in plan.saved + plan.read_by_save):
            lines.append(f"{tensor.name} = {tensor.each('({0}.detach() if {0}.requires_grad else {0})')}")
        for tensor in node.extra_outputs:
            if self.with_residuals or tensor in node.result:  # the tensor that the caller gets stays out of the graph
                lines.append(f"{tensor.name} = {tensor.each('{}.detach()')}")
        if plan.takes_saved:
            return [*lines, *self._run_save(), functions.SAVING.format(packing(node.saved, "*_d_more"))]
        if plan.rule is None:
            lines.append(f"_d_ctx.watched = {self.name(overwritten_arguments.watch)}({packing(node.saved)})")
        return [*lines, functions.SAVING.format(packing(node.saved))] if node.saved else lines

    def _run_save(self) -> list[str]:
        node, name, save = self.variables, self.name, self.definition.save
        assert save is not None
        ready = {Source.RESULT: self.result, Source.RESIDUALS: "_d_result.residuals"}
        call = f"{name(save.function)}({', '.join(['_d_op', *node.arguments_for(save, name, ready)])})"
        if self.definition.saved is not None:
            call = f"{name(saved_tensors.flatten_saved)}({name(self.definition, 'definition')}, {call})"
        return self.module.fill(
            _RUN_SAVE,
            without_autocast=keys.without_autocast,
            call=call,
            split_saved=saved_tensors.split_saved,
            plan=self.plan,
            unsaved=packing(node.of(self.plan.unsaved_arguments)),
            tracked=packing(dict.fromkeys(node.saved + node.outputs)),
            plain=tupled(node.plain),
            outputs=packing(node.outputs),
        )

    def _outputs(self) -> str:
        node, result = self.variables, "_d_result" if self.with_residuals else self.result
        if self.returns_result:
            return result
        last = [tupled([result, *(node.new[tensor].name for tensor in node.tracked)])]
        return packing(node.outputs + node.extra_outputs, *(["*_d_extra", *last] if self.plan.takes_saved else last))

    def _record(self, apply: Callable[..., Any]) -> list[str]:
        """The function that applies the node, and then finishes the record of its writes."""
        node, name = self.variables, self.name
        if not node.tracked:
            return [f"def _d_record({self.parameters}):", f"    return {name(apply)}({self.parameters})[-1][0]"]
        keeps_old_value = [tensor for tensor in node.tracked if tensor in node.saved]
        given = [
            each._replace(name=each.each("{}.clone()")) if each in keeps_old_value else each for each in node.inputs
        ]
        inputs, finish = [each.spread for each in given], name(in_place.finish) + "({0}, {1})"
        lines = [tensor.each_with(node.new[tensor].name, finish, name) for tensor in node.tracked]
        result, kind = "_d_result.result" if self.with_residuals else "_d_result", self.definition.result
        if kind.mutable:  # the caller gets its own tensor back, and not the alias
            written, slots = iter(node.written), zip(kind.columns, slots_in(kind, result, name))
            own = [next(written).name if column.mutable else slot for column, slot in slots]
            lines.append(f"{result} = {kind.rebuilding(own, name)}")
        return self.module.fill(
            _WITH_WRITES,
            parameters=self.parameters,
            unpack_arguments=self._unpack_arguments(),
            new=", ".join(node.new[tensor].name for tensor in node.tracked),
            apply=apply,
            arguments=", ".join(self.constants + inputs),
            finish_writes=lines,
        )
