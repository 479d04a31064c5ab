"""What each node of a graph computes, as a term, and which nodes write or change a mode."""

from __future__ import annotations

import operator
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from .._errors import Place
from .._torch import compilers, fx_graphs, memory
from .._torch.fx_graphs import name_of, value_of
from . import modes, terms
from .modes import Modes
from .recording import InPlace, TermRecorder
from .terms import Term

_BLOCKS = {"tag_activation_checkpoint", "wrap_with_set_grad_enabled", "wrap_with_autocast", "cond", "invoke_subgraph"}
"""The higher-order ops whose subgraphs may hold any op. That of `flex_attention`, for one, may not."""
_SIZES = {"size", "stride", "numel", "dim", "sym_size", "sym_stride", "sym_numel", "_assert_tensor_metadata"}
_ASSERTIONS = {"_assert_scalar", "_check", "sym_constrain_range_for_size"}
_IN_PLACE_OPERATORS = {"setitem", *(f"i{name}" for name in dir(operator) if hasattr(operator, f"i{name}"))}


def place_of(node: Node) -> str:
    frames = re.findall(r'File "(.+?)", line (\d+)', node.stack_trace or "")
    return str(Place(frames[-1][0], int(frames[-1][1]))) if frames else f"node {node.name}"


class ModelGraph:
    """One graph, without its subgraphs. `region.replace` keeps it up to date."""

    def __init__(self, module: GraphModule, initial: Modes, is_exported: bool) -> None:
        self.module, self.is_exported = module, is_exported
        nodes = list(module.graph.nodes)
        self.positions: dict[Node, float] = {node: index for index, node in enumerate(nodes)}
        self.terms: dict[Node, Term] = {}
        """For the nodes whose value is one plain tensor."""
        self.pure: set[Node] = set()
        """The nodes that were read, and so are known to do nothing but compute their value."""
        self.barriers: list[Node] = []
        """The nodes that write, change a mode, or may do either. No computation moves across one."""
        self.writes: list[tuple[Node, object]] = []
        """Nodes that write, each with a storage that it may write to."""
        self.numbers: dict[str, Node] = {}
        """For each symbolic number, the first node that has it as its value."""
        self.modes = modes.at_each(nodes, initial)
        """A node that is missing here is not read, since the state of autocast is not known."""
        self.erased: set[Node] = set()
        self._several: dict[Node, tuple[Any, ...]] = {}
        # Dynamo keeps one fake tensor for a value before and after `unsqueeze_`, so its earlier shape is not known.
        self._reshaped = {id(value_of(n.all_input_nodes[0])) for n in nodes if _changes_metadata(n) and not is_exported}
        for node in self.modes:
            self._read(node)

    def subgraphs(self) -> Iterator[tuple[GraphModule, Modes]]:
        for node, outside in self.modes.items():
            if fx_graphs.is_higher_order(node.target) and name_of(node) in _BLOCKS:
                for argument in node.all_input_nodes:
                    found = operator.attrgetter(str(argument.target))(self.module) if argument.op == "get_attr" else 0
                    if isinstance(found, GraphModule):
                        yield found, outside.inside(node)

    def _is_plain(self, value: object) -> bool:
        return fx_graphs.is_plain_fake(value) and id(value) not in self._reshaped

    def _read(self, node: Node) -> None:
        value, found = value_of(node), None
        if isinstance(value, fx_graphs.SYMBOLIC):
            self.numbers.setdefault(str(value), node)
        elif not node.op.startswith("call_") or asks_for_sizes(node) or name_of(node) in _ASSERTIONS:
            pass
        elif node.target is operator.getitem and isinstance(value_of(node.all_input_nodes[0]), list | tuple):
            whole, index = node.args
            if isinstance(whole, Node) and whole in self._several and isinstance(index, int):
                found = self._several[whole][index]
        elif _writes_first_argument(node):
            self._note_write(node, node.all_input_nodes[:1])
        elif _is_torch_function(node) and _tensors(value):
            found = self._record(node, value)
        elif any(map(fx_graphs.writes, compilers.overloads_of(node.target))) or "mutation" in name_of(node):
            self._note_write(node, node.all_input_nodes)
        else:
            self.barriers.append(node)
        if isinstance(found, tuple):
            self._several[node] = found
        elif self._is_plain(value):
            if isinstance(found, Term) and found.dtype == value.dtype:
                found = term = terms.wrapped(found) if found.owner or found.node else found
            else:
                found, term = None, terms.leaf(value)
            self.terms[node], term.node = term, node
        else:
            found = None
        if found is not None:
            self.pure.add(node)
            _claim(terms.terms_in([found]), node)

    def _record(self, node: Node, value: Any) -> Any:
        """Run the node again, on the fake values of its inputs. None if it is no expression over plain tensors."""
        if not all(map(fx_graphs.is_plain_fake, _tensors(value))):
            self.barriers.append(node)
            return None
        recorder = TermRecorder(fx_graphs.fake_mode_of(_tensors(value)[0]), may_guard=not self.is_exported)
        given: dict[Node, Any] = {}
        for each in node.all_input_nodes:
            given[each] = tensor = value_of(each)
            if each in self.terms:
                given[each] = tensor = tensor.detach() if recorder.knows(tensor) else tensor
                recorder.define(tensor, self.terms[each])
            elif each in self._several:
                for item, term in zip(tensor, self._several[each]):
                    recorder.define(item, term)
            elif tensor is None or _tensors(tensor):
                self.barriers.append(node)
                return None
        args, kwargs = map_arg(node.args, given.__getitem__), map_arg(node.kwargs, given.__getitem__)
        call: Any = operator.methodcaller(str(node.target), *args[1:], **kwargs) if node.op == "call_method" else None
        try:
            with modes.autocasting(self.modes[node].autocast), recorder.recording():
                return recorder.term_of(call(args[0]) if call else node.target(*args, **kwargs))  # type: ignore[operator]
        except InPlace:
            self._note_write(node, node.all_input_nodes)
        except Exception:
            pass  # It stays in the graph, and its value is a leaf.
        return None

    def _note_write(self, node: Node, written: list[Node]) -> None:
        self.barriers.append(node)
        tensors = [tensor for each in written for tensor in _tensors(value_of(each)) if fx_graphs.is_plain_fake(tensor)]
        self.writes += [(node, memory.storage_identity(tensor)) for tensor in tensors]


def _claim(found: list[Term], node: Node) -> None:
    for term in found:
        if term.owner is None and term.op != terms.LEAF:
            term.owner = node
            _claim(term.children, node)


def _tensors(value: object) -> list[Tensor]:
    return [item for item in (value if isinstance(value, list | tuple) else [value]) if isinstance(item, Tensor)]


def asks_for_sizes(node: Node) -> bool:
    """Whether it reads only the metadata of a tensor, or does arithmetic on such numbers."""
    if not node.op.startswith("call_"):
        return False
    is_arithmetic = getattr(node.target, "__module__", None) == "_operator" and name_of(node) != "setitem"
    return name_of(node) in _SIZES or (is_arithmetic and isinstance(value_of(node), (int, tuple, *fx_graphs.SYMBOLIC))
        and not _tensors(value_of(node)))  # fmt: skip


def _writes_first_argument(node: Node) -> bool:
    name = name_of(node).strip("_") if name_of(node).startswith("__") else name_of(node)
    is_operator = node.op == "call_method" or getattr(node.target, "__module__", None) == "_operator"
    return (name.endswith("_") and name not in ("and_", "or_")) or (is_operator and name in _IN_PLACE_OPERATORS)


def _changes_metadata(node: Node) -> bool:
    if not (node.op.startswith("call_") and node.all_input_nodes and name_of(node).endswith("_")):
        return False
    overloads = compilers.overloads_of(getattr(torch.ops.aten, name_of(node), None))
    return any(torch.Tag.inplace_view in overload.tags for overload in overloads)


def _is_torch_function(node: Node) -> bool:
    """Whether it is safe to run again: all that it does shows in the ops that it calls."""
    if node.op == "call_method" or compilers.overloads_of(node.target):
        return True
    module, name = getattr(node.target, "__module__", None) or "", name_of(node)
    if node.op != "call_function" or fx_graphs.is_higher_order(node.target) or name.startswith("_"):
        return False
    public = ("_operator", "builtins", "torch", "torch.functional", "torch.nn.functional", "torch._tensor")
    return module in (*public, "torch._C._nn", "torch._C._special", "torch._C._linalg", "torch._C._fft")
