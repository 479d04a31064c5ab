"""The nodes that a match covers: whether one call can take their place, and putting it there."""

from __future__ import annotations

import operator as python_operator
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.fx import Node

from .._dispatch.operator import Operator
from .._lower.signature import Flat, fill, pick, tensors_in
from .._read.definition import Source
from .._torch import fx_graphs, memory, tracing
from .._torch.fx_graphs import name_of, value_of
from . import terms
from .graph import ModelGraph, asks_for_sizes, place_of
from .terms import Term


def node_of(term: Term) -> Node:
    assert term.node is not None
    return term.node


class Region:
    def __init__(
        self, graph: ModelGraph, operator: Operator, flat: Flat, inputs: Sequence[Term], results: Mapping[int, Term]
    ) -> None:
        """`flat` is the call, on fake tensors. `results` are those that the graph computes, by their position."""
        self.graph, self.operator, self.flat, self.inputs, self.results = graph, operator, flat, inputs, results
        self.input_nodes = [node_of(term) for term in inputs]
        self.result_nodes = [node_of(term) for term in results.values()]
        self.terms = terms.beneath(results.values(), set(inputs))
        self.nodes = {term.owner for term in self.terms if term.owner} - set(self.input_nodes)
        numbers = [graph.numbers[str(number)] for number in tensors_in(flat, fx_graphs.SYMBOLIC)]
        position = graph.positions.__getitem__
        first_result = min(self.result_nodes, key=position)
        last_input = max([*self.input_nodes, *numbers], key=position, default=first_result.prev)
        self.before: Node = first_result if position(last_input) < position(first_result) else last_input.next
        """The call goes just before this node: as early as the first result, unless an input comes later."""
        self.modes = graph.modes[first_result]
        # An exported program does not say which tensors will need gradients, so all that could are taken to.
        slots = operator.signature.differentiable
        could = {id(tensor) for tensor in pick(flat, slots)} if graph.is_exported else set()
        self.tracked = [self.modes.grad and (t.requires_grad or id(t) in could) for t in tensors_in(flat)]
        """For each input, whether it may need a gradient."""

    def obstacle(self) -> str | None:
        """Why a call would not do what the nodes do, or would repeat their work."""
        return self._barrier() or self._shared_memory() or self._use_elsewhere() or self._later_write()

    def _barrier(self) -> str | None:
        positions = self.graph.positions
        first, last = min(map(positions.__getitem__, self.nodes)), max(map(positions.__getitem__, self.nodes))
        for node in self.graph.barriers:
            if first < positions[node] < max(last, positions[self.before]):
                is_write = any(node is writer for writer, _ in self.graph.writes)
                what = "writes in place" if is_write else "changes a mode, or may write"
                return f"{name_of(node)} ({place_of(node)}) {what} in the middle of it"
        return None

    def _shared_memory(self) -> str | None:
        """An op's results share memory with nothing, so a later write to one would no longer reach the other."""
        seen = set(self.inputs)
        for term in self.results.values():
            viewed = set(term.viewed())
            if viewed & seen:
                return "a result may share memory with an input or with another result, and the op's do not"
            seen |= viewed
        return None

    def _use_elsewhere(self) -> str | None:
        """Casts and views of inputs and results may stay for their other users, and so may constants."""
        ends, positions = {*self.inputs, *self.results.values()}, self.graph.positions
        for node in sorted(self.nodes, key=positions.__getitem__):
            users = [user for user in node.users if user not in self.nodes and not self._is_needless(user)]
            if not users:
                continue
            if node in self.result_nodes:
                if any(positions[user] < positions[self.before] for user in users):
                    return f"the result of {name_of(node)} is used before all the op's arguments are computed"
                if any(name_of(user) == "register_hook" for user in users) and not self.nodes.isdisjoint(node.users):
                    return f"a hook on the result of {name_of(node)} would miss the gradient from the other results"
                continue
            own = [term for term in self.terms if term.owner is node]
            if not all(ends.intersection(term.viewed()) or self._is_constant(term) for term in own):
                user = "an output of the graph" if users[0].op == "output" else f"used by {name_of(users[0])}"
                return f"the result of {name_of(node)} ({place_of(node)}) is also {user}"
        return None

    def _is_constant(self, term: Term) -> bool:
        return all(each.op != terms.LEAF and each not in self.inputs for each in terms.beneath([term]))

    def _is_needless(self, node: Node) -> bool:
        """Whether a node outside the region can go with it."""
        if asks_for_sizes(node):
            return all(user in self.nodes or self._is_needless(user) for user in node.users)
        return node in self.graph.pure and not node.users

    def _later_write(self) -> str | None:
        """The op may save other tensors for its backward pass than the plain code does."""
        definition, positions = self.operator.definition, self.graph.positions
        rules = filter(None, [definition.backward, definition.save, *definition.backward_kernels.values()])
        saves_result = any(rule.takes(Source.RESULT) for rule in rules)
        saved = [*self.input_nodes, *(self.result_nodes if saves_result else ())] if any(self.tracked) else []
        storages = [memory.storage_identity(value_of(node)) for node in saved]
        for node, storage in self.graph.writes:
            if storage in storages and positions[node] >= positions[self.before]:
                return f"{name_of(node)} ({place_of(node)}) later writes to a tensor that the op may save for backward"
        return None

    def difference_in_form(self, returns: Flat) -> str | None:
        """Between the results of the code, and those of the op's fake."""
        ours = tensors_in(returns)
        for index, term in self.results.items():
            own, other = ours[index], value_of(node_of(term))
            if (own.dtype, own.device) != (other.dtype, other.device):
                return f"the op gives {own.dtype} on {own.device}, and the code {other.dtype} on {other.device}"
            if not terms.same_sizes(own.shape, other.shape):
                return f"the op gives the shape {list(own.shape)}, and the code {list(other.shape)}"
            strides = zip(own.shape, own.stride(), other.stride())
            if not all(tracing.surely(a == b) or tracing.surely(size <= 1) for size, a, b in strides):
                return f"the op gives the strides {own.stride()}, and the code {other.stride()}"
            if own.requires_grad != other.requires_grad and self.modes.grad and not self.graph.is_exported:
                return f"requires_grad is {own.requires_grad} for the op's result, and not for the code's"
        return None

    def replace(self, returns: Flat) -> None:
        """`returns` are the op's, as fake tensors."""
        graph, signature = self.graph, self.operator.signature
        flat = fill(self.flat, self.input_nodes)
        numbers = [graph.numbers[str(number)] for number in tensors_in(flat, fx_graphs.SYMBOLIC)]
        args, kwargs = signature.unbind(fill(flat, numbers, kind=fx_graphs.SYMBOLIC))
        call = self._add(self.operator.overload, tuple(args), kwargs, signature.to_dispatcher(returns, self.flat))
        paths = [[at] if len(returns) > 1 else [] for at in range(len(returns))]
        paths = [
            [*path, at] if isinstance(value, list | tuple) else path
            for path, value in zip(paths, returns)
            for at, item in enumerate(value if isinstance(value, list | tuple) else [value])
            if isinstance(item, Tensor)
        ]
        picked = {(): call}
        for index, term in self.results.items():
            path: Any = tuple(paths[index])
            for end in range(1, len(path) + 1):
                if path[:end] not in picked:
                    whole, at = picked[path[: end - 1]], path[end - 1]
                    picked[path[:end]] = self._add(python_operator.getitem, (whole, at), {}, value_of(whole)[at])
            self._take_over(term, picked[path])
        for node in sorted(self.nodes, key=graph.positions.__getitem__, reverse=True):
            self._erase_if_unused(node)

    def _add(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], value: object) -> Node:
        graph, like = self.graph, self.result_nodes[0]
        with graph.module.graph.inserting_before(self.before):
            node = graph.module.graph.call_function(target, args, kwargs)
        kept = ("stack_trace", "nn_module_stack", "torch_fn", "source_fn_stack", "custom")
        node.meta = {key: like.meta[key] for key in kept if key in like.meta} | {fx_graphs.value_key(like): value}
        graph.positions[node] = (graph.positions.get(node.prev, -1) + graph.positions[self.before]) / 2
        graph.modes[node] = self.modes
        return node

    def _take_over(self, term: Term, new: Node) -> None:
        """The new node also takes the old one's name, by which an exported program knows its outputs, and its fake
        tensor, by which writes to it are known."""
        graph, old = self.graph, node_of(term)
        old.replace_all_uses_with(new, lambda user: graph.positions[user] > graph.positions[new])
        old.name, new.name = new.name, old.name
        new.meta[fx_graphs.value_key(old)] = value_of(old)
        term.op, term.operands, term.is_view, term.node, term.owner = terms.LEAF, (), False, new, None
        graph.terms[new] = graph.terms.pop(old)

    def _erase_if_unused(self, node: Node) -> None:
        if node in self.graph.erased:
            return
        for user in list(node.users):
            if user not in self.nodes and self._is_needless(user):
                self._erase_if_unused(user)
        if not node.users:
            self.graph.module.graph.erase_node(node)
            self.graph.erased.add(node)
