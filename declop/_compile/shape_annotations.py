"""The fake that jaxtyping's annotations yield. It reads their text, and never imports jaxtyping."""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._dispatch.operator import Operator
from .._lower.signature import Flat, Signature, tensors_in
from .._torch import tracing
from .._types.kind import Arity, Column

_ANONYMOUS = "..."
_BRACES = re.compile(r"\{([^{}]*)\}")
_FUNCTIONS = {"min": torch.sym_min, "max": torch.sym_max, "len": len, "int": torch.sym_int, "abs": abs}


class Undetermined(Exception):
    """The annotations do not give the shape of a result."""


class Axis(NamedTuple):
    text: str
    """A name, a number or an expression. Empty for `_`."""
    variadic: bool
    broadcasts: bool


@functools.lru_cache(maxsize=1024)
def _axes(text: str) -> tuple[Axis, ...]:
    axes = []
    for word in text.split():
        word = re.sub(r"^([#*_?]*)\w+=(?!=)", r"\1", word)  # `rows=n` only documents
        rest = word.lstrip("#*_?")
        marks = word[: len(word) - len(rest)]
        variadic = "*" in marks or rest == _ANONYMOUS
        axes.append(Axis((_ANONYMOUS if variadic else "") if "_" in marks else rest, variadic, "#" in marks))
    return tuple(axes)


class _Floored(ast.NodeTransformer):
    """Sizes are whole, and floats would not stay symbolic."""

    def visit_Div(self, node: ast.Div) -> ast.AST:
        return ast.FloorDiv()


def describes(signature: Signature) -> bool:
    """Whether each return is one tensor with an annotated shape."""
    return all(column.shape is not None and column.arity is Arity.ONE for column in signature.returns)


class AnnotatedShapes:
    """What the names in annotations stand for in one call."""

    def __init__(self, operator: Operator, flat: Flat) -> None:
        signature = operator.signature
        self.tensors = tensors_in(flat)
        self.values = {b.parameter.name: b.rebuild(flat) for b in signature.arguments + signature.fields}
        self.values["self"] = operator.instance(flat)
        self.sizes: dict[str, Any] = {n: v for n, v in self.values.items() if type(v) in (int, torch.SymInt)}
        self.groups = {n: tuple(v) for n, v in self.values.items() if _is_shape(v)}
        self.annotated: list[tuple[Any, Tensor]] = []
        self.guessed = False
        """Something was chosen that the annotations leave open."""
        self._loose: set[str] = set()
        self._equations: list[tuple[str, Any]] = []
        self._anonymous: list[tuple[Any, ...]] = []
        for slot, value in zip(signature.slots, flat):
            for tensor in tensors_in([value]) if slot.column.shape is not None else ():
                self._bind(slot.name, slot.column.shape, tensor)
        for _ in self._equations:
            for text, size in self._equations:
                self._solve(text, size)

    def _bind(self, name: str, annotation: Any, tensor: Tensor) -> None:
        axes, sizes = _axes(annotation.dim_str), list(tensor.shape)
        spare = len(sizes) - sum(not axis.variadic for axis in axes)
        if spare < 0 or (spare and not any(axis.variadic for axis in axes)):
            raise Undetermined(f'{name} has {len(sizes)} dimensions, which does not fit "{annotation.dim_str}"')
        self.annotated.append((annotation, tensor))
        own: Any
        for axis in axes:
            own, sizes = (tuple(sizes[:spare]), sizes[spare:]) if axis.variadic else (sizes[0], sizes[1:])
            if axis.text == _ANONYMOUS:
                self._anonymous.append(own)
            elif axis.text.isidentifier():
                self._name(axis, own)
            elif axis.text and not axis.broadcasts:
                self._equations.append((axis.text, own))

    def _name(self, axis: Axis, own: Any) -> None:
        """The first size wins, except that one which may broadcast gives way."""
        known, name = self.groups if axis.variadic else self.sizes, axis.text
        if name not in known or (name in self._loose and not axis.broadcasts):
            known[name] = own
            (self._loose.add if axis.broadcasts else self._loose.discard)(name)
        elif name in self._loose:
            both = torch.broadcast_shapes(*([known[name], own] if axis.variadic else [(known[name],), (own,)]))
            known[name] = tuple(both) if axis.variadic else both[0]

    def _parsed(self, text: str) -> tuple[ast.Expression, dict[str, Any]]:
        """Braces hold expressions in the arguments, as in an f-string."""
        given: dict[str, Any] = {}

        def replace(match: re.Match[str]) -> str:
            name = f"_given{len(given)}"
            given[name] = eval(match[1], {"__builtins__": _FUNCTIONS}, self.values)
            return name

        try:
            return _Floored().visit(ast.parse(_BRACES.sub(replace, text), mode="eval")), given
        except (SyntaxError, NameError, AttributeError, TypeError, LookupError) as error:
            raise Undetermined(f'"{text}" cannot be evaluated ({error})') from None

    def _evaluate(self, text: str, **more: int) -> Any:
        tree, given = self._parsed(text)
        try:
            return eval(compile(tree, text, "eval"), {"__builtins__": _FUNCTIONS}, self.sizes | given | more)
        except NameError as error:
            raise Undetermined(f'no argument or field gives the size of "{error.name}"') from None

    def _solve(self, text: str, size: Any) -> None:
        """Find the one unknown name in a sum of products, such as `d` in `2*d`."""
        tree, given = self._parsed(text)
        nodes = list(ast.walk(tree))
        unknown = [node.id for node in nodes if isinstance(node, ast.Name) and node.id not in self.sizes | given]
        operations = [node for node in nodes if isinstance(node, ast.operator)]
        is_linear = all(isinstance(operation, ast.Add | ast.Sub | ast.Mult) for operation in operations)
        if len(unknown) == 1 and is_linear and unknown[0] not in _FUNCTIONS:
            start = self._evaluate(text, **{unknown[0]: 0})
            step = self._evaluate(text, **{unknown[0]: 1}) - start
            if not tracing.surely(step == 0):
                self.sizes[unknown[0]] = (size - start) // step

    def shape(self, annotation: Any) -> list[Any]:
        sizes: list[Any] = []
        for axis in _axes(annotation.dim_str):
            if axis.text == _ANONYMOUS and self._anonymous:
                self.guessed = True
                longest = max(self._anonymous, key=len)
                sizes += longest
            elif axis.variadic and axis.text in self.groups:
                sizes += self.groups[axis.text]
            elif axis.variadic or not axis.text:
                raise Undetermined(f'no argument or field gives the size of "{axis.text or "_"}"')
            else:
                sizes.append(self._evaluate(axis.text))
                if type(sizes[-1]) not in (int, torch.SymInt):
                    raise Undetermined(f'"{axis.text}" is {sizes[-1]!r}, and not an int')
        return sizes

    def dtype(self, annotation: Any) -> torch.dtype:
        """Of those that the annotation allows: one that the op is given, or else that of its tensors."""
        allowed = [dtype for dtype in _dtypes() if _allows(annotation, dtype)]
        if len(allowed) == 1:
            return allowed[0]
        given = [value for value in self.values.values() if isinstance(value, torch.dtype)]
        alike = [tensor.dtype for other, tensor in self.annotated if other.dtypes == annotation.dtypes]
        offered = [dtype for dtype in (*given, *(alike or [t.dtype for t in self.tensors])) if dtype in allowed]
        self.guessed |= len(set(offered)) != 1
        usual = (torch.get_default_dtype(), torch.int64, torch.complex64, torch.uint8)
        for dtype in (*offered, *usual):
            if dtype in allowed:
                return dtype
        raise Undetermined(f"nothing gives the dtype of {annotation.__name__}")

    def device(self) -> torch.device:
        devices = [tensor.device for tensor in self.tensors]
        devices = devices or [value for value in self.values.values() if isinstance(value, torch.device)]
        return next((device for device in devices if device.type != "cpu"), [*devices, torch.get_default_device()][0])

    def results(self, columns: Sequence[Column]) -> Flat:
        forms = [(self.shape(column.shape), self.dtype(column.shape)) for column in columns]
        return [torch.empty(shape, dtype=dtype, device=self.device()) for shape, dtype in forms]


def _is_shape(value: object) -> bool:
    return isinstance(value, list | tuple) and all(type(item) in (int, torch.SymInt) for item in value)


@functools.cache
def _dtypes() -> tuple[torch.dtype, ...]:
    return tuple({value for value in vars(torch).values() if isinstance(value, torch.dtype)})


def _allows(annotation: Any, dtype: torch.dtype) -> bool:
    name = str(dtype).removeprefix("torch.")
    if not isinstance(annotation.dtypes, tuple | list):  # `Shaped`
        return True
    return any(name == known if isinstance(known, str) else known.match(name) for known in annotation.dtypes)
