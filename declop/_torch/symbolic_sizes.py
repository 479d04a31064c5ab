"""Running code once on symbolic sizes, and then working out what it would give for other sizes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import T, tracing


class SymbolicRun:
    """Make the arguments with `number` and `tensor`, run the code inside `mode`, and then ask `substitute`."""

    def __init__(self) -> None:
        self.mode = tracing.new_fake_mode()
        self._shapes: Any = self.mode.shape_env
        self._inputs: list[Any] = []
        """An int or a sympy expression for each number that was made, in order."""
        self._code: dict[object, Any] = {}

    def number(self, value: int) -> Any:
        """As in any trace, a number below 2 stays a constant."""
        if value < 2:
            return self._input(value)
        from torch._dynamo.source import ConstantSource

        source = ConstantSource(f"number{len(self._inputs)}")
        symbol = self._shapes.create_symbol(value, source, T.fx.experimental.symbolic_shapes.DimDynamic.DYNAMIC)
        return self._input(self._shapes.create_symintnode(symbol, hint=value, source=source))

    def tensor(self, like: Tensor) -> Tensor:
        """This makes a number for each size, and then one for each stride."""
        sizes = [self.number(size) for size in like.shape]
        dense: dict[int, Any] = {1: 1}
        for step, dim in sorted(zip(like.stride(), range(like.dim()))):
            if step in dense:
                dense.setdefault(step * like.shape[dim], dense[step] * sizes[dim])
        strides = [self._input(dense[step]) if step in dense else self.number(step) for step in like.stride()]
        return torch.empty_strided(sizes, strides, dtype=like.dtype, device=like.device)

    def _input(self, number: Any) -> Any:
        self._inputs.append(number if isinstance(number, int) else number.node.expr)
        return number

    def substitute(self, values: Sequence[int]) -> Callable[[Any], Any] | None:
        """A function that evaluates a symbolic number of the run, with these values in place of those it was given.

        None if the code would have taken another branch for them.
        """
        scope = {e.name: value for e, value in zip(self._inputs, values) if getattr(e, "is_Symbol", False)}
        if any(value < 2 for value in scope.values()):
            return None
        evaluate = functools.partial(self._evaluate, scope)
        if list(map(evaluate, self._inputs)) != list(values) or not all(evaluate(g.expr) for g in self._shapes.guards):
            return None
        return lambda number: None if tracing.hint(number) is None else evaluate(number.node.expr)

    def _evaluate(self, scope: dict[str, int], expression: Any) -> Any:
        if isinstance(expression, int):
            return expression
        if expression not in self._code:
            from torch.utils._sympy.printers import PythonPrinter

            printer: Any = PythonPrinter
            self._code[expression] = compile(printer().doprint(expression), "<sizes>", "eval")
        try:
            return eval(self._code[expression], {"math": math, "torch": torch}, scope)
        except (NameError, ArithmeticError):  # Its value is not known, so as a guard it does not hold.
            return None
