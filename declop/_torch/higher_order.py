"""torch's higher-order operators: nodes of a graph that hold other graphs, as `torch.cond` does.

`HigherOrderOp` is built on these, so that a function which is passed to an op becomes a subgraph.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.base_hop import BaseHOP
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils import _pytree as pytree

from . import C, T, export, keys, tracing

Function = Callable[..., Any]
_Base: Any = BaseHOP


class SubgraphOperator(_Base):  # type: ignore[misc]
    """Dynamo makes a subgraph of the first argument of any `BaseHOP`. Nothing else of that class is used.

    A subclass has `__call__`, `at_autograd`, `traced` and `count`. The first `count` arguments are functions.
    """

    gen_schema = T._ops.HigherOrderOperator.gen_schema

    def __init__(self, name: str) -> None:
        T._ops.HigherOrderOperator.__init__(self, name)
        self.py_impl(C.DispatchKey.Autograd)(self.at_autograd)
        self.py_functionalize_impl(self._functionalize)

    def record(self, *args: object, **kwargs: object) -> Any:
        """Let the tracers see this call."""
        from torch.fx.experimental.proxy_tensor import ProxyTorchDispatchMode

        if ProxyTorchDispatchMode not in self.python_key_table:
            self.py_impl(ProxyTorchDispatchMode)(self._write)
        return T._ops.HigherOrderOperator.__call__(self, *args, **kwargs)

    def _functionalize(self, context: Any, /, *args: Any, **kwargs: Any) -> Any:
        count = self.count(kwargs)
        values, keywords = context.unwrap_tensors((args[count:], kwargs))
        with context.redispatch_to_next():
            return context.wrap_tensors(self(*map(context.functionalize, args[:count]), *values, **keywords))

    def _write(self, mode: Any, /, *args: Any, **kwargs: Any) -> Any:
        from torch.fx.experimental.proxy_tensor import track_tensor_tree

        tracer = mode.tracer
        graphs, constants = self.traced(args, kwargs)
        with mode:
            constants = [torch.ops.aten.lift_fresh_copy.default(constant) for constant in constants]
        for graph in graphs:
            tracer.root.register_module(tracer.get_fresh_qualname("subgraph"), graph)
        args = (*graphs, *args[len(graphs) :], *constants)
        proxy = tracer.create_proxy("call_function", self, *pytree.tree_map(tracer.unwrap_proxy, (args, kwargs)))
        with unobserved(pytree.tree_leaves((args, kwargs))):
            returns = self(*args, **kwargs)
        return track_tensor_tree(returns, proxy, constant=None, tracer=tracer)


def trace(function: Function, examples: Sequence[object]) -> Any:
    with keys.with_autograd():
        return T._higher_order_ops.utils.reenter_make_fx(function)(*examples)


def wants_nodes(values: Iterable[object]) -> bool:
    """Whether a graph is being written that can hold one. Inductor has no lowering for it, and gets what is inside."""
    if export.tracer_mode() is None or C._are_functorch_transforms_active():
        return False
    # Any other mode, such as a checkpoint's, cannot take a higher-order operator.
    if not all(mode.is_infra_mode() for mode in tracing.dispatch_modes()):
        return False
    known = (Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor)
    inductor = sys.modules.get("torch._inductor.virtualized")
    is_lowering = inductor and isinstance(inductor.V.fake_mode, FakeTensorMode)
    return not is_lowering and all(type(value) in known for value in values if isinstance(value, Tensor))


def steers_autograd(function: object) -> bool:
    """Whether this is a graph of Dynamo's whose derivative would change if it were traced again into ATen ops."""
    modules = function.modules() if isinstance(function, torch.fx.GraphModule) else ()
    nodes = (node for module in modules if isinstance(module, torch.fx.GraphModule) for node in module.graph.nodes)
    return any(_function_name(node) in ("_set_grad_enabled", "autograd_function_apply") for node in nodes)


def is_functionalizing() -> bool:
    key = C._TorchDispatchModeKey.FUNCTIONAL
    return bool(T._ops._get_dispatch_mode_pre_dispatch(key) or C._get_dispatch_mode(key))


is_autocasting = keys.is_autocasting
level_of: Callable[[Tensor], int] = C._functorch.maybe_get_level
function_modes: Callable[[], list[Any]] = T.overrides._get_current_function_mode_stack


@contextlib.contextmanager
def unobserved(values: Iterable[object]) -> Iterator[None]:
    """Compute with such tensors as these, fake or real, and leave no trace in any graph."""
    fake_mode = T._guards.detect_fake_mode([value for value in values if isinstance(value, Tensor)])
    with contextlib.ExitStack() as stack:
        for _ in function_modes():
            stack.enter_context(T.overrides._pop_mode_temporarily())
        stack.enter_context(T.utils._python_dispatch._disable_current_modes())
        stack.enter_context(T._dispatch.python.suspend_functionalization())
        stack.enter_context(fake_mode or contextlib.nullcontext())
        yield


def beneath_functionalization(value: Any) -> Any:
    return value.from_functional() if isinstance(value, FunctionalTensor) else value


_OPERATIONS: Mapping[str, Function] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Pow": operator.pow,
    "PowByNatural": operator.pow,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": torch.sym_max,
    "Min": torch.sym_min,
}


def formula(size: Any, known: Sequence[Any]) -> Any:
    """A size in terms of the known ones, as nested lists. Raises LookupError if it does not follow from them."""
    symbolic = [(index, each) for index, each in enumerate(known) if isinstance(each, torch.SymInt)]
    positions = {each.node.expr: index for index, each in reversed(symbolic)}

    def to_lists(term: Any) -> Any:
        if term.is_Integer:
            return int(term)
        if term in positions:
            return ["known", positions[term]]
        if type(term).__name__ not in _OPERATIONS:
            raise LookupError(str(term))
        return [type(term).__name__, *map(to_lists, term.args)]

    return to_lists(size.node.expr) if isinstance(size, torch.SymInt) else size


def evaluate(term: Any, known: Sequence[Any]) -> Any:
    if isinstance(term, int):
        return term
    if term[0] == "known":
        return known[term[1]]
    return functools.reduce(_OPERATIONS[term[0]], (evaluate(operand, known) for operand in term[1:]))


def surely_equal(first: Any, second: Any) -> bool:
    return tracing.surely(first == second)


_POSITION_OF_LEVEL = {"_wrap_for_grad": 1, "_unwrap_for_grad": 1, "_add_batch_dim": 2, "_remove_batch_dim": 1}


def _function_name(node: torch.fx.Node) -> str:
    return getattr(node.target, "__name__", "") if node.op == "call_function" else ""


def use_current_levels(graph: torch.fx.Graph) -> None:
    """Dynamo writes the level of a `torch.func` transform as a number, which holds only at the depth where it traced.

    A subgraph may run inside further transforms, or fewer. So it gets the level that entering the transform returns.
    """
    entered: list[torch.fx.Node] = []
    for node in graph.nodes:
        name = _function_name(node)
        if name.endswith("_increment_nesting"):
            entered.append(node)
        elif name.endswith("_decrement_nesting") and entered:
            entered.pop()
        elif name in _POSITION_OF_LEVEL and entered:
            node.update_arg(_POSITION_OF_LEVEL[name], entered[-1])


def use_current_grad_mode(graph: torch.fx.Graph) -> None:
    """Let a graph that was traced with autograd on run with it off too, as it does inside a kernel.

    Dynamo records only the changes of grad mode. So it has left out the `enable_grad` in `torch.func.grad`, which would
    then give zeros; and it ends each `no_grad` block by turning autograd on.
    """
    nodes = [node for node in graph.nodes if node.op != "placeholder"]
    if not any(_function_name(node) in ("_grad_increment_nesting", "_set_grad_enabled") for node in nodes):
        return
    with graph.inserting_before(nodes[0]):
        modes = [graph.call_function(torch.is_grad_enabled)]
    for node in nodes:
        name = _function_name(node)
        if name == "_grad_increment_nesting":
            with graph.inserting_before(node.next):
                modes.append(graph.call_function(torch.is_grad_enabled))
                graph.call_function(C._set_grad_enabled, (True,))
        elif name == "_grad_decrement_nesting":
            with graph.inserting_before(node):
                graph.call_function(C._set_grad_enabled, (modes.pop(),))
        elif name == "_set_grad_enabled" and node.args[0] and len(modes) == 1:
            node.update_arg(0, modes[0])


def example_of(node: torch.fx.Node) -> Any:
    """What Dynamo took a node's value to be."""
    return node.meta["example_value"]
