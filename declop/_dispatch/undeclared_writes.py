"""Noticing that an op writes to an argument that is not marked `Mut`, as `x += 1` does.

Only the version counters are compared, in an op's first recorded calls and when `forward` gives its fake. So this sees
the writes of torch code, and costs nothing later. `testing.check` and DECLOP_DEBUG compare the values too.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from torch import Tensor

from .._errors import MissingRuleError
from .._lower.signature import Flat, pick
from .._torch import memory, tracing, transforms
from . import first_calls
from .operator import Operator


def _storage(tensor: Tensor) -> int | None:
    return memory.storage_identity(transforms.innermost(tensor))


def _read_only(operator: Operator, flat: Flat) -> list[tuple[str, Tensor]]:
    """A tensor in the same storage as a `Mut` one may share its counter, so it is left out."""
    signature = operator.signature
    if operator.python_call or operator.forward_op or operator.definition.identity.existing:
        return []  # The class could not mark the argument.
    written = set(map(_storage, pick(flat, signature.mutable)))
    found = ((each.parameter.name, tensor) for each in signature.arguments for tensor in pick(flat, each.slots))
    return [(name, tensor) for name, tensor in found if not written or _storage(tensor) not in written]


@contextlib.contextmanager
def watching(operator: Operator, flat: Flat) -> Iterator[None]:
    """Put this around a run of the op."""
    before = [(name, tensor, tracing.version_of(tensor)) for name, tensor in _read_only(operator, flat)]
    yield
    for name, tensor, version in before:
        if tracing.version_of(tensor) != version:
            state = first_calls.of(operator)
            state.written_argument = name
            problem = f"{operator.title} writes to its argument {name}, which is not marked Mut"
            danger = "Autograd and compilers take it to be unchanged"
            state.warn("write", operator.definition.forward.place, f"{problem}. {danger}.\n{_remedy(name)}.")


def _remedy(name: str) -> str:
    return f"Work on a copy, as `{name} = {name} + 1` does in place of `{name} += 1`, or annotate {name} with Mut[...]"


def error_for(operator: Operator, what: str) -> MissingRuleError | None:
    """Why a second run of `forward` has failed or given other results, if the op was seen to write like this."""
    name = first_calls.of(operator).written_argument
    if name is None:
        return None
    reason = f"it writes to its argument {name}, which is not marked Mut, so a second run of forward cannot repeat it"
    return operator.missing(what, reason, _remedy(name))
