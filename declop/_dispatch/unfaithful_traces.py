"""Code whose trace may compute something other than the code itself does.

A trace holds the torch ops of one run on fake tensors. What else the code does is missing from it, and what else the
code reads is frozen into it. The signs of that are looked for in the bytecode of the author's functions that ran. A
false alarm costs only fusion, since the backward pass then runs eagerly inside one opaque op.
"""

from __future__ import annotations

import dis
import functools
import itertools
import types
from collections.abc import Iterator, Sequence

from .reached_state import ReachedState, instructions, names_in

_GENERATORS = {"Generator", "generator", "manual_seed", "manual_seed_all", "fork_rng", "set_rng_state"}
_GENERATORS |= {"default_rng", "RandomState", "Random", "SystemRandom"}
_ALL_ATTRIBUTES = {"vars", "__dict__", "asdict", "astuple"}
_NUMBERS = {"int", "float", "bool", "Number", "Integral", "Real", "SymInt", "SymFloat", "SymBool"}
_MATCHES_EXCEPTION = ("CHECK_EXC_MATCH", "CHECK_EG_MATCH", "JUMP_IF_NOT_EXC_MATCH")

Steps = Sequence[dis.Instruction]


def why_wrong(state: ReachedState) -> str | None:
    """What a graph is certain not to repeat."""
    if any(_GENERATORS & _mentioned(code) for code in state.recorded.values()):
        return "it seeds or chooses a random number generator"
    if state.has_replaced_tensor():
        return "it keeps a tensor from one call to the next"
    return None


def why_doubtful(state: ReachedState, is_symbolic: bool) -> str | None:
    """What a graph may not repeat. With `is_symbolic`, the code may have met a `SymInt` in place of an int."""
    if state.has_stored():
        return "it changes state that outlives the call"
    if state.has_unguarded_value:
        return "it reaches a NumPy array or a context variable"
    return next(filter(None, (_doubt_in(code, is_symbolic) for code in state.recorded.values())), None)


def _mentioned(code: types.CodeType) -> set[str]:
    return names_in(code).loaded | names_in(code).attributes


@functools.lru_cache(maxsize=4096)
def _doubt_in(code: types.CodeType, is_symbolic: bool) -> str | None:
    steps, names = instructions(code), _mentioned(code)
    if "suppress" in names or _has_except(steps):
        return "it catches exceptions, and fake tensors raise other ones"
    if any(after.opname not in ("LOAD_ATTR", "LOAD_METHOD") for _, after in _calls_of({"type"}, steps)):
        return "it tests an exact type, and a fake tensor has another"
    tests_class = "isinstance" in names or any(step.opname == "MATCH_CLASS" for step in steps)
    if is_symbolic and tests_class and names & _NUMBERS:
        return "it tests the type of a number that may be symbolic"
    lookups = _calls_of({"getattr", "hasattr"}, steps)
    if names & _ALL_ATTRIBUTES or not all(_has_literal_name(arguments) for arguments, _ in lookups):
        return "it reads attributes that its code does not name"
    return None


def _has_except(steps: Steps) -> bool:
    """A bare `except` starts by dropping the exception, which the handlers of `with` and `finally` do not."""
    starts = {step.argval for step in steps if step.opname == "SETUP_FINALLY"}  # Python 3.10
    starts |= {after.offset for step, after in itertools.pairwise(steps) if step.opname == "PUSH_EXC_INFO"}
    return any(
        step.opname in _MATCHES_EXCEPTION or (step.opname == "POP_TOP" and step.offset in starts) for step in steps
    )


def _calls_of(builtins: set[str], steps: Steps) -> Iterator[tuple[Steps, dis.Instruction]]:
    """For each use of these names, the instructions up to the next call, and the one after that call."""
    calls = [index for index, step in enumerate(steps) if step.opname.startswith("CALL")]
    for start, step in enumerate(steps):
        if step.opname == "LOAD_GLOBAL" and step.argval in builtins:
            end = next((index for index in calls if index > start), len(steps) - 2)
            yield steps[start + 1 : end], steps[end + 1]


def _has_literal_name(arguments: Steps) -> bool:
    """Whether the arguments of `getattr` are only loaded, and the second is a string in the code."""
    loads = [step for step in arguments if step.opname not in ("LOAD_ATTR", "PRECALL", "PUSH_NULL")]
    return all(step.opname.startswith("LOAD_") for step in loads) and len(loads) > 1 and loads[1].opname == "LOAD_CONST"
