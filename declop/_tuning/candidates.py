"""The kernels that could serve one recorded call, forward and backward: which are right, and how to time each."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

from .._dispatch import forcing, kernels
from .._dispatch.operator import Operator
from .._lower.signature import Flat, tensors_in
from .._torch import guards
from ..testing import _timing
from ..testing._errors import first_line
from ..testing._trial import Settings, Trial
from ..testing._verification import Verifier


class CannotTune(Exception):
    """Its message says why a call is left to the priorities."""


class _BackwardProbe:
    """A stand-in for a tuning. It notes the calls of backward ops that it is asked about."""

    def __init__(self) -> None:
        self.asked: dict[Operator, Flat] = {}
        self.answer: str | None = None

    def chooser(self, operator: Operator) -> forcing.Chooser | None:
        return functools.partial(self._choose, operator) if operator.forward_op else None

    def _choose(self, operator: Operator, *flat: object) -> str | None:
        self.asked[operator] = list(flat)
        return self.answer

    @contextlib.contextmanager
    def answering(self, answer: str | None) -> Iterator[None]:
        self.answer = answer
        try:
            with forcing.Tuned(self):
                yield
        finally:
            self.asked.clear()


_probe = _BackwardProbe()  # An op remembers each table that it has met, so there is only one.


class Candidates:
    """A dict of faults has each kernel that takes the call, the default first. None says that a kernel is right."""

    def __init__(self, operator: Operator, flat: Flat, settings: Settings, has_backward: bool) -> None:
        self.operator, self.trial = operator, Trial(operator, operator.instance(flat), flat, settings)
        self.verifier = Verifier(self.trial)
        given = dict(zip(self.trial.inputs, tensors_in(flat)))
        wanted = [name for name in self.trial.differentiable if given[name].requires_grad]
        # In compiled code, intermediate values have gradients although they do not require any.
        self.requiring_grad = (wanted or self.trial.differentiable) if has_backward else []
        self.declined: dict[str, str] = {}
        """For the kernels whose `when` or declarations do not hold, the reason."""

    def forward_faults(self) -> dict[str, str | None]:
        trial, verifier = self.trial, self.verifier
        if not all(map(guards.is_plain, trial.inputs.values())) or any(impl.method is None for impl in trial.impls):
            raise CannotTune("it is served by a kernel that was registered through torch.library")
        self._note_declined(self.operator, trial.flat_of(trial.copied(trial.inputs)))
        # For an existing op, what runs in place of the class's kernels is its own kernel, and not forward.
        impls = [impl for impl in trial.impls if impl.name != "forward" or not trial.definition.identity.existing]
        if len(impls) < 2:
            return dict.fromkeys(impl.name for impl in impls)
        if doubt := verifier.doubt():
            raise CannotTune(f"its kernels cannot be verified: {doubt}")
        return {impl.name: verifier.kernel_fault(impl) for impl in impls}

    def backward_call(self) -> Flat | None:
        """The call of the op `<name>_backward` that follows this one, if there is any."""
        backward_op = self.operator.backward_op
        if backward_op is None or not (self.requiring_grad and kernels.candidates(backward_op, self.trial.backend)[1:]):
            return None
        with _probe.answering(None):
            with contextlib.suppress(Exception):  # What the default raises is found later.
                _timing.backward_work(self.trial, self.trial.op, self.requiring_grad)()()
            return _probe.asked.get(backward_op)

    def backward_faults(self, flat: Flat, kernel: str) -> dict[str, str | None]:
        """`flat` is the `backward_call`, and `kernel` a forward kernel that is right."""
        backward_op, trial = self.operator.backward_op, self.trial
        assert backward_op is not None
        self._note_declined(backward_op, flat)
        accepted = kernels.accepting(backward_op, kernels.candidates(backward_op, trial.backend), flat)
        names = [each.method.name for each in accepted]
        if len(names) < 2:
            return dict.fromkeys(names)
        return {name: self.verifier.gradient_fault(kernel, name, self._forcing(kernel, name)) for name in names}

    def _note_declined(self, operator: Operator, flat: Flat) -> None:
        for kernel in kernels.candidates(operator, self.trial.backend):
            if reason := kernels.refusal(operator, kernel, flat):
                self.declined[kernel.method.name] = reason

    @contextlib.contextmanager
    def _forcing(self, kernel: str, backward_kernel: str | None = None) -> Iterator[None]:
        with contextlib.ExitStack() as blocks:
            blocks.enter_context(forcing.use(self.operator, kernel))
            if backward_kernel == "forward":  # `use` would take that name for the forward kernel.
                blocks.enter_context(_probe.answering(backward_kernel))
            elif backward_kernel is not None:
                blocks.enter_context(forcing.use(self.operator, backward_kernel))
            yield

    def forward_timer(self, kernel: str) -> Callable[[], float]:
        # Only through `needs` does the work of a kernel depend on who wants a gradient.
        requiring_grad = self.requiring_grad if self.operator.signature.needs is not None else ()
        return functools.partial(self._time, [kernel], _timing.forward_work(self.trial, self.trial.op, requiring_grad))

    def backward_timer(self, kernel: str, backward_kernel: str) -> Callable[[], float]:
        prepare = _timing.backward_work(self.trial, self.trial.op, self.requiring_grad)
        return functools.partial(self._time, [kernel, backward_kernel], prepare)

    def _time(self, names: Sequence[str], prepare: _timing.Prepare) -> float:
        """The first call in a block is slower, as it works out what the block asks for."""
        with self._forcing(*names):
            try:
                return min(_timing.time_once(self.trial, prepare) for _ in range(3))
            except Exception as error:
                raise CannotTune(f"{names[-1]} raised as it was timed: {first_line(error)}") from error
