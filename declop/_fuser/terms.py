"""Terms, and the normal form in which equivalent spellings of a computation give the same term.

The normal form only ever expands an op, as `silu(x)` into `x * sigmoid(x)`. So every node of a graph keeps a term of
its own, and the terms beneath a result tell which nodes compute it.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor
from torch.fx import Node

from .._torch import fx_graphs, tracing

LEAF = "a tensor"
"""An argument of `forward`, or a value in a graph whose computation is not looked into."""
WRAPPERS = ("same", "cast", "reshape")
"""They keep the elements of their operand, and its order. `same` stands for copies and for casts to the same dtype."""
FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)

_SAME = {"clone", "contiguous", "alias", "positive"}
_CASTS = {"to", "_to_copy", "type_as"}
_RESHAPES = {"view", "reshape", "_unsafe_view", "view_as", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"}
_REDUCTIONS = {"sum", "mean", "amax", "amin", "logsumexp"}
_RENAMED = {"mm": "matmul", "bmm": "matmul", "absolute": "abs", "negative": "neg", "special_expit": "sigmoid"}
_TENSOR_OPTIONS = {"dtype", "layout", "device", "pin_memory", "memory_format"}
_END = 2**63 - 1


@attrs.define(eq=False, repr=False)
class Term:
    op: str
    operands: tuple[Any, ...]
    """Terms, constants, and tuples of these."""
    dtype: torch.dtype | None
    """None for the several results of one op, of which `item` terms each pick one."""
    shape: Sequence[Any] = ()
    names: tuple[str, ...] = ()
    """Those of the operands, where they follow a schema."""
    is_view: bool = False
    owner: Node | None = None
    """In a graph, the node that computes it, perhaps as one of several steps."""
    node: Node | None = None
    """The same, if this is that node's value."""

    @property
    def children(self) -> list[Term]:
        return terms_in(self.operands)

    def chain(self) -> list[Term]:
        """This term, and those inside its wrappers. The last is its `core`."""
        found = [self]
        while found[-1].op in WRAPPERS:
            found.append(found[-1].operands[0])
        return found

    @property
    def core(self) -> Term:
        return self.chain()[-1] if self.op in WRAPPERS else self

    def viewed(self) -> Iterator[Term]:
        """This term, and each that it may be a view or a mere copy of."""
        term = self
        yield term
        while term.op in WRAPPERS or term.is_view:
            term = term.children[0]
            yield term


def terms_in(values: Iterable[Any]) -> list[Term]:
    found = []
    for value in values:
        if isinstance(value, Term):
            found.append(value)
        elif isinstance(value, tuple):
            found += terms_in(value)
    return found


def beneath(roots: Iterable[Term], inputs: Collection[Term] = ()) -> list[Term]:
    """The roots, and all terms that they are computed from, down to the inputs, which are left out."""
    found: dict[Term, None] = {}
    pending = list(roots)
    while pending:
        term = pending.pop()
        if term not in found and term not in inputs:
            found[term] = None
            pending += term.children
    return list(found)


def leaf(tensor: Tensor, node: Node | None = None) -> Term:
    return Term(LEAF, (), tensor.dtype, tensor.shape, node=node)


def wrapped(term: Term) -> Term:
    return Term("same", (term,), term.dtype, term.shape)


def cast(term: Term, dtype: torch.dtype | None) -> Term:
    if dtype == term.dtype:
        return wrapped(term)
    return Term("cast" if dtype in FLOATS and term.dtype in FLOATS else "to", (term,), dtype, term.shape)


def normal_form(overload: Any, arguments: dict[str, Any], device: torch.device | None, result: Any) -> Term:
    """The term of one call. In `arguments`, which follow its schema, terms stand for the tensors.

    `device` is that of its first tensor.
    """
    name = overload.overloadpacket.__name__
    name = _RENAMED.get(name, name)
    if not isinstance(result, Tensor):
        return _by_schema(name, overload, arguments, None)
    values = list(arguments.values())
    if name in _CASTS and result.device == device:
        return cast(values[0], result.dtype)
    if name in _SAME or name == "dropout":  # A dropout that draws numbers never gets here.
        return wrapped(values[0])
    if name in _RESHAPES:
        return Term("reshape", (values[0],), result.dtype, result.shape)
    return _NormalForms(result).of(name, arguments) or _by_schema(name, overload, arguments, result)


def _by_schema(name: str, overload: Any, arguments: dict[str, Any], result: Tensor | None) -> Term:
    """A tensor's dtype and device may be given or implied, so the result is asked for them."""
    options = _TENSOR_OPTIONS & fx_graphs.keyword_only(overload) if result is not None else set()
    operands = {key: value for key, value in arguments.items() if key not in options}
    if result is not None and "device" in options:
        operands["device"] = result.device
    if name == "slice":
        end = operands["end"]
        operands |= {"start": operands["start"] if operands["start"] is not None else 0}
        operands |= {"end": _END if end is None else end}
    tensors = terms_in(operands.values())
    if tensors and operands.get("dim") is not None:
        operands["dim"] = _from_end(operands["dim"], len(tensors[0].shape) + (name == "stack"))
    dtype, shape = (None, ()) if result is None else (result.dtype, result.shape)
    is_view = bool(tensors) and fx_graphs.returns_view(overload)
    return Term(name, tuple(operands.values()), dtype, shape, tuple(operands), is_view)


def _from_end(dim: Any, rank: int) -> Any:
    if isinstance(dim, tuple):
        return tuple(_from_end(each, rank) for each in dim)
    return dim - max(rank, 1) if isinstance(dim, int) and dim >= 0 else dim


def _equals(value: object, number: float) -> bool:
    return isinstance(value, int | float) and value == number


class _NormalForms:
    """The ops that have other spellings. Each method takes the arguments of one, and may decline with None."""

    def __init__(self, result: Tensor) -> None:
        self.dtype, self.shape = result.dtype, result.shape

    def of(self, name: str, arguments: dict[str, Any]) -> Term | None:
        if name in _REDUCTIONS:
            return self.reduction(name, arguments["self"], arguments.get("dim"), arguments.get("keepdim", False))
        method: Callable[..., Term | None] | None = getattr(self, f"aten_{name.lstrip('_')}", None)
        return None if method is None else method(*arguments.values())

    def term(self, op: str, *operands: object) -> Term:
        return Term(op, operands, self.dtype, self.shape)

    def unary(self, op: str, x: Term) -> Term:
        return Term(op, (x,), self.dtype, x.shape)

    def reduction(self, name: str, x: Term, dim: Any, keepdim: bool) -> Term:
        rank = len(x.shape)
        dims = tuple(sorted(_from_end(dim or tuple(range(rank)), rank)))
        reduced = Term(name, (x, dims), self.dtype, self.shape, ("self", "dim"))
        return self.term("reshape", reduced) if keepdim else reduced

    def aten_add(self, a: Any, b: Any, alpha: Any = 1) -> Term:
        return self.term("add", a, self.scaled(b, alpha))

    def aten_sub(self, a: Any, b: Any, alpha: Any = 1) -> Term:
        b = self.scaled(b, alpha)
        return self.term("sub", a, b) if isinstance(b, Term) else self.term("add", a, -b)

    def aten_rsub(self, a: Any, b: Any, alpha: Any = 1) -> Term:
        return self.aten_sub(b, a, alpha)

    def scaled(self, x: Any, alpha: Any) -> Any:
        if _equals(alpha, 1):
            return x
        return Term("mul", (x, alpha), self.dtype, x.shape) if isinstance(x, Term) else x * alpha

    def aten_mul(self, a: Any, b: Any) -> Term:
        if _equals(b, 1) and isinstance(a, Term) and a.op == "reciprocal":  # how torch computes `1 / x`
            return wrapped(a)
        return self.term("mul", a, b)

    def aten_div(self, a: Any, b: Any, rounding_mode: str | None = None) -> Term | None:
        if rounding_mode is not None or _equals(b, 0):
            return None
        return self.term("mul", a, self.unary("reciprocal", b) if isinstance(b, Term) else 1 / b)

    aten_multiply, aten_subtract, aten_divide, aten_true_divide = aten_mul, aten_sub, aten_div, aten_div

    def aten_reciprocal(self, x: Term) -> Term:
        return self.unary("reciprocal", x)

    def aten_sqrt(self, x: Term) -> Term:
        return self.unary("sqrt", x)

    def aten_rsqrt(self, x: Term) -> Term:
        return self.aten_reciprocal(self.aten_sqrt(x))

    def aten_square(self, x: Term) -> Term:
        return self.term("mul", x, x)

    def aten_pow(self, x: Any, exponent: Any) -> Term | None:
        if not (isinstance(x, Term) and isinstance(exponent, int | float)):
            return None
        if exponent == 3:
            return self.term("mul", self.aten_square(x), x)
        method = {2: self.aten_square, 0.5: self.aten_sqrt, -0.5: self.aten_rsqrt, -1: self.aten_reciprocal}
        return method[exponent](x) if exponent in method else None

    def aten_sigmoid(self, x: Term) -> Term:
        return self.unary("sigmoid", x)

    def aten_silu(self, x: Term) -> Term:
        return self.term("mul", x, self.aten_sigmoid(x))

    def aten_softmax(self, x: Term, dim: int, dtype: object = None, name: str = "softmax") -> Term:
        operands = cast(x, self.dtype), _from_end(dim, len(x.shape))
        return Term(name, operands, self.dtype, self.shape, ("self", "dim"))

    def aten_log_softmax(self, x: Term, dim: int, dtype: object = None) -> Term:
        return self.aten_softmax(x, dim, dtype, "log_softmax")

    def aten_permute(self, x: Term, dims: Sequence[int]) -> Term:
        order = _from_end(tuple(dims), len(dims))
        return Term("permute", (x, order), x.dtype, [x.shape[dim] for dim in order], ("self", "dims"), is_view=True)

    def aten_transpose(self, x: Term, first: int = -2, second: int = -1) -> Term:
        dims = list(range(len(x.shape)))
        if len(dims) < 2:
            return wrapped(x)
        dims[first], dims[second] = dims[second], dims[first]
        return self.aten_permute(x, dims)

    aten_t = aten_mT = aten_swapaxes = aten_transpose

    def aten_numpy_T(self, x: Term) -> Term:
        return self.aten_permute(x, range(len(x.shape))[::-1])

    def aten_matmul(self, a: Term, b: Term, out_dtype: object = None) -> Term:
        return self.term("matmul", a, b)

    def aten_linear(self, x: Term, weight: Term, bias: Term | None) -> Term:
        product = self.aten_matmul(x, self.aten_transpose(weight))
        return product if bias is None else self.term("add", product, bias)

    def aten_rms_norm(self, x: Term, sizes: Sequence[int], weight: Term | None, eps: float | None) -> Term | None:
        """torch computes all of it in float32 at least."""
        if eps is None or self.dtype not in FLOATS:
            return None
        wide, dims = torch.promote_types(self.dtype, torch.float32), tuple(range(-len(sizes), 0))
        kept = [*x.shape[: -len(sizes)], *[1] * len(sizes)]
        x = cast(x, wide)
        mean = Term("mean", (Term("mul", (x, x), wide, x.shape), dims), wide, kept, ("self", "dim"))
        variance = Term("add", (Term("reshape", (mean,), wide, kept), eps), wide, kept)
        scale = Term("reciprocal", (Term("sqrt", (variance,), wide, kept),), wide, kept)
        normed = Term("mul", (x, scale), wide, x.shape)
        return cast(normed if weight is None else Term("mul", (normed, weight), wide, x.shape), self.dtype)


def same_sizes(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return len(first) == len(second) and all(tracing.surely(a == b) for a, b in zip(first, second))
