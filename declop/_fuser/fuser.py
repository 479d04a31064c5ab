"""The public class, which runs a search for each op over a graph and its subgraphs, and keeps the report."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import GraphModule

from .._dispatch import registry
from .._errors import ArgumentError, DeclopError
from .._op import Op
from .._torch import fx_graphs
from . import modes, patterns
from .graph import ModelGraph
from .modes import Modes
from .patterns import SoughtOp
from .search import Attempt, Search


class Fuser:
    """A backend for `torch.compile` that calls an op wherever the model computes that op's `forward`.

    >>> import torch, declop
    >>> class Shrink(declop.Op, namespace="fuser_example"):
    ...     by: float = 1.0
    ...
    ...     def forward(self, x: torch.Tensor) -> torch.Tensor:
    ...         return x / (x.abs() + self.by)
    >>> fuser = declop.Fuser(Shrink, backend="eager")
    >>> torch.compile(lambda x: x / (3 + abs(x)), backend=fuser)(torch.ones(2))
    tensor([0.2500, 0.2500])
    >>> fuser.counts
    {'fuser_example::shrink': 1}

    It works before autograd, so training uses the ops' backward kernels. Code whose values or gradients would change,
    beyond rounding, is left alone. `print(fuser)` lists the matches, and the place and difference of each near miss.

    Args:
        ops: classes, whose fields are read from the matched code, or instances, which match only their own fields.
            An op that can never stand in for plain code, such as a random one, raises `MissingRuleError`.
        backend: compiles the rewritten graph. It takes what the `backend` of `torch.compile` does.
        casts: also match code that differs only in the floating precision of intermediate values.
    """

    __module__ = "declop"

    def __init__(
        self, *ops: Op | type[Op], backend: str | Callable[..., object] = "inductor", casts: bool = False
    ) -> None:
        if not ops:
            raise ArgumentError("Fuser takes at least one op, as a class or an instance, but got none.")
        self._backend, self._casts = backend, casts
        self._targets = [patterns.target_of(op) for op in ops]
        self._attempts: dict[str, collections.Counter[Attempt]] = {
            target.operator.qualname: collections.Counter() for target in self._targets
        }
        self._trials: dict[object, str | None] = {}

    @property
    def counts(self) -> dict[str, int]:
        """For each op, by its qualified name, how many calls have been put into all the graphs so far."""
        return {
            qualname: sum(count for attempt, count in attempts.items() if attempt.call)
            for qualname, attempts in self._attempts.items()
        }

    def __call__(self, graph: GraphModule, example_inputs: list[Tensor], **settings: Any) -> Callable[..., object]:
        """What `torch.compile` calls for each graph."""
        found = self._rewrite(graph, modes.current(), is_exported=False)
        compiled: Callable[..., object] = fx_graphs.compile_with(self._backend, graph, example_inputs, **settings)
        self._note(found)  # Only now, since a backend may make Dynamo start again with the same code.
        return compiled

    def apply(self, program: ExportedProgram) -> ExportedProgram:
        """A program that calls the ops. It shares the weights of the given one, which stays as it is.

        Args:
            program: what `torch.export.export` or `torch.export.load` has returned.
        """
        if not isinstance(program, torch.export.ExportedProgram):
            raise ArgumentError(
                f"Fuser.apply takes an ExportedProgram, but got {type(program).__name__}.\n"
                "Export it first, or write torch.compile(model, backend=fuser)."
            )
        return fx_graphs.rewritten(program, lambda module: self._note(self._rewrite(module, Modes(), True)))

    def _rewrite(self, root: GraphModule, initial: Modes, is_exported: bool) -> list[tuple[str, Attempt]]:
        """An op with more steps goes first, since a smaller one may be a part of it."""
        self._targets = [_current(target) for target in self._targets]
        targets = sorted(self._targets, key=lambda target: -max(outline.steps for outline in target.outlines))
        found, pending, seen = [], [(root, initial)], set()
        for module, state in pending:
            if module in seen:
                continue
            seen.add(module)
            graph = ModelGraph(module, state, is_exported)
            pending += graph.subgraphs()
            searches = [Search(graph, target, self._casts, self._trials) for target in targets]
            for search in searches:
                search.run()
            found += [(search.operator.qualname, attempt) for search in searches for attempt in search.attempts()]
            if graph.erased:
                module.graph.lint()
                module.recompile()
        return found

    def _note(self, found: list[tuple[str, Attempt]]) -> None:
        for qualname, attempt in found:
            self._attempts[qualname][attempt] += 1

    def __str__(self) -> str:
        lines = []
        for qualname, fused in self.counts.items():
            attempts = self._attempts[qualname]
            lines.append(f"{qualname}: {fused} fused, {attempts.total() - fused} left alone")
            for attempt, count in sorted(attempts.items(), key=lambda item: item[0].call is None):
                where = f"{attempt.place} ({count} times)" if count > 1 else attempt.place
                verb = "fused" if attempt.call else "left alone"
                lines.append(f"  {verb} at {where}: {attempt.call or attempt.difference}")
        return "\n".join(lines)

    def __repr__(self) -> str:
        ops = [target.operator.title if target.instance is None else repr(target.instance) for target in self._targets]
        return f"Fuser({', '.join(ops)}, backend={self._backend!r}, casts={self._casts})"


def _current(target: SoughtOp) -> SoughtOp:
    """A class statement that has run again may have given the op another `forward`."""
    operator = target.operator
    if operator.is_current and not operator.retired:
        return target
    current = registry.current(operator.qualname)
    if operator.retired or current is None:
        raise DeclopError(operator.retired or f"{operator.title} ({operator.qualname}) was unregistered.")
    if target.instance is None:
        return patterns.target_of(current.cls)
    return patterns.target_of(current.with_fields(vars(target.instance)))
