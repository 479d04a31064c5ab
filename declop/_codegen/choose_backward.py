"""The lines of a generated `backward` that run one of several backward kernels.

They loop over `kernels.ranked` for the op `<name>_backward`, and test each kernel's conditions on local variables. What
they leave to the general backward pass is the derivative of `forward`, and the error where no kernel takes the call.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

from torch import Tensor

from .._autograd import serialized_backward
from .._dispatch import current_device, forcing, kernel_options, kernels
from .._read.definition import BackwardKernel, Function, Kernel, Rule, Source
from .._types.kind import all_of
from . import backward_fallback, choose_kernel
from .node_variables import NodeVariables
from .source import Module, indented
from .variables import Variable, tensors

_MAX_REMEMBERED = 1024

Order: TypeAlias = list[tuple[BackwardKernel | None, bool]]
"""Each kernel to try, and whether it runs without its `when` being asked."""


def lines(
    node: NodeVariables,
    module: Module,
    arguments: Callable[[Rule, bool], str],
    grads: Sequence[Variable],
    all_grads: str,
) -> list[str]:
    """They set `_d_rule` and `_d_value`, or return.

    `arguments` gives the source of a rule's arguments, with or without copies of what it overwrites.
    """
    name, rule = module.name, node.plan.rule
    assert rule is not None
    backend = rule.kernels[0].target
    general = f"return {name(backward_fallback.run_backward)}({name(node, 'node')}, _d_ctx, _d_saved, {all_grads})"
    body = []
    for kernel in rule.kernels:
        if kernel.method.name == "forward":
            body += [f"if _d_kernel is {name(kernel, 'derived')}:", f"    {general}"]
            continue
        tests = [f"_d_kernel is {name(kernel, kernel.method.name)}"]
        tests += choose_kernel.declared_tests(kernel.declared, [*grads, *_named(node, kernel.method, True)], module)
        if kernel.when is not None:
            asking = on_device([backend], kernel.when)
            when = choose_kernel.when_test(node.operator, asking, arguments(kernel.method, False), module)
            tests.append(f"(_d_is_forced or {when})")
        function = name(on_device([backend], kernel_options.wrap_backward(node.operator, kernel).function))
        if kernel.declared.contiguous and not kernel.method.takes(Source.SAVED):
            fits = choose_kernel.contiguous_test([*grads, *_named(node, kernel.method, False)], backend, module)
            inner = kernel_options.backward_for_contiguous_arguments(node.operator, kernel)
            function = f"({name(on_device([backend], inner.function))} if {fits} else {function})"
        run = [f"_d_rule = {name(kernel.method, 'rule')}", f"_d_value = {function}({arguments(kernel.method, True)})"]
        body += [f"if {all_of(*tests)}:", *indented([*run, "break"])]
    order = choose_kernel.following_blocks(module, "_d_ctx, _d_saved, _d_grads", lambda: _ordering(node, backend))
    loop = f"for _d_kernel, _d_is_forced in {name(order, 'order')}(_d_ctx, _d_saved, {all_grads}):"
    return [loop, *indented(body), "else:", f"    {general}"]


def on_device(backends: Sequence[str], function: Function) -> Function:
    """Autograd makes the device of the gradient current, and that need not be the device of the kernel."""
    return current_device.following_arguments(function) if any(map(current_device.matters_for, backends)) else function


def _named(node: NodeVariables, rule: Rule, only_arguments: bool) -> list[Variable]:
    sources = (Source.ARGUMENT, Source.NEW) + (() if only_arguments else (Source.RESULT, Source.RESIDUALS))
    positions = [at for want in rule.parameters if want.source in sources for at in node.plan.positions(want)]
    return tensors(node.at[at] for at in dict.fromkeys(positions) if at in node.at and at in node.plan.saved)


def _ordering(node: NodeVariables, backend: str) -> Callable[[Any, Sequence[Tensor], Sequence[Tensor]], Order]:
    """For the blocks that are open now."""
    backward_op = node.operator.backward_op
    assert backward_op is not None
    request = forcing.request_for(backward_op)

    def order_of(ranked: Sequence[Kernel]) -> Order:
        return [(kernel.backward, kernel.when is None) for kernel in ranked]

    if request.chooser is None:
        order = order_of(kernels.ranked(backward_op, backend))
        return lambda ctx, saved, grads: order

    # A tuning takes the serialized call, which is slow to make, so its answer for a call like an earlier one is kept.
    known: dict[Hashable, Order] = {}
    definition = node.operator.definition
    may_remember = not (node.plan.takes_saved or definition.takes_opaque)

    def tuned(ctx: Any, saved: Sequence[Tensor], grads: Sequence[Tensor]) -> Order:
        forms = [None if each is None else (each.shape, each.dtype, each.device) for each in saved]
        key = (ctx.state if node.state else None, ctx.needs_input_grad, *forms)
        try:
            return known[key]
        except (KeyError, TypeError):  # TypeError: an argument is a list
            flat = serialized_backward.serialize(*backward_fallback.complete_record(node, ctx, saved, grads))
        order = order_of(kernels.ranked(backward_op, backend, flat))
        if len(known) >= _MAX_REMEMBERED:
            known.clear()
        if may_remember:
            with contextlib.suppress(TypeError):
                known[key] = order
        return order

    return tuned
