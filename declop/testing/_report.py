"""The findings that a check yields for one sample, and the report that the user gets for one op."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Iterator
from typing import TypeAlias

import attrs

from .._errors import ArgumentError, DeclopError


@attrs.frozen
class Passed:
    part: str = ""
    """The kernel, order or layout that was checked, where a check has several."""


@attrs.frozen
class Skipped:
    reason: str
    part: str = ""
    unless_covered: bool = False
    """The report leaves it out if another sample reaches this part."""


@attrs.frozen
class Failed:
    method: str
    problem: str
    cause: str


Finding: TypeAlias = Passed | Skipped | Failed


def until_failed(findings: Iterable[Finding]) -> Iterator[Finding]:
    for finding in findings:
        yield finding
        if isinstance(finding, Failed):
            return


@attrs.frozen
class Failure:
    """One fault, on the first sample that shows it.

    >>> import declop, torch
    >>> class Double(declop.Op):
    ...     def forward(self, x: torch.Tensor) -> torch.Tensor:
    ...         return x * 2
    ...     def cpu(self, x):
    ...         return x + 1
    >>> try:
    ...     declop.testing.check(Double, torch.zeros(2), only="kernels")
    ... except declop.testing.CheckError as error:
    ...     failure: declop.testing.Failure = error.report.failures[0]
    >>> failure.check, failure.method
    ('kernels', 'Double.cpu')

    Attributes:
        check: The name of the check that found it.
        method: The method at fault, as in `RMSNorm.cuda`.
        place: The file and line of that method.
        sample: The arguments, in short.
        problem: What was found.
        cause: Its likely cause.
        reproduce: A call of `check` that shows it again.
    """

    __module__ = "declop.testing"

    check: str
    method: str
    place: str
    sample: str
    problem: str
    cause: str
    reproduce: str

    def __str__(self) -> str:
        rows = {"sample": self.sample, "found": self.problem, "likely cause": self.cause, "reproduce": self.reproduce}
        lines = [f"  {key + ':':14}{textwrap.indent(text, ' ' * 16).lstrip()}" for key, text in rows.items() if text]
        return "\n".join([f"[{self.check}] {self.method} ({self.place})", *lines])


@attrs.frozen(repr=False)
class Report:
    """The outcome of checking one op.

    >>> import declop, torch
    >>> class Double(declop.Op):
    ...     def forward(self, x: torch.Tensor) -> torch.Tensor:
    ...         return x * 2
    ...     def cpu(self, x):
    ...         return x + x
    >>> report: declop.testing.Report = declop.testing.check(Double, torch.ones(2), only="kernels")
    >>> report.op, report.passed, report.failed
    ('Double', ['kernels'], [])

    Attributes:
        op: The name of the class.
        qualname: The name of the op in the dispatcher.
        passed: The checks that tested something, and found no fault.
        skipped: The reason for each check that tested nothing, and, under `check: part`, for each part left out.
        failures: The faults that were found.
    """

    __module__ = "declop.testing"

    op: str
    qualname: str
    passed: list[str] = attrs.Factory(list)
    skipped: dict[str, str] = attrs.Factory(dict)
    failures: list[Failure] = attrs.Factory(list)

    @property
    def failed(self) -> list[str]:
        """The checks that found a fault."""
        return list(dict.fromkeys(failure.check for failure in self.failures))

    def __add__(self, other: Report) -> Report:
        passed, failures = self.passed + other.passed, self.failures + other.failures
        return Report(self.op, self.qualname, passed, self.skipped | other.skipped, failures)

    def as_dict(self) -> dict[str, object]:
        """The same in plain lists and dicts, which `json` can write."""
        return attrs.asdict(self) | {"failed": self.failed}

    def __repr__(self) -> str:
        lines = [f"{self.op} ({self.qualname})"]
        outcomes = {"failed": self.failed, "passed": self.passed}
        lines += [f"  {word:8}{', '.join(names)}" for word, names in outcomes.items() if names]
        lines += [f"  skipped {name}: {reason}" for name, reason in self.skipped.items()]
        return "\n".join(lines)


class CheckError(DeclopError, AssertionError):
    """An op broke a promise. `failed` names the checks, and `report` holds the rest.

    >>> import declop, torch
    >>> class Double(declop.Op):
    ...     def forward(self, x: torch.Tensor) -> torch.Tensor:
    ...         return x * 2
    ...     def cpu(self, x):
    ...         return x + 1
    >>> try:
    ...     declop.testing.check(Double, torch.zeros(2), only="kernels")
    ... except declop.testing.CheckError as error:
    ...     print(error.failed)
    ['kernels']

    Args:
        report: The outcome of all the checks that ran.
    """

    __module__ = "declop.testing"

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report, self.failed = report, report.failed

    def __str__(self) -> str:
        summary = f"{self.report.op} ({self.report.qualname}) fails: {', '.join(self.failed)}."
        return "\n\n".join([summary, *map(str, self.report.failures)])


class SamplesError(CheckError, ArgumentError):
    """There is nothing to check the op on. `failed` is `["samples"]`."""
