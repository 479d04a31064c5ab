"""How a call reaches a generated autograd node: `node(constants, *inputs)`.

Autograd pays for each argument of a Function, so all that is not differentiable travels in one tuple, if there is any.
"""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from .._autograd import in_place
from .._autograd.plan import may_save_new_values
from .._dispatch.operator import Operator
from .._torch import autograd, memory, writes
from .._types.kind import Arity, Kind, Namer, tupled
from .source import Module, any_of
from .variables import Variable, names, packing, tensors


def is_one_tensor(kind: Kind) -> bool:
    """Of a kind that holds tensors: whether it is a single one, or an optional one."""
    return kind.is_own_slot and kind.columns[0].arity is not Arity.MANY


def can_generate_nodes(operator: Operator) -> bool:
    """Whether generated code can take apart all that holds tensors, and all that the op returns."""
    definition = operator.definition
    kinds = [parameter.kind for parameter in definition.parameters if parameter.kind.holds_tensors]
    written = [kind for kind in kinds if kind.mutable]
    return (
        all(
            kind.inline("", Module("").name) for kind in filter(None, [*kinds, definition.result, definition.residuals])
        )
        and all(kind.is_own_slot for kind in written)
        and any(kind.differentiable for kind in kinds)
        and any(kind.differentiable for kind in [definition.result, *written])
        and not definition.options.mutates
    )


class NodeInputs:
    def __init__(self, operator: Operator) -> None:
        self.operator, self.parameters = operator, operator.definition.parameters
        self.at: dict[int, Variable] = {}
        """By position in the schema. An argument that holds no tensor is not flattened, and goes by its own name."""
        self.slots: list[list[Variable]] = []
        """The same, for each argument."""
        for argument in operator.signature.arguments:
            kind, slots = argument.parameter.kind, argument.slots
            words = [argument.parameter.name] if len(slots) == 1 else [f"_d_slot{slot}" for slot in slots]
            self.slots.append(list(map(Variable, words, kind.columns)) if kind.holds_tensors else [])
            self.at.update(zip(slots, self.slots[-1]))
        variables = list(self.at.values())
        self.tensors = tensors(variables)
        self.inputs = [variable for variable in variables if variable.column.differentiable]
        self.written = [self.at[slot] for slot in operator.signature.mutable]
        self.tracked = [variable for variable in self.written if variable.column.differentiable]
        """The node gives these their new history."""

        self.plain = ["_d_op"] if operator.definition.fields else []
        """The names of all that is no tensor."""
        self.plain += [parameter.name for parameter in self.parameters if not parameter.kind.holds_tensors]
        self.plain += [variable.name for variable in variables if not variable.column.is_tensor]
        self.constants = self.plain + [tensor.name for tensor in self.tensors if not tensor.column.differentiable]
        lists = [variable for variable in self.inputs if variable.is_list]
        self.counted = lists if len(lists) > 1 else []
        """The lists whose lengths are among the constants."""
        self.constants += [variable.prefixed("length").name for variable in self.counted]
        # Where the old value is saved, the node's input is a copy, so the tensor to write comes by itself.
        self.constants += [variable.prefixed("target").name for variable in self.tracked]

    def value(self, index: int, name: Namer) -> str:
        """Source for an argument, as a method gets it: a list or a dict that it could change is made anew."""
        parameter = self.parameters[index]
        if parameter.kind.holds_tensors:
            return parameter.kind.rebuilding(names(self.slots[index]), name)
        shortcut = parameter.kind.shortcut(parameter.name, name)
        return (shortcut and shortcut.value) or parameter.name

    def call(self, given: Sequence[Sequence[str]], name: Namer) -> tuple[str, str]:
        """A test that holds if `_d_node` cannot take a call, and source for that call.

        For each argument, `given` has the sources of its slots; or, if it holds no tensor, that of its value.
        """
        fields = [field.kind.shortcut("_d_field", name) for field in self.operator.definition.fields]
        is_frozen = all(shortcut and not shortcut.value for shortcut in fields)
        sources = {
            "_d_op": "_d_op" if is_frozen else f"{name(_with_own_fields)}({name(self.operator, 'operator')}, _d_op)"
        }
        for parameter, slots, own in zip(self.parameters, self.slots, given):
            sources.update(zip(names(slots) or [parameter.name], own))
        sources |= {each.prefixed("length").name: f"{name(len)}({sources[each.name]})" for each in self.counted}
        sources |= {each.prefixed("target").name: sources[each.name] for each in self.tracked}

        def here(variables: Sequence[Variable]) -> list[Variable]:
            return [Variable(sources[variable.name], variable.column) for variable in variables]

        unfit = [each.any("{}.requires_grad", name) for each in here(self.written) if not each.column.differentiable]
        if self.written:
            others = [tensor for tensor in self.tensors if tensor not in self.written]
            groups = (self.tracked, [tensor for tensor in self.written if tensor not in self.tracked], others)
            unfit.append(f"not {name(_can_write)}({', '.join(packing(here(group)) for group in groups)})")
        if self.tracked and may_save_new_values(self.operator):
            unfit.append(f"{name(writes.has_saved_tensor_hooks)}()")
        arguments = [variable.spread for variable in here(self.inputs)]
        if self.constants:
            arguments.insert(0, tupled([sources[constant] for constant in self.constants]))
        return any_of("_d_node is None", *unfit), f"_d_node({', '.join(arguments)})"


def _can_write(
    tracked: Sequence[Tensor | None], written: Sequence[Tensor | None], read: Sequence[Tensor | None]
) -> bool:
    """Whether the tracked tensors can take a history in place, and nothing that is written shares its storage."""
    own = [memory.storage_identity(tensor) for tensor in (*tracked, *written) if tensor is not None]
    others = [memory.storage_identity(tensor) for tensor in read if tensor is not None]
    is_apart = len(set(own)) == len(own) and set(own).isdisjoint(others)
    return is_apart and all(t is None or (autograd.is_inexact(t) and in_place.is_possible(t)) for t in tracked)


def _with_own_fields(operator: Operator, op: object) -> object:
    """An instance whose lists and dicts the caller cannot change before the backward pass."""
    return operator.with_fields(
        {f.parameter.name: f.normalise(vars(op)[f.parameter.name]) for f in operator.signature.fields}
    )
