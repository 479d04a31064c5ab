"""Which slots a backward rule reads. This is worked out once for each op, and not for each call."""

from __future__ import annotations

from .._dispatch.operator import Operator, cached_per_operator
from .._read.definition import Rule, Source
from . import derived


class Plan:
    """For one written rule; or, with None, for the derived one. Each list holds positions of slots."""

    def __init__(self, operator: Operator, rule: Rule | None) -> None:
        signature, definition = operator.signature, operator.definition
        tensors = [index for index, slot in enumerate(signature.slots) if slot.column.is_tensor]
        returned = signature.mutable[: len(signature.result.aliases)]

        def named(source: Source, by: Rule | None = rule) -> list[int]:
            wants = [want for want in by.parameters if want.source is source] if by else []
            return [slot for want in wants for slot in signature.arguments[want.argument].slots if slot in tensors]

        def takes(source: Source) -> bool:
            return rule is not None and rule.takes(source)

        self.rule, self.takes_saved = rule, takes(Source.SAVED)
        rules = filter(None, (rule, definition.backward, definition.save))  # a kernel's derivative may run `backward`
        self.takes_needs = signature.needs is not None or any(other.takes(Source.NEEDS) for other in rules)
        self.can_derive = not derived.why_not_rerun(operator)
        self.runs_once = definition.options.effects or definition.is_random
        self.tensors = tensors
        self.constants = [slot for slot in tensors if slot not in signature.differentiable]
        self.by_argument = [[s for s in arg.slots if s in signature.differentiable] for arg in signature.arguments]

        self.arguments = named(Source.ARGUMENT) if rule else tensors * self.can_derive
        self.unnamed = [slot for slot in tensors if slot not in self.arguments]
        self.new = named(Source.NEW) + list(returned) * takes(Source.RESULT)
        count = len(signature.result.columns)
        self.returns = [
            index
            for index, column in enumerate(signature.returns)
            if column.is_tensor and not column.structural
            if takes(Source.RESULT if index < count else Source.RESIDUALS)
        ]
        read = self.arguments + named(Source.ARGUMENT, definition.save) * self.takes_saved
        self.old = [slot for slot in signature.mutable if slot in read]
        """`Mut` arguments whose values from before the call are read."""

        # What may depend on the arguments in ways that autograd does not know.
        self.secret_new = [slot for slot in self.new if slot in signature.mutable and slot in self.constants]
        self.secret_returns = [index for index in self.returns if index not in signature.differentiable_returns]
        plain = all(column.is_tensor and not column.structural for column in signature.returns)
        self.may_hide_numbers = self.takes_saved or (not plain and (takes(Source.RESULT) or takes(Source.RESIDUALS)))

        self.gradients = list(dict.fromkeys([*named(Source.GRAD), *returned]))
        """The slots of `Mut` arguments whose gradients the rule gets."""
        self.ignored = [
            (argument.parameter.name, slots)
            for argument in signature.arguments
            if (slots := [slot for slot in argument.slots if slot in signature.mutable and slot not in self.gradients])
        ]
        """`Mut` arguments whose gradients it does not get."""
        inputs = [argument for argument in signature.arguments if argument.parameter.kind.differentiable]
        self.is_flat = all(argument.parameter.kind.exact is not None for argument in inputs)
        """Every differentiable argument is one tensor."""


plan_for = cached_per_operator(Plan)
