"""Which tensors a generated autograd node takes, gives and keeps. Each slot goes by its name in the generated code."""

from __future__ import annotations

from collections.abc import Sequence

from .._autograd import derived
from .._dispatch.operator import Operator
from .._read.definition import Rule, Source
from .arguments import Arguments
from .variables import Part, names, tensors


class Layout(Arguments):
    """A node for one backward rule; or, with None, for the derived one.

    It gives the entries of `outputs` and `hidden`, and saves those of `kept`. What `save` returned follows each.
    """

    def __init__(self, operator: Operator, rule: Rule | None) -> None:
        super().__init__(operator)
        definition = operator.definition
        self.operator, self.rule = operator, rule
        self.op = None if definition.fields else operator.with_fields({})
        """The instance, where all are alike."""
        self.no_gradient = (None,) * bool(self.constants)
        self.saves = rule is not None and rule.takes(Source.SAVED)
        self.can_derive = not derived.why_not_rerun(operator)
        self.new = {part: part.prefixed("new") for part in self.written}

        echoed = iter(self.new.values())
        columns = enumerate(definition.result.columns)
        self.result = [next(echoed) if column.mutable else Part(f"_d_out{index}", column) for index, column in columns]
        columns = enumerate(definition.residuals.columns if definition.residuals and self._takes_residuals() else ())
        self.residuals = [Part(f"_d_residual{index}", column) for index, column in columns]
        self.returned = [part for part in self.result if not part.column.mutable]
        self.outputs = [part for part in [*self.returned, *self.new.values()] if part.column.differentiable]

        named = self.tensors * self.can_derive if rule is None else self.named_by(rule)
        self.kept = list(dict.fromkeys(named))
        self.secret = [part for part in self.kept if part not in self.tensors and not part.column.differentiable]
        """What the rule takes that may depend on the arguments in ways that autograd does not know."""
        self.unnamed = [part for part in self.tensors if part not in self.kept]
        self.hidden = self.secret if self.unnamed or not self.can_derive else []
        """As outputs of the node, these show it when a higher derivative passes through them."""
        self.is_single = operator.signature.result.is_plain and not (self.copied or self.hidden or self.saves)
        """The node gives one tensor, and not a tuple."""

        self.shaped = [part for part in self.tensors if part.is_list or part not in self.kept]
        made = [] if self.is_single else [*tensors(self.returned), *(self.new[part] for part in self.copied)]
        self.described = made + [part for part in tensors(self.residuals) if part.is_list]
        self.values = self.held + [part.name for part in self.returned + self.residuals if not part.column.is_tensor]
        self.state = self.values + names(map(self.measure, self.shaped + self.described)) + ["_d_saving"] * self.saves
        """The items of the node's `state`."""

    def _takes_residuals(self) -> bool:
        return self.rule is not None and self.rule.takes(Source.RESIDUALS)

    def measure(self, part: Part) -> Part:
        """Holds the shape of each tensor of an argument; and of all others, the shape, dtype and device."""
        return part.prefixed("shape" if part in self.tensors else "form")

    def behind(self, source: Source, argument: int) -> Sequence[Part]:
        if argument < 0:
            return {Source.RESULT: self.result, Source.RESIDUALS: self.residuals}.get(source, [])
        return [part if source is Source.ARGUMENT else self.new[part] for part in self.slots[argument]]

    def named_by(self, rule: Rule) -> list[Part]:
        wants = [want for want in rule.parameters if want.source is not Source.GRAD]
        return tensors(part for want in wants for part in self.behind(want.source, want.argument))

    def is_served(self) -> bool:
        """Whether a generated node can keep what the rule needs, and know what that hides."""
        definition, rule = self.operator.definition, self.rule
        if rule is None:
            return not (definition.is_random or definition.options.effects)
        if rule.consumes or (self.saves and (self.written or self.secret)):
            return False
        taken = [
            part
            for source in (Source.RESULT, Source.RESIDUALS)
            if rule.takes(source)
            for part in self.behind(source, -1)
        ]
        has_floats = any(part.column.base in ("float", "Scalar") for part in taken)
        return not has_floats and not any(part.column.mutable for part in self.secret)
