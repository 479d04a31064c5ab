"""Finding the real object behind a value that Dynamo is tracing, and the process group behind a name."""

from __future__ import annotations

import functools
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch

from . import C, T

_BY_VALUE = (int, float, complex, bool, str, bytes, type(None), torch.dtype, torch.device)


def traced_name(value: object, name_of: Callable[[Any, str], Any], path: str) -> Any:
    """Under Dynamo: `name_of(value, path)` as a constant. The compiled code then serves that object alone."""
    from torch._dynamo.comptime import comptime

    comptime(_replace_by_name)
    return value


def _replace_by_name(context: Any) -> None:
    tracer = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    local = tracer.symbolic_locals
    path = local["path"].as_python_constant()
    name = local["name_of"].get_function()(_Resolver(tracer, path).real(local["value"]), path)
    local["value"] = T._dynamo.variables.ConstantVariable.create(name)


class _Resolver:
    def __init__(self, tracer: Any, path: str) -> None:
        self.tracer, self.path = tracer, path
        self.inside: list[object] = []

    def real(self, variable: Any) -> Any:
        variable = variable.realize()
        if any(variable is outer for outer in self.inside):
            self.refuse("refers to itself")
        self.inside.append(variable)
        try:
            return self._real(variable)
        finally:
            self.inside.pop()

    def _real(self, variable: Any) -> Any:
        known = T._dynamo.variables
        if isinstance(variable, known.SymNodeVariable):
            return variable.evaluate_expr(self.tracer.output)
        if variable.is_python_constant() and variable.python_type() in _BY_VALUE:
            return variable.as_python_constant()
        if isinstance(variable, known.UserMethodVariable):  # each look-up makes another object
            owner = variable.im_self if hasattr(variable, "im_self") else variable.obj
            return types.MethodType(variable.get_function(), self.real(owner))
        if variable.source is not None:
            return self._outside(variable)
        if isinstance(variable, known.NestedUserFunctionVariable):
            return self._function(variable)
        if isinstance(variable, known.FunctoolsPartialVariable):
            keywords = {key: self.real(value) for key, value in variable.keywords.items()}
            return functools.partial(self.real(variable.func), *map(self.real, variable.args), **keywords)
        if type(variable) in (known.ListVariable, known.TupleVariable):
            return variable.python_type()(map(self.real, variable.items))
        if isinstance(variable, known.ConstDictVariable) and variable.python_type() is dict:
            return {self.real(key.vt): self.real(value) for key, value in variable.items.items()}
        if not variable.is_python_constant():
            self.refuse("is made inside the compiled code, or holds something that is")
        return variable.as_python_constant()

    def _outside(self, variable: Any) -> Any:
        """An object that was there before the compiled code ran."""
        output, guards = self.tracer.output, T._dynamo.guards
        if variable.mutation_type is not None and output.side_effects.is_modified(variable):
            self.refuse("is changed by the compiled code, which would happen only after the op has run")
        guards.install_guard(variable.source.make_guard(guards.GuardBuilder.ID_MATCH))
        scopes = {"G": output.root_tx.f_globals, "L": output.root_tx.f_locals}
        return variable.source.get_value(scopes, {}, weakref.WeakKeyDictionary())

    def _function(self, variable: Any) -> types.FunctionType:
        cells = variable.closure.items if variable.closure else ()
        closure = tuple(types.CellType(self.real(self.tracer.output.side_effects.load_cell(cell))) for cell in cells)
        defaults = self.real(variable.defaults) if variable.defaults else None
        function = types.FunctionType(variable.code.as_python_constant(), variable.f_globals, None, defaults, closure)
        function.__kwdefaults__ = self.real(variable.kwdefaults) if variable.kwdefaults else None
        return function

    def refuse(self, problem: str) -> None:
        """A graph break, after which the object exists. Under `fullgraph=True` it is an error."""
        T._dynamo.exc.unimplemented(
            gb_type="An op's argument has no identity yet",
            context=self.path,
            explanation=f"{self.path} is passed by identity, but it {problem}.",
            hints=["Make the object before the compiled function runs, and pass tensors as arguments of their own."],
        )


def process_group(name: str) -> Any:
    """Raises RuntimeError if there is none of that name."""
    return C._distributed_c10d._resolve_process_group(name)
