"""Which calls of an op are checked for mistakes that would otherwise give a wrong gradient in silence.

Most such mistakes are made on every call. So only an op's first recorded calls are checked, and these go through the
general rules. Later ones take the generated code and pay nothing. A call counts as a first one again when other tensors
require gradients than before, when it is given an `Opaque` object that the op has not met, or when a module that it
uses has been frozen, unfrozen, or put in another mode.

The checks themselves are in `kernel_checks` (the first run), in `_autograd/rerun_checks.py` (the second), and in
`_autograd/lost_numbers.py` (the only run of an op that runs once).
"""

from __future__ import annotations

import contextlib
import pickle
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence

from torch import Tensor, nn

from .._errors import Place, warn
from .._torch import tracing
from .._types.handles import Description
from .mentioned import Mentioned
from .operator import Operator

_CALLS = 2
_PATTERNS, _OBJECTS = 8, 64
"""So many patterns of `requires_grad`, and so many Opaque objects, get first calls of their own."""


class _ModuleFlags:
    """`training` of some modules, and `requires_grad` of their parameters. It keeps none of them alive."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        parameters = {id(each): each for module in modules for each in nn.Module.parameters(module, recurse=False)}
        self._flags: list[tuple[Callable[[], object], str]] = [(weakref.ref(each), "training") for each in modules]
        self._flags += [(weakref.ref(each), "requires_grad") for each in parameters.values()]
        self._seen: list[list[object]] = []
        self.are_new()

    def are_new(self) -> bool:
        flags: list[object] = [getattr(owner(), name, None) for owner, name in self._flags]
        if flags in self._seen or len(self._seen) >= _PATTERNS:
            return False
        self._seen.append(flags)
        return True


def _flags_in(mentioned: Mentioned) -> _ModuleFlags | None:
    """None unless some module has parameters or buffers, since nothing else could be lost or updated twice."""
    try:
        modules = mentioned.modules()
        return _ModuleFlags(modules) if modules and mentioned.tensors() else None
    except Exception:  # A module may be half built, or a proxy.
        return None


def is_checked(occasion: int) -> bool:
    """True for the first four occasions, and then for the 8th, the 16th and so on."""
    return occasion <= 4 or occasion.bit_count() == 1


class FirstCalls:
    def __init__(self, operator: Operator) -> None:
        definition = operator.definition
        functions = [definition.forward.function, *(kernel.method.function for kernel in operator.kernels)]
        mentioned = Mentioned(operator.cls, functions)
        self._cls, self._is_random = operator.cls, definition.is_random
        self._mentioned_flags = _flags_in(mentioned) if operator.python_call is None else None
        self.may_hold_parameters = operator.python_call is None and (
            definition.takes_opaque
            or not definition.options.recompute
            or bool(self._mentioned_flags or mentioned.parameters() or mentioned.with_tangents())
        )
        """A call may use a tensor that requires a gradient although none of its arguments does."""
        self.remaining = _CALLS
        self.is_endless = not definition.is_random and mentioned.has_generator()
        """A generator may be used on some calls only, as by dropout in training, so every rerun is compared."""
        self._generators = mentioned.generators() if self.is_endless else {}
        self.draws_matter = False
        """When it was last tried, the results depended on what one of those generators gave."""
        self.checks_kernel = False
        """The next run of a kernel on real tensors goes through `kernel_checks`."""
        self.written_argument: str | None = None
        """One that the op was seen to write to, although it is not marked `Mut`."""
        self.listeners: list[Callable[[], None]] = []
        """Called when calls start or stop being checked."""
        self._patterns: set[Hashable] = set()
        self._objects: dict[int, _ModuleFlags | None] = {}
        self._objects_met = 0
        self._descriptions: set[object] = set()
        self._single_runs: list[Hashable] = []
        self._warned: set[str] = set()
        self._occasions = 0

    def is_due(self) -> bool:
        return self.remaining > 0

    def is_next_check(self, is_cheap: bool = True) -> bool:
        """For a check that is made on the first four occasions, and then on the 8th, the 16th and so on.

        One that is not cheap, since it waits for an accelerator, is made only as often as the others of first calls.
        """
        self._occasions += 1
        return is_checked(self._occasions) if is_cheap else self._occasions <= _CALLS

    def keep_comparing(self) -> None:
        if not self.is_endless:
            self.is_endless = True
            self._notify()

    def meet_generators(self, mentioned: Mentioned) -> None:
        if not self._is_random and mentioned.has_generator():
            if len(self._generators) < _OBJECTS:
                self._generators.update(mentioned.generators())
            self.keep_comparing()

    def generator_states(self) -> bytes:
        return pickle.dumps([get() for get in list(self._generators.values())])

    def is_first_single_run(self, tensors: Sequence[Tensor]) -> bool:
        """Count a call whose `forward` runs once, under autograd, and tell whether it is to be checked."""
        pattern = tuple([tensor.requires_grad for tensor in tensors])
        if not self._is_single_run_due(pattern) or tracing.has_no_data(tensors):
            return False
        self._single_runs.append(pattern)
        return True

    def count_unchecked_single_run(self, tensors: Sequence[Tensor]) -> bool:
        """For a shortcut. False, with nothing counted, if the call is to be checked and so needs the general rules."""
        pattern = tuple([tensor.requires_grad for tensor in tensors])
        if self._is_single_run_due(pattern) or is_checked(self._occasions + 1):
            return False
        self._occasions += 1
        return True

    def _is_single_run_due(self, pattern: Hashable) -> bool:
        runs = self._single_runs
        return len(runs) < _CALLS or (pattern not in runs and len(runs) < _PATTERNS)

    def count(self) -> None:
        self._set_remaining(self.remaining - 1)

    def take_back_count(self, remaining: int) -> None:
        """For a call that is about to be recorded again, given what `remaining` was before it."""
        self._set_remaining(max(self.remaining, remaining))

    def _set_remaining(self, count: int) -> None:
        was_due, self.remaining = self.is_due(), count
        if was_due != self.is_due():
            self._notify()

    def _notify(self) -> None:
        for listener in self.listeners:
            listener()

    def meet_tensors(self, tensors: Iterable[Tensor]) -> None:
        pattern = tuple([tensor.requires_grad for tensor in tensors])
        if pattern not in self._patterns and len(self._patterns) < _PATTERNS:
            self._patterns.add(pattern)
            self._set_remaining(max(self.remaining, 1))

    def meet_objects(self, *objects: object) -> bool:
        """Whether the call is to be checked."""
        for value in objects:
            if isinstance(value, Description):
                if len(self._descriptions) < _OBJECTS and (key := value.key()) not in self._descriptions:
                    self._descriptions.add(key)
                    self._set_remaining(max(self.remaining, 1))
            elif id(value) in self._objects:
                flags = self._objects[id(value)]
                if flags is not None and flags.are_new():
                    self._set_remaining(max(self.remaining, 1))
            elif self._objects_met < _OBJECTS:
                self._objects_met += 1
                with contextlib.suppress(TypeError):  # another object may get the same id later
                    weakref.finalize(value, self._objects.pop, id(value), None)
                self._objects[id(value)] = _flags_in(Mentioned(self._cls, [value]))
                self._set_remaining(max(self.remaining, 1))
        if self._mentioned_flags is not None and self._mentioned_flags.are_new():
            self._set_remaining(max(self.remaining, 1))
        return self.remaining > 0

    def warn(self, cause: str, place: Place, message: str) -> None:
        """Once for each op and cause."""
        if cause not in self._warned:
            self._warned.add(cause)
            warn(place, message)


def of(operator: Operator) -> FirstCalls:
    return operator.kept(FirstCalls)


def compares_reruns(operator: Operator, is_first_call: bool = False) -> bool:
    """Whether a call keeps some of its outputs, to compare a second run of `forward` with them."""
    definition = operator.definition
    may_rerun = definition.has_body and not (definition.backward or definition.is_random or definition.options.effects)
    return may_rerun and not definition.backward_kernels and (is_first_call or of(operator).is_endless)
