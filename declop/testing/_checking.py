"""`check`: it runs the checks over the samples of one op, and merges their findings into one report."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import attrs
import torch

from .._calls.calls import Calls
from .._dispatch import synchronization
from .._errors import ArgumentError, ContractError, place_of, suggest
from .._functions import info
from .._op import Op, operator_of
from .._types.kind import describe
from . import _checks, _recorded, _samples
from ._checks.values import STALE
from ._errors import raised
from ._report import CheckError, Failed, Failure, Finding, Passed, Report, SamplesError, Skipped
from ._samples import Sample
from ._state import isolated
from ._trial import Settings, Trial

CHECKS: tuple[str, ...] = tuple(_checks.load())
"""The names of the checks, in the order in which they run.

>>> from declop.testing import CHECKS
>>> "kernels" in CHECKS
True
"""

_UNSET: Any = object()


def selected(only: str | Iterable[str] | None = None, skip: str | Iterable[str] | None = None) -> list[str]:
    wanted, unwanted = ([names] if isinstance(names, str) else list(names or ()) for names in (only, skip))
    known = ", ".join(CHECKS)
    for name in (*wanted, *unwanted):
        if name not in CHECKS:
            raise ArgumentError(f"There is no check {name!r}. The checks are: {known}.{suggest(name, CHECKS)}")
    return [name for name in CHECKS if (only is None or name in wanted) and name not in unwanted]


class Examination:
    """The checks of one op. They can be run one at a time, and share what they find."""

    def __init__(
        self,
        subject: Op | type[Op],
        given: Sample | None = None,
        settings: Settings | None = None,
        device: torch.device | str | None = None,
        index: int | None = None,
        calls: Calls | None = None,
    ) -> None:
        self.subject, self.given, self.settings, self.index = subject, given, settings or Settings(), index
        self.operator, self.calls = operator_of(subject), calls
        if calls is not None and not isinstance(calls, Calls):
            remedy = "Pass what declop.record() gives, or declop.Calls.load(path)"
            raise ArgumentError(f"calls must be a declop.Calls, but is {describe(calls)}. {remedy}.")
        if calls is not None and given is not None:
            raise ArgumentError(f"check({self.operator.title}) takes arguments or calls=, but was given both.")
        try:
            self.device = None if device is None else torch.device(device)
        except RuntimeError as error:
            raise ArgumentError(f"{device!r} is not a device. {error}") from None
        info(subject)  # refuses a class that has been replaced

    @functools.cached_property
    def trials(self) -> dict[int, Trial]:
        subject, operator = self.subject, self.operator
        if self.given is not None:
            samples = [self.given]
        elif self.calls is not None:
            samples = self.calls.samples(operator.cls, self.device)
            if not samples:
                raise self._no_samples("no call of it was recorded", "Record code that calls it, or leave out calls=")
        else:
            devices = _samples.devices_here() if self.device is None else [self.device]
            try:
                with isolated(devices):
                    samples = list(_samples.declared(subject, operator, devices))
            except Exception as error:
                raise self._no_samples(f"samples {raised(error)}", "Correct samples") from error
        if not samples:
            otherwise = "yield tuples of them from a method `samples(self, device)`"
            remedy = f"Pass arguments, as in check({operator.title}, x), or {otherwise}"
            raise self._no_samples("there are no samples", remedy)
        if self.index is not None and not 0 <= self.index < len(samples):
            raise ArgumentError(f"sample={self.index}, but {operator.title} has {len(samples)}, counted from 0.")
        indices = range(len(samples)) if self.index is None else [self.index]
        return {index: self._trial(index, samples[index]) for index in indices}

    def _trial(self, index: int, sample: Sample) -> Trial:
        rtol, atol = max(sample.rtol, self.settings.rtol), max(sample.atol, self.settings.atol)
        settings = attrs.evolve(self.settings, rtol=rtol, atol=atol)
        which = "the sample given" if self.given else f"sample {index}"
        try:
            with isolated(()):
                trial = Trial(self.operator, *_samples.bind(self.subject, self.operator, sample), settings)
        except (TypeError, ValueError) as error:
            remedy = "Give the arguments of forward"
            if self.given and len(sample.args) == 1 and type(sample.args[0]) in (tuple, list):  # as gradcheck wants
                remedy += f" one by one, as in check({self.operator.title}, *args)"
            raise self._no_samples(f"{which} does not fit: {error}", remedy) from error
        if any(tensor.is_meta for tensor in trial.inputs.values()):
            raise self._no_samples(f"{which} has a meta tensor, which holds no values", "Use a real device")
        with isolated(trial.devices, trial.generators):
            errors = [error for error in map(trial.error_from, trial.impls) if error is not None]
        # Where some kernel takes the sample, or the fault is in what it returns, the checks can say more.
        if errors and len(errors) == len(trial.impls) and not isinstance(errors[-1], ContractError):
            problem = f"no kernel takes {which}, {trial}: {trial.reference.name} {raised(errors[-1])}"
            raise self._no_samples(problem, "Correct the sample, or that method") from errors[-1]
        return trial

    def _no_samples(self, problem: str, remedy: str) -> SamplesError:
        operator = self.operator
        place = str(operator.definition.place)
        failure = Failure("samples", operator.title, place, "", f"{problem}\n{remedy}.", "", "")
        return SamplesError(Report(operator.title, operator.qualname, failures=[failure]))

    def run(self, name: str) -> Report:
        failures: dict[str, Failure] = {}
        passed: set[str] = set()
        skipped: list[Skipped] = []
        for index, trial in self.trials.items():
            with isolated(trial.devices, trial.generators), synchronization.always_reading():
                unserved = Skipped(f"no kernel takes a sample on {trial.backend}, and forward has no body")
                findings = self._findings(trial, name) if trial.impls else [unserved]
            for finding in findings:
                if isinstance(finding, Failed):
                    failures.setdefault(finding.method, self._failure(name, index, finding))
                elif isinstance(finding, Passed):
                    passed.add(finding.part)
                else:
                    skipped.append(finding)
        left = [skip for skip in skipped if not (skip.unless_covered and skip.part in passed | failures.keys())]
        reasons = _reasons(name, left, is_whole=not (passed or failures))
        names = [name] if passed and not failures else []
        return Report(self.operator.title, self.operator.qualname, names, reasons, list(failures.values()))

    def _findings(self, trial: Trial, name: str) -> list[Finding]:
        if self.calls is None:
            return trial.findings(_checks.load()[name])
        return _recorded.findings(trial, name, list(self.trials.values()))

    def run_all(self, names: Sequence[str], announce: Callable[[str], None] = lambda name: None) -> Report:
        report = Report(self.operator.title, self.operator.qualname)
        for name in names:
            announce(name)
            report += self.run(name)
        left_out = {name: "not asked for" for name in CHECKS if name not in names}
        # A kernel that caches by address fails any check in which the allocator happens to use an address again.
        stale = {failure.method for failure in report.failures if failure.cause == STALE}
        failures = [failure for failure in report.failures if failure.method not in stale or failure.cause == STALE]
        left_out |= dict.fromkeys(report.failed, "a kernel fails the check values")
        for name in {failure.check for failure in failures}:
            del left_out[name]
        return attrs.evolve(report, skipped=report.skipped | left_out, failures=failures)

    def forget(self) -> None:
        """Let go of the samples' memory."""
        vars(self).pop("trials", None)

    def _failure(self, name: str, index: int, finding: Failed) -> Failure:
        operator, trial = self.operator, self.trials[index]
        functions = {kernel.method.name: kernel.method.function for kernel in operator.kernels}
        function = functions.get(finding.method) or getattr(operator.cls, finding.method or "-", None)
        place = operator.definition.place if function is None else place_of(function)
        method = finding.method if "::" in finding.method else f"{operator.title}.{finding.method}".rstrip(".")
        if self.given is not None:
            words = [repr(trial.op), "*args"] if self.given.args else [repr(trial.op)]
            words += [f"{key}=..." for key in self.given.kwargs if not hasattr(trial.op, key)]
        else:
            words = [repr(self.subject) if isinstance(self.subject, Op) else operator.title, f"sample={index}"]
            if self.calls is not None:
                words.append("calls=calls")
            if self.device is not None:
                words.append(f"device={str(self.device)!r}")
        if self.settings.nonfinite:
            words.append("nonfinite=True")
        if self.settings.backend != Settings().backend:
            words.append(f"backend={self.settings.backend!r}")
        sample = str(trial) if self.given else f"{index}: {trial}"
        reproduce = f"declop.testing.check({', '.join(words)}, only={name!r})"
        return Failure(name, method, str(place), sample, finding.problem, finding.cause, reproduce)


def _reasons(name: str, skipped: Sequence[Skipped], is_whole: bool) -> dict[str, str]:
    parts: dict[str, str] = {}
    for skip in skipped:
        parts.setdefault(skip.part, skip.reason)
    if is_whole:
        joined = "; ".join(f"{part}: {reason}".removeprefix(": ") for part, reason in parts.items())
        return {name: joined or "the samples give it nothing to test"}
    return {f"{name}: {part or 'some samples'}": reason for part, reason in parts.items()}


def check(
    op: Op | type[Op],
    /,
    *args: object,
    only: str | Iterable[str] | None = _UNSET,
    skip: str | Iterable[str] | None = _UNSET,
    rtol: float = _UNSET,
    atol: float = _UNSET,
    device: torch.device | str | None = _UNSET,
    sample: int | None = _UNSET,
    backend: str | Callable[..., object] = _UNSET,
    calls: Calls | None = _UNSET,
    nonfinite: bool = _UNSET,
    **kwargs: object,
) -> Report:
    """Test every promise of an op, on these arguments or else on its `samples`. Raises `CheckError` if one is broken.

    >>> import declop, torch
    >>> class Double(declop.Op):
    ...     def forward(self, x: torch.Tensor) -> torch.Tensor:
    ...         return x * 2
    ...     def cpu(self, x):
    ...         return x + x
    >>> declop.testing.check(Double, torch.randn(3), only=["kernels", "mutation"]).passed
    ['kernels', 'mutation']

    Args:
        op: the class of an op, or an instance.
        args: the positional arguments of one call, or a `Sample`.
        only, skip: names from `CHECKS`.
        rtol, atol: error to allow beyond rounding, for a kernel that approximates on purpose.
        device: where `samples` is run. By default on the CPU, and on the accelerator if there is one.
        sample: the index of the one sample to use.
        backend: that of `torch.compile`; "aot_eager" by default.
        calls: what `declop.record()` has recorded. The calls of this op take the place of its `samples`.
        nonfinite: whether the check `values` also puts NaN and infinity into the arguments.
        kwargs: keyword arguments of `forward`, and fields. If one of those has the name of an option, it wins.
    """
    __tracebackhide__ = True
    definition = operator_of(op).definition
    options: dict[str, Any] = {"only": only, "skip": skip, "device": device, "sample": sample}
    options |= {"rtol": rtol, "atol": atol, "backend": backend, "calls": calls, "nonfinite": nonfinite}
    options = {name: value for name, value in options.items() if value is not _UNSET}
    for parameter in definition.parameters + definition.fields:
        if parameter.name in options and (args or kwargs or parameter in definition.fields):
            kwargs[parameter.name] = options.pop(parameter.name)
    names = selected(options.pop("only", None), options.pop("skip", None))
    where, index, recorded = (options.pop(name, None) for name in ("device", "sample", "calls"))
    fields = {field.name for field in definition.fields}
    if not args and kwargs and kwargs.keys() <= fields:
        op, kwargs = _samples.with_fields(op, kwargs), {}
    given = Sample(*args, **kwargs) if args or kwargs else None
    if len(args) == 1 and isinstance(args[0], Sample) and not kwargs:
        given = args[0]
    report = Examination(op, given, Settings(**options, asked=names), where, index, recorded).run_all(names)
    if report.failures:
        raise CheckError(report)
    return report
