"""The `backward` of a generated autograd Function.

It takes the usual case alone: gradients of plain tensors that come back in the right shapes. Anything else goes to the
general backward pass, by way of `backward_fallback`.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from .._autograd import compiled_autograd, overwritten_arguments
from .._autograd.backward import residuals_overwritten
from .._autograd.call_record import TensorMeta, cloned
from .._read.definition import Rule, Source
from .._torch import autograd, guards, keys
from .._types import tree
from .._types.kind import all_of, tupled
from .._types.leaves import Nothing
from .._types.records import Record, members_with_grads
from . import accept_grads, backward_fallback, choose_backward, create_graph, recompute
from .node_variables import NodeVariables
from .source import Module, any_of, passing
from .variables import Variable, names, packing, unpacking

_BACKWARD = """
    def _d_backward(_d_ctx, $parameters):
        if $is_dynamo_compiling():
            $under_compiled_autograd
        if _d_any_autocast():
            with $without_autocast():
                return _d_ctx.apply($parameters)
        $body
"""

_UNPACK = """
    $unpack_state
    if _d_forward_ad._current_level >= 0 or _d_transforms_active() or $unusual:
        $fall_back
    _d_saved = $saved_tensors
    $unpack_saved
"""

_WRITTEN = """
    $unpack
    $fill_grads
    $run
    $accept_grads
    return $match($node, $rule, _d_ctx, _d_saved, $grads, _d_value)
"""

_RUN_OR_WATCH = """
    if $is_grad_enabled():
        _d_value = $watched($partial($rule, $arguments), $used_grads)
        if _d_value is $declined:
            $fall_back
    else:
        _d_value = $rule($arguments)
"""

_DERIVED = """
    $unpack
    def _d_again(*_d_inputs):
        $unpack_inputs
        return $forward($arguments)
    return $recompute($node, _d_ctx, _d_saved, $grads, _d_again, $inputs)
"""


def _zeros(meta: tuple[Any, ...] | None) -> Tensor | None:
    return None if meta is None else torch.zeros(meta[0], dtype=meta[1], device=meta[2])


def _filled(grads: Sequence[Tensor | None], metas: Sequence[tuple[Any, ...] | None]) -> list[Tensor | None]:
    return [_zeros(meta) if grad is None else grad for grad, meta in zip(grads, metas)]


def _all_none(grads: Sequence[Tensor | None]) -> bool:
    return all(grad is None for grad in grads)


def _with_tensors(from_save: Any, saved: Sequence[Tensor]) -> Any:
    return tree.map_leaves(lambda leaf: saved[leaf.saved_index] if type(leaf) is TensorMeta else leaf, from_save.tree)  # type: ignore[index]


def _grads(outputs: Iterable[Variable]) -> list[Variable]:
    return [output.prefixed("grad") for output in outputs]


def lines(node: NodeVariables, module: Module, returns_result: bool) -> list[str]:
    return _BackwardWriter(node, module).function(returns_result)


class _BackwardWriter:
    def __init__(self, node: NodeVariables, module: Module) -> None:
        self.node, self.plan, self.module, self.name = node, node.plan, module, module.name
        self.definition, self.outputs = node.operator.definition, node.outputs + node.extra_outputs
        self.is_starred = self.plan.takes_saved or any(output.is_list for output in self.outputs)
        self.grads = "_d_grads[:-1]" if self.is_starred else packing(_grads(self.outputs))
        self.consumes = self.plan.rule is not None and self.plan.rule.consumes

    def _saved_tensors(self) -> str:
        if self.plan.rule is not None:
            return "_d_ctx.saved_tensors"
        unpack, operator = self.name(overwritten_arguments.unpack), self.name(self.node.operator, "operator")
        return f"{unpack}({operator}, _d_ctx, _d_ctx.watched)"

    def _fall_back(self, saved: str = "") -> str:
        saved = saved or self._saved_tensors()
        general, overwritten = self.name(backward_fallback.run_backward), ", _d_overwritten" if self.consumes else ""
        return f"return {general}({self.name(self.node, 'node')}, _d_ctx, {saved}, {self.grads}{overwritten})"

    def function(self, returns_result: bool) -> list[str]:
        parameters = ["*_d_grads"] if self.is_starred else names(_grads(self.outputs))
        if not (self.is_starred or returns_result):
            parameters.append("_d_")
        if self.plan.rule is not None:
            body = self._written(self.plan.rule)
        else:
            body = self._derived() if recompute.is_enough(self.plan) else [self._fall_back()]
        return self.module.fill(
            _BACKWARD,
            parameters=", ".join(parameters),
            is_dynamo_compiling=torch.compiler.is_dynamo_compiling,
            under_compiled_autograd=self.node.returning(
                f"*{self.name(compiled_autograd.traced)}(_d_ctx, {self.grads})"
            ),
            without_autocast=keys.without_autocast,
            body=body,
        )

    def _lengths(self, variables: Iterable[Variable]) -> list[str]:
        return [f"{self.name(len)}({self.node.meta(variable)})" for variable in variables]

    def _absent(self, grad: Variable) -> str:
        return f"{self.name(_all_none)}({grad.name})" if grad.is_list else f"{grad.name} is None"

    def _unpack(self, used: Sequence[Variable], must_be_plain: bool, takes_needs: bool) -> list[str]:
        """Lines that fall back for an unusual call, and give all else its name. The rule gets the grads of `used`."""
        node, name, takes_saved = self.node, self.name, self.plan.takes_saved
        state = [f"{tupled(list(node.state))} = _d_ctx.state"] if node.state else []
        if self.is_starred:
            rest = "_d_extra" if takes_saved else ""
            state += unpacking(_grads(self.outputs), self.grads, self._lengths(self.outputs), name, rest)
        if self.consumes:
            error = f"{name(residuals_overwritten)}({name(node.operator, 'operator')}, {name(self.plan.rule, 'rule')})"
            state += ["if _d_overwritten:", f"    raise {error}"]
        unusual = [] if create_graph.is_enough(self.plan) else [f"{name(torch.is_grad_enabled)}()"]
        unusual.append(all_of(*map(self._absent, _grads(used))) or "True")
        unusual += [f"not ({self._absent(grad)})" for grad in _grads(each for each in self.outputs if each not in used)]
        unusual += [f"{name(torch.is_inference_mode_enabled)}()", f"{name(autograd.saved_tensor_hooks)}(True)"]
        if takes_saved:
            unusual.append(f"_d_extra and not {name(_all_none)}(_d_extra)")
        if must_be_plain:
            unusual.append(f"not {name(guards.PlainTensorTest(), 'plain')}.holds{packing(_grads(used))}")
        saved = (
            unpacking(node.saved, "_d_saved", self._lengths(node.saved), name, "_d_" if takes_saved else "")
            if node.saved
            else []
        )
        if node.op is not None:
            saved.append(f"_d_op = {name(node.op, 'op')}")
        if takes_needs:
            saved += node.reading_needs(self._lengths(node.inputs), name)
        return self.module.fill(
            _UNPACK,
            unpack_state=state,
            unusual=any_of(*unusual),
            fall_back=self._fall_back(),
            saved_tensors=self._saved_tensors() if node.saved or takes_saved else "()",
            unpack_saved=saved,
        )

    def _derived(self) -> list[str]:
        node, forward = self.node, self.definition.forward
        values = [node.value(index, self.name) for index in range(len(node.parameters))]
        arguments = ["_d_op", *passing(node.parameters, values)]
        if forward.takes_needs:
            arguments.append("needs=_d_needs")
        return self.module.fill(
            _DERIVED,
            unpack=self._unpack(node.outputs, must_be_plain=True, takes_needs=forward.takes_needs),
            unpack_inputs=unpacking(node.inputs, "_d_inputs", self._lengths(node.inputs), self.name),
            forward=forward.function,
            arguments=", ".join(arguments),
            recompute=recompute.backward,
            node=node,
            grads=self.grads,
            inputs=packing(node.inputs),
        )

    def _written(self, rule: Rule) -> list[str]:
        node, name, fill_grads = self.node, self.name, []
        used = node.of(position for position in self.plan.outputs if position in self.plan.grads_taken)
        for output, grad in zip(used, _grads(used)):
            if output.is_list:
                fill_grads.append(f"{grad.name} = {name(_filled)}({grad.name}, {node.meta(output)})")
            elif len(used) > 1:
                fill_grads += [f"if {grad.name} is None:", f"    {grad.name} = {name(_zeros)}({node.meta(output)})"]
        backends = [backend for backend, own in self.definition.backward_kernels.items() if own is rule]
        function, arguments = choose_backward.on_device(backends, rule.function), self._arguments(rule)
        run = ["_d_overwritten.append(True)"] if rule.consumes else []
        if rule.kernels:
            run += choose_backward.lines(node, self.module, self._arguments, _grads(used), self.grads)
        elif create_graph.is_enough(self.plan):
            run += self.module.fill(
                _RUN_OR_WATCH,
                watched=name(create_graph.WatchedBackward(self.plan), "watched"),
                partial=functools.partial,
                rule=function,
                arguments=arguments,
                used_grads=", ".join(grad.spread for grad in _grads(used)),
                declined=name(create_graph.DECLINED, "declined"),
                fall_back=self._fall_back("_d_saved"),
            )
        else:
            run.append(f"_d_value = {name(function)}({arguments})")
        must_be_plain = rule.consumes or rule is not self.definition.backward
        return self.module.fill(
            _WRITTEN,
            unpack=self._unpack(used, must_be_plain, rule.takes(Source.NEEDS)),
            fill_grads=fill_grads,
            run=run,
            accept_grads=accept_grads.accepting(node, self.module),
            match=backward_fallback.match_grads,
            node=node,
            rule="_d_rule" if rule.kernels else rule,
            grads=self.grads,
        )

    def _arguments(self, rule: Rule, with_copies: bool = True) -> str:
        name, rule = self.name, rule if with_copies else attrs.evolve(rule, overwrites=frozenset())
        first = [f"{name(cloned)}({grad})" if "" in rule.overwrites else grad for grad in self._result_grad(rule)]
        saved = f"{name(_with_tensors)}(_d_from_save, _d_saved)"
        if self.definition.saved is not None:
            saved = f"{name(self.definition.saved, 'kind')}.rebuild({saved})"
        return ", ".join(["_d_op", *first, *self.node.arguments_for(rule, name, {Source.SAVED: saved})])

    def _result_grad(self, rule: Rule) -> list[str]:
        kind, slots = self.definition.result, self.node.grads(self.node.result)
        if isinstance(kind, Nothing):
            return []
        chosen = members_with_grads(kind, rule.width)
        if chosen is None or not isinstance(kind, Record):
            return [kind.rebuilding(slots, self.name, gradient=True)]
        members = kind.rebuilding_members(slots, self.name, gradient=True)
        return [members[chosen] if isinstance(chosen, int) else tupled([members[index] for index in chosen])]
