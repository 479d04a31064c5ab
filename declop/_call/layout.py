"""Which tensors a generated autograd node takes, gives and keeps. Each goes by its name in the generated code."""

from __future__ import annotations

from collections.abc import Iterable

from torch import Tensor

from .._read.definition import Definition, Rule, Source
from .._rules.derivatives import derived
from .._rules.operator import Operator
from .._types.kind import Kind
from .._types.leaves import Nothing
from .._types.records import Tuple


def members(kind: Kind | None, source: str = "") -> list[tuple[str, Kind]]:
    """The parts of a result, each with the source that picks it."""
    if isinstance(kind, Tuple):
        return [(f"{source}[{index}]", member) for index, member in enumerate(kind.members)]
    return [] if kind is None or isinstance(kind, Nothing) else [(source, kind)]


def is_tensor(kind: Kind) -> bool:
    """A Tensor, or an optional one."""
    return kind.exact is Tensor or (len(kind.columns) == 1 and [m.exact for m in kind.members] == [Tensor, None])


def is_recordable(definition: Definition) -> bool:
    """Whether every tensor of the op is an argument of its own, or a member of the result or the residuals."""
    arguments = [parameter.kind for parameter in definition.parameters if parameter.kind.holds_tensors]
    returned = [kind for _, kind in members(definition.result) + members(definition.residuals)]
    return (
        all(map(is_tensor, arguments + returned))
        and all(kind.differentiable for kind in arguments if kind.mutable)
        and (definition.result.differentiable or definition.mutates)
        and not (definition.forward.takes_needs or definition.options.mutates or definition.options.effects)
    )


def serves(definition: Definition, rule: Rule | None) -> bool:
    """Whether a generated node can keep what this rule needs."""
    if rule is None:
        return not definition.draws
    names_constant = rule.takes(Source.RESULT) and not all(
        kind.differentiable for _, kind in members(definition.result)
    )
    return not (rule.consumes or rule.takes(Source.SAVED) or names_constant)


def constants(definition: Definition, values: Iterable[str] | None = None) -> list[str]:
    """What a node takes first, as one tuple, if there is any: the op if it has fields, and all that is no input."""
    pairs = zip(definition.parameters, values or [parameter.name for parameter in definition.parameters])
    return ["_d_op"] * bool(definition.fields) + [value for p, value in pairs if not p.kind.differentiable]


class Layout:
    """The node's `state` is `(*held, *shapes of the unsaved, *the described)`. It has none if that is empty."""

    def __init__(self, operator: Operator, rule: Rule | None) -> None:
        definition = operator.definition
        parameters = definition.parameters
        self.operator, self.rule = operator, rule
        self.plain = [p.name for p in parameters if not p.kind.holds_tensors]
        self.held = ["_d_op"] * bool(definition.fields) + self.plain
        self.op = None if definition.fields else operator.with_fields({})
        """The instance, where all are alike."""
        self.constants = constants(definition)
        self.no_gradient = (None,) * bool(self.constants)
        self.tensors = [p.name for p in parameters if p.kind.holds_tensors]
        self.inputs = [p.name for p in parameters if p.kind.differentiable]
        self.new = {p.name: f"_d_new_{p.name}" for p in parameters if p.kind.mutable}
        self.kinds = {p.name: p.kind for p in parameters}
        self.kinds |= {new: self.kinds[old] for old, new in self.new.items()}

        returned = iter(self.new.values())
        self.result: list[str] = []
        """For each member of the result. A `Mut` one is the new value of its argument."""
        for index, (_, kind) in enumerate(members(definition.result)):
            self.result.append(next(returned) if kind.mutable else f"_d_out{index}")
            self.kinds.setdefault(self.result[-1], kind)
        self.residuals = [f"_d_residual{index}" for index in range(len(members(definition.residuals)))]
        self.kinds |= {name: kind for name, (_, kind) in zip(self.residuals, members(definition.residuals))}
        self.returns = [name for name in self.result if name not in self.new.values()]
        self.outputs = [*self.returns, *self.new.values()]

        named = [] if rule or derived.obstacle(operator) else self.tensors
        for want in rule.wants if rule else ():
            if want.source is not Source.GRAD:
                named = named + [name for name in self.behind(want.source, want.argument) if name not in self.plain]
        self.kept = list(dict.fromkeys(named))
        self.unsaved = [name for name in self.tensors if name not in self.kept]
        # As outputs of the node, residuals show it when a higher derivative passes through them.
        can_derive = not self.unsaved and not derived.obstacle(operator)
        self.hidden = [name for name in self.residuals if name in self.kept and not can_derive]
        self.is_bare = definition.result.exact is Tensor and not (definition.residuals or self.new)
        """The node gives one tensor, and not a tuple."""
        self.described = [] if self.is_bare else self.outputs + [n for n in self.residuals if n not in self.kept]

    def behind(self, source: Source, argument: int) -> list[str]:
        if argument < 0:
            return {Source.RESULT: self.result, Source.RESIDUALS: self.residuals}.get(source, [])
        name = self.operator.definition.parameters[argument].name
        return [name if source is Source.ARGUMENT else self.new[name]]

    def of(self, name: str, expression: str) -> str:
        """Source for something about a tensor, or None where an optional tensor is absent."""
        return expression if self.kinds[name].exact else f"(None if {name} is None else {expression})"
