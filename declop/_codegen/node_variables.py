"""A `NodePlan` in the terms of generated code: a variable for each of its positions, and what `ctx.state` holds."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from .._autograd.call_record import cloned, shape_of
from .._autograd.first_outputs import RunComparison
from .._autograd.plan import NodePlan
from .._markers import Shapes
from .._read.definition import Rule, Source
from .._types.kind import Kind, Namer, tupled
from .node_inputs import NodeInputs, is_one_tensor
from .source import any_of, argument
from .variables import Variable, names, tensors, unpacking


def can_print(plan: NodePlan) -> bool:
    """False for the plans that only the general rules follow, since they take decisions that depend on the call."""
    definition, rule = plan.operator.definition, plan.rule
    if rule is None:
        return not (definition.is_random or definition.options.effects)
    if plan.takes_saved and (plan.new or plan.untracked):
        return False
    kinds = {Source.RESULT: definition.result, Source.RESIDUALS: definition.residuals}
    columns = (column for source, kind in kinds.items() if kind and rule.takes(source) for column in kind.columns)
    takes_floats = any(column.base in ("float", "Scalar") for column in columns)
    return not takes_floats and set(plan.untracked).isdisjoint(plan.new.values())


class NodeVariables(NodeInputs):
    def __init__(self, plan: NodePlan) -> None:
        super().__init__(plan.operator)
        operator, signature, definition = plan.operator, plan.operator.signature, plan.operator.definition
        self.plan = plan
        self.op = None if definition.fields else operator.with_fields({})
        """The instance, where all are alike."""
        self.new = {self.at[slot]: self.at[slot].prefixed("new") for slot in plan.new}
        self.at |= {position: self.new[self.at[slot]] for slot, position in plan.new.items()}

        new, columns = iter(self.new.values()), enumerate(definition.result.columns)
        self.result = [next(new) if column.mutable else Variable(f"_d_out{i}", column) for i, column in columns]
        self.at |= zip(plan.returns, (self.result[index] for index in signature.result.returned))
        self.residuals: list[Variable] = []
        """Empty unless the rule takes them."""
        if signature.residuals and plan.rule and plan.rule.takes(Source.RESIDUALS):
            columns, positions = (
                enumerate(signature.residuals.kind.columns),
                plan.returns[len(signature.result.columns) :],
            )
            self.residuals = [Variable(f"_d_residual{i}", column) for i, column in columns]
            self.at |= zip(positions, (self.residuals[index] for index in signature.residuals.returned))
        self.outputs, self.extra_outputs, self.saved = map(self.of, (plan.outputs, plan.extra_outputs, plan.saved))
        self.is_single = signature.result.is_plain and not (self.tracked or self.extra_outputs or plan.takes_saved)
        """The node gives one tensor, and not a tuple."""
        self.compares_runs = plan.rule is None and operator.kept(RunComparison).is_wanted
        """Then the node has the attribute `first_outputs`."""

        # Each item of the state costs time on every call, so it holds only what cannot be found out later: from a saved
        # tensor, from the gradient of a single output, or from autograd's own record of an input's dtype and device.
        returned = [variable for variable in self.result + self.residuals if not variable.column.mutable]
        scratch = self.of(signature.scratch)
        self.with_shape = [t for t in self.tensors if t not in scratch and (t.is_list or t not in self.saved)]
        self.with_meta = scratch + [tensor for tensor in tensors(self.residuals) if tensor.is_list]
        if not self.is_single:
            self.with_meta += [tensor for tensor in tensors(self.result) if not tensor.column.mutable]
            self.with_meta += [self.new[tensor] for tensor in self.tracked]
        self.state = {word: word for word in self.plain + [each.name for each in returned if not each.column.is_tensor]}
        """The name of each item of `ctx.state`, and the source that computes it."""
        self.state |= {self.meta(each): each.each("{}.shape") for each in self.with_shape}
        self.state |= {self.meta(each): each.each("({0}.shape, {0}.dtype, {0}.device)") for each in self.with_meta}
        if plan.takes_saved:
            self.state["_d_from_save"] = "_d_from_save"
        if plan.rule and plan.rule.consumes:  # This list gets an item once the rule has overwritten the residuals.
            self.state["_d_overwritten"] = "[]"

    def of(self, positions: Iterable[int]) -> list[Variable]:
        return [self.at[position] for position in positions]

    def meta(self, tensor: Variable) -> str:
        """The item of the state that has the shape of an argument; or the shape, dtype and device of another tensor."""
        return tensor.prefixed("shape" if tensor in self.tensors else "meta").name

    def returning(self, *grads: str) -> str:
        """The last line of `backward`."""
        return f"return {tupled(['None', *grads] if self.constants else grads)}"

    def grads(self, variables: Iterable[Variable]) -> list[str]:
        """The slots from which the gradient of a value is rebuilt. Of a NoGrad tensor, only its presence matters."""

        def slot(variable: Variable) -> str:
            if not variable.column.is_tensor:
                return variable.name
            if variable.column.differentiable:
                return variable.prefixed("grad").name
            return self.meta(variable) if variable in self.with_meta else "None"

        return list(map(slot, variables))

    def arguments_for(self, rule: Rule, name: Namer, ready: Mapping[Source, str]) -> list[str]:
        """Source for the values that a rule names. `ready` has those that need no rebuilding from their slots."""
        definition, found = self.operator.definition, []
        for want in rule.parameters:
            if want.source is Source.NEEDS or want.source in ready:
                value = ready.get(want.source, "_d_needs")
            elif want.source is Source.SHAPES:
                value = self._shapes(name, is_forward=rule is definition.save)
            elif want.source is Source.ARGUMENT:
                value = self.value(want.argument, name)
            elif want.source in (Source.NEW, Source.GRAD):
                new, is_grad = self.of(self.plan.positions(want)), want.source is Source.GRAD
                slots = self.grads(new) if is_grad else names(new)
                value = self.parameters[want.argument].kind.rebuilding(slots, name, is_grad)
            elif want.source is Source.RESIDUALS and definition.residuals:
                value = definition.residuals.rebuilding(names(self.residuals), name)
            else:
                value = definition.result.rebuilding(names(self.result), name)
            if want.name in rule.overwrites:
                value = f"{name(cloned)}({value})"
            found.append(argument(want.name, want.style, value))
        return found

    def _shapes(self, name: Namer, is_forward: bool) -> str:
        """Source for `shapes`. In the backward pass, the state has that of each tensor that was not saved."""

        def slot(variable: Variable) -> str:
            if not variable.column.is_tensor:
                return variable.name
            if is_forward or self.meta(variable) not in self.state:
                return variable.each("{}.shape")
            if variable in self.with_shape:
                return f"[*{self.meta(variable)}]" if variable.is_list else self.meta(variable)
            return variable._replace(name=self.meta(variable)).each("{}[0]")

        def entry(kind: Kind, slots: list[str]) -> str:
            if is_one_tensor(kind):
                return slots[0]
            return f"{name(shape_of)}({name(kind, 'kind')}, {tupled(slots)})"

        pairs = zip(self.parameters, self.slots)
        entries = [f"{each.name}={entry(each.kind, list(map(slot, slots)))}" for each, slots in pairs if slots]
        return f"{name(Shapes)}({', '.join(entries)})"

    def reading_needs(self, lengths: Iterable[str], name: Namer) -> list[str]:
        """Lines that set `_d_needs`, given source for the length of each input that is a list."""
        flags = {variable: variable.prefixed("needs") for variable in self.inputs}
        any_flag = {each: f"{name(any)}({flag.name})" if flag.is_list else flag.name for each, flag in flags.items()}
        tests = [any_of(*(any_flag.get(each, "") for each in slots)) for slots in self.slots]
        source = "_d_ctx.needs_input_grad[1:]" if self.constants else "_d_ctx.needs_input_grad"
        read = f"{name(self.operator.signature, 'signature')}.read_needs({tupled([test or 'False' for test in tests])})"
        return [*unpacking(list(flags.values()), source, lengths, name), f"_d_needs = {read}"]
