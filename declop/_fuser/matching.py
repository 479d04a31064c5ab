"""Whether a term of a graph computes what a term of a pattern does.

It is a search with backtracking, over the order of the operands of sums and products, and the grouping of products.
Sums are not regrouped, since that can cancel every digit. To explain a near miss, it may accept a few differences.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from .._torch import fx_graphs, tracing
from . import terms
from .terms import LEAF, Term

_ACTIVATIONS = {"gelu", "relu", "leaky_relu", "elu", "mish", "hardswish", "softplus"}
_MOST_FACTORS = 6
_MOST_STEPS = 20_000
"""A search that takes longer gives up, so that no graph can stall a compile."""


class Strictness(enum.Enum):
    OUTLINE = "constants, dtypes and shapes are ignored, and variables are bound as they are met"
    ANY_PRECISION = "floating dtypes are ignored"
    EXACT = "only casts that lose nothing are ignored"


class Match(NamedTuple):
    """The state of a search."""

    inputs: Mapping[Term, Sequence[Term]]
    """For each variable, the terms that it may stand for: a value, and its casts, copies and reshapes."""
    done: frozenset[tuple[Term, Term]] = frozenset()
    constants: tuple[tuple[Any, Any], ...] = ()
    """In an outline, each constant of the pattern with that of the graph."""
    differences: tuple[str, ...] = ()


class TermMatcher:
    def __init__(self, strictness: Strictness, method: str, names: Mapping[Term, str], allowed: int = 0) -> None:
        """`method` and the `names` of its variables are for messages. `allowed` is the number of differences."""
        self.strictness, self.method, self.names, self.allowed = strictness, method, names, allowed
        self.is_outline, self.is_exact = strictness is Strictness.OUTLINE, strictness is Strictness.EXACT
        self.steps = 0

    def match(self, ours: Term, theirs: Term, state: Match, may_widen: bool = True) -> Iterator[Match]:
        """With `may_widen`, the two may hold equal values in different dtypes."""
        self.steps += 1
        if self.steps > _MOST_STEPS:
            return
        our_chain, their_chain = ours.chain(), theirs.chain()
        core = our_chain[-1]
        if core.op != LEAF:
            for found in self._cores(core, their_chain[-1], state):
                yield from self._wrappers(our_chain, their_chain, found, may_widen)
            return
        known = state.inputs.get(core)
        common = [term for term in their_chain if known is None or term in known]
        if common and self.is_outline:
            yield state._replace(inputs={**state.inputs, core: common})
        elif common:
            yield from self._wrappers(our_chain, their_chain[: their_chain.index(common[0]) + 1], state, may_widen)
        else:
            yield from self._differing(state, f"{self.method} uses {self.names[core]}, and the code another tensor")

    def _differing(self, state: Match, difference: str) -> Iterator[Match]:
        if len(state.differences) < self.allowed:
            yield state._replace(differences=(*state.differences, difference))

    def _wrappers(self, ours: list[Term], theirs: list[Term], state: Match, may_widen: bool) -> Iterator[Match]:
        """Both chains end in equal values."""
        is_reshaped = not self.is_outline and any(term.op == "reshape" for term in ours[:-1] + theirs[:-1])
        if is_reshaped and not terms.same_sizes(ours[0].shape, theirs[0].shape):
            shapes = f"{list(ours[0].shape)} in {self.method}, and {list(theirs[0].shape)} in the code"
            yield from self._differing(state, f"{self._describe(ours[-1])} has the shape {shapes}")
        elif self.is_exact and (
            _roundings(ours) != _roundings(theirs) or not (may_widen or ours[0].dtype == theirs[0].dtype)
        ):
            casts = f"{_casts(ours)} in {self.method}, and {_casts(theirs)} in the code"
            yield from self._differing(state, f"{self._describe(ours[-1])} is {casts}")
        else:
            yield state

    def _describe(self, term: Term) -> str:
        return self.names.get(term) or f"the result of {term.op}"

    def _cores(self, ours: Term, theirs: Term, state: Match) -> Iterator[Match]:
        if (ours, theirs) in state.done:
            yield state
            return
        is_alike = ours.op == theirs.op and ours.names == theirs.names and len(ours.operands) == len(theirs.operands)
        for found in self._same_op(ours, theirs, state) if is_alike else ():
            yield found._replace(done=found.done | {(ours, theirs)})
        if not is_alike and len(state.differences) < self.allowed:
            yield from self._other_op(ours, theirs, state)

    def _same_op(self, ours: Term, theirs: Term, state: Match) -> Iterator[Match]:
        are_floats = ours.dtype in terms.FLOATS and theirs.dtype in terms.FLOATS
        states: Any = [state]
        if ours.dtype != theirs.dtype and not self.is_outline and (self.is_exact or not are_floats):
            dtypes = f"{_short(ours.dtype)} in {self.method}, and {_short(theirs.dtype)} in the code"
            states = self._differing(state, f"{ours.op} gives {dtypes}")
        for start in states:
            yield from self._in_order(ours, ours.operands, theirs.operands, start, ours.names)
            if ours.op in ("add", "mul") and ours.operands[0] is not ours.operands[1]:
                yield from self._in_order(ours, ours.operands, theirs.operands[::-1], start)
            # In float16, another grouping may overflow.
            if ours.op == "mul" and (theirs.dtype is not torch.float16 or not self.is_exact):
                factors = max(self._groupings(ours), key=len)
                for others in self._groupings(theirs) if len(factors) > 2 else ():
                    if len(others) == len(factors):
                        yield from self._any_order(ours, sorted(factors, key=_is_variable), others, start)

    def _other_op(self, ours: Term, theirs: Term, state: Match) -> Iterator[Match]:
        """One op is added, left out, or replaced by another."""
        own, other = list(dict.fromkeys(ours.children)), list(dict.fromkeys(theirs.children))
        options: list[tuple[str, list[Term], list[Term]]] = []
        if (first := _activation(ours)) and (second := _activation(theirs)):
            options.append((f"{self.method} calls {first}, and the code {second}", own[:1], other[:1]))
        if len(other) == 1:
            options.append((f"the code also applies {theirs.op} to the result of {ours.op}", [ours], other))
        if len(own) == len(other) > 0:
            options.append((f"{self.method} calls {ours.op}, and the code {theirs.op}", own, other))
        if len(own) == 1:
            options.append((f"{self.method} calls {ours.op}, which the code leaves out", own, [theirs]))
        for difference, left, right in options:
            for start in self._differing(state, difference):
                yield from self._in_order(ours, left, right, start)

    def _groupings(self, product: Term) -> list[tuple[Any, ...]]:
        """Each way to read a product as a list of factors, by opening some of the products inside it."""
        found, pending = [], [(product.operands, 0)]
        while pending:
            factors, start = pending.pop()
            found.append(factors)
            for at in range(start, len(factors)) if len(factors) < _MOST_FACTORS else ():
                if self._can_open(product, factors[at]):
                    pending.append(((*factors[:at], *factors[at].core.operands, *factors[at + 1 :]), at))
        return found

    def _can_open(self, product: Term, factor: object) -> bool:
        if not isinstance(factor, Term) or factor.core.op != "mul":
            return False
        chain = factor.chain()
        if self.is_outline:
            return True
        if any(term.op == "reshape" for term in chain):
            return False
        are_floats = not self.is_exact and product.dtype in terms.FLOATS and chain[-1].dtype in terms.FLOATS
        return are_floats or (chain[-1].dtype == product.dtype and not _roundings(chain))

    def _any_order(self, parent: Term, ours: Sequence[Any], theirs: Sequence[Any], state: Match) -> Iterator[Match]:
        if not ours:
            yield state
            return
        for at, other in enumerate(theirs):
            for found in self._operand(parent, ours[0], other, state, None):
                yield from self._any_order(parent, ours[1:], [*theirs[:at], *theirs[at + 1 :]], found)

    def _in_order(
        self, parent: Term, ours: Sequence[Any], theirs: Sequence[Any], state: Match, names: Sequence[str] = ()
    ) -> Iterator[Match]:
        if not ours:
            yield state
            return
        for found in self._operand(parent, ours[0], theirs[0], state, names[0] if names else None):
            yield from self._in_order(parent, ours[1:], theirs[1:], found, names[1:])

    def _operand(self, parent: Term, ours: Any, theirs: Any, state: Match, name: str | None) -> Iterator[Match]:
        if isinstance(ours, Term) and isinstance(theirs, Term):
            yield from self.match(ours, theirs, state, may_widen=parent.dtype in terms.FLOATS)
        elif terms.terms_in([ours, theirs]):
            if isinstance(ours, tuple) and isinstance(theirs, tuple) and len(ours) == len(theirs):
                yield from self._in_order(parent, ours, theirs, state)
        elif self.is_outline:
            yield state._replace(constants=(*state.constants, (ours, theirs)))
        elif same_constant(ours, theirs):
            yield state
        else:
            label = f"{name}=" if name else ""
            values = f"{label}{ours!r} in {self.method}, and {label}{theirs!r} in the code"
            yield from self._differing(state, f"{parent.op} takes {values}")


def same_constant(ours: Any, theirs: Any) -> bool:
    """Floats may differ by the rounding of Python's own arithmetic, as `1 / math.sqrt(n)` and `n ** -0.5` do."""
    if isinstance(ours, tuple) and isinstance(theirs, tuple):
        return len(ours) == len(theirs) and all(map(same_constant, ours, theirs))
    ours, theirs = fx_graphs.specialized(ours), fx_graphs.specialized(theirs)
    numbers = (int, float, *fx_graphs.SYMBOLIC)
    if not (isinstance(ours, numbers) and isinstance(theirs, numbers)):
        return type(ours) is type(theirs) and bool(ours == theirs)
    if isinstance(ours, float) and isinstance(theirs, float):
        return math.isclose(ours, theirs, rel_tol=1e-14)
    return tracing.surely(ours == theirs)


def _activation(term: Term) -> str | None:
    """Its name, if the term is an activation of its first operand. The normal form has written out `silu`."""
    if term.op == "mul":
        x, factor = term.operands
        return "silu" if isinstance(factor, Term) and factor.op == "sigmoid" and factor.operands[0] is x else None
    return term.op if term.op in _ACTIVATIONS else None


def _is_variable(factor: object) -> bool:
    return isinstance(factor, Term) and factor.core.op == LEAF


def _roundings(chain: Sequence[Term]) -> list[torch.dtype | None]:
    """The dtypes of the casts that may change a value."""
    found: list[Any] = [chain[-1].dtype]
    for term in chain[-2::-1]:
        if term.op == "cast" and torch.promote_types(found[-1], term.dtype) != term.dtype:  # type: ignore[arg-type]
            found.append(term.dtype)
    return found[1:]


def _casts(chain: Sequence[Term]) -> str:
    dtypes = [_short(term.dtype) for term in chain[-2::-1] if term.op == "cast"]
    return f"cast to {' and then '.join(dtypes)}" if dtypes else "not cast"


def _short(dtype: torch.dtype | None) -> str:
    return str(dtype).removeprefix("torch.")
