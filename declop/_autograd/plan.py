"""What an autograd node takes, returns and saves. This is decided here, once for each op and rule.

Two executors follow the plan. The general rules interpret it (`saved_tensors.py`), and `_codegen` prints it as source.
Both therefore save the same tensors in the same order, and one backward pass (`backward.py`) can serve either.

The plan refers to the values of a call by their position in one list:

    [*the slots of the schema, *the Mut slots again, after the write, *the returns]
"""

from __future__ import annotations

from collections.abc import Iterable

from .._dispatch.kernels import sets_backward_kernels_aside
from .._dispatch.operator import Operator, cached_per_operator
from .._read.definition import Rule, RuleParameter, Source


def why_not_rerun(operator: Operator) -> str | None:
    return operator.definition.why_not_rerun


def choose_rule(operator: Operator, backend: str) -> Rule | None:
    """The written method that gives the gradients on this backend. None where they are derived from `forward`."""
    definition = operator.definition
    kernels = definition.backward_kernels
    if not kernels:
        return definition.backward
    if sets_backward_kernels_aside(operator, backend) and (definition.backward or not why_not_rerun(operator)):
        return definition.backward
    return kernels.get(backend) or definition.backward or (next(iter(kernels.values())) if backend == "Meta" else None)


def runs_autograd(operator: Operator, rule: Rule) -> bool:
    """Whether a rule may differentiate a module argument by itself, which makes it as opaque as a backward kernel."""
    if not operator.signature.in_modules:
        return False
    from . import module_rules

    return module_rules.mentions_autograd(operator, rule)


def is_opaque_rule(operator: Operator, rule: Rule) -> bool:
    """Whether it is known, without running a backward rule, that autograd cannot follow it."""
    return rule is not operator.definition.backward or runs_autograd(operator, rule)


class NodePlan:
    """For one written rule; or, with None, for the backward pass that runs `forward` again."""

    def __init__(self, operator: Operator, rule: Rule | None) -> None:
        signature, definition = operator.signature, operator.definition
        self.operator, self.rule = operator, rule
        self.can_rerun = not why_not_rerun(operator)
        self.takes_saved = self._takes(Source.SAVED)
        # The derivative of a backward kernel may run `backward`, so its parameters count too.
        rules = filter(None, (rule, definition.backward, definition.save))
        self.takes_needs = signature.needs is not None or any(other.takes(Source.NEEDS) for other in rules)

        count = len(signature.slots)
        self.new = {slot: count + index for index, slot in enumerate(signature.updated)}
        """For each `Mut` slot, the position of its value after the write."""
        self.columns = [signature.slots[slot].column for slot in (*range(count), *self.new)] + [*signature.returns]
        self.returns = range(count + len(self.new), len(self.columns))
        self.tensor_arguments = self._tensors(signature.with_values)

        self.inputs = signature.differentiable
        self.constants = [slot for slot in self.tensor_arguments if slot not in self.inputs]
        self.outputs = [self.returns[index] for index in signature.differentiable_returns]
        self.outputs += [new for slot, new in self.new.items() if slot in self.inputs]

        if rule is not None:
            self.saved = self.tensors_named_by(rule)
        else:
            self.saved = self.tensor_arguments if self.can_rerun else []
        self.unsaved_arguments = [slot for slot in self.tensor_arguments if slot not in self.saved]
        self.read_by_save = self.tensors_named_by(definition.save) if self.takes_saved and definition.save else []
        self.saved_or_read = [slot for slot in self.tensor_arguments if slot in self.saved + self.read_by_save]
        self.read_before_write = [slot for slot in self.new if slot in self.saved_or_read]
        """The `Mut` arguments that must be cloned before the kernel overwrites them."""
        self.saves_new_values = not set(self.new.values()).isdisjoint(self.saved + self.read_by_save)
        residuals = self.returns[len(signature.result.columns) :]
        self.residuals_may_be_saved = not set(residuals).isdisjoint(self.saved + self.read_by_save)

        self.untracked = [position for position in self.saved if position >= count and position not in self.outputs]
        """Saved values, such as residuals, that may depend on the inputs in ways that autograd does not know."""
        self.extra_outputs = self.untracked if self.needs_extra_outputs(not self.unsaved_arguments) else []
        returned = [position for source in (Source.RESULT, Source.RESIDUALS) for position in self._taken(source)]
        self.takes_numbers = len(self._tensors(returned)) < len(returned)
        """The rule takes a result or residuals with more than tensors in them, which may be untracked too."""
        self.handles = [position for position in self.saved if self.columns[position].is_handle]
        self.takes_objects = bool(self.handles) and not self._backward_can_stand_in()
        """A higher derivative would pass through an `Opaque` residual, which is always untracked."""

        wanted = [want for want in rule.parameters if want.source is Source.GRAD] if rule else []
        self.grads_taken = [*self._result(), *(position for want in wanted for position in self.positions(want))]
        """The outputs whose gradients a written rule gets."""
        self.grads_ignored = {
            argument.parameter.name: ignored
            for argument in signature.arguments
            if (
                ignored := [
                    self.new[s] for s in argument.slots if s in self.new and self.new[s] not in self.grads_taken
                ]
            )
        }
        """By name, the `Mut` arguments whose gradients it does not get."""

    def needs_extra_outputs(self, saves_all_arguments: bool) -> bool:
        """Untracked values become outputs of the node, so a double backward through them raises instead of giving zero.

        That is needless where the second derivative can come from `forward`.
        """
        return not (self.can_rerun and saves_all_arguments)

    def _backward_can_stand_in(self) -> bool:
        """Whether the rule is a kernel that saves all that `backward` needs, and that does without residuals."""
        backward = self.operator.definition.backward
        if backward is None or backward.takes(Source.RESIDUALS) or backward.takes(Source.SAVED):
            return False
        has_result = self._takes(Source.RESULT) or not backward.takes(Source.RESULT)
        return has_result and set(self.tensors_named_by(backward)) <= set(self.saved)

    def positions(self, want: RuleParameter) -> list[int]:
        """Of the values that one parameter of a rule is built from."""
        signature = self.operator.signature
        if want.source is Source.ARGUMENT:
            return list(signature.arguments[want.argument].slots)
        if want.source in (Source.NEW, Source.GRAD):
            return [self.new.get(slot, slot) for slot in signature.arguments[want.argument].slots]
        if want.source is Source.RESULT:
            return self._result()
        return list(self.returns[len(signature.result.columns) :]) if want.source is Source.RESIDUALS else []

    def tensors_named_by(self, rule: Rule) -> list[int]:
        named = (self.positions(want) for want in rule.parameters if want.source is not Source.GRAD)
        return self._tensors(dict.fromkeys(position for positions in named for position in positions))

    def _result(self) -> list[int]:
        """A `Mut` tensor in the result is the new value of an argument."""
        result = self.operator.signature.result
        return [*self.returns[: len(result.columns)], *list(self.new.values())[: len(result.aliases)]]

    def _takes(self, source: Source) -> bool:
        return self.rule is not None and self.rule.takes(source)

    def _taken(self, source: Source) -> list[int]:
        wanted = self.rule.parameters if self.rule else ()
        return [position for want in wanted if want.source is source for position in self.positions(want)]

    def _tensors(self, positions: Iterable[int]) -> list[int]:
        return [at for at in positions if self.columns[at].is_tensor and not self.columns[at].structural]


@cached_per_operator
def plan_for(operator: Operator, rule: Rule | None) -> NodePlan:
    return NodePlan(operator, rule)


def may_save_new_values(operator: Operator) -> bool:
    """Whether the plan of any backend does."""
    rules = filter(None, [operator.definition.backward, *operator.definition.backward_kernels.values()])
    return any(plan_for(operator, rule).saves_new_values for rule in rules)


@cached_per_operator
def linear_slots(operator: Operator) -> list[int]:
    """The slots in which `linear=` says that the op is linear."""
    signature, name = operator.signature, operator.definition.options.linear
    arguments = (each for each in signature.arguments if each.parameter.name == name)
    return [slot for argument in arguments for slot in argument.slots if slot in signature.differentiable]
