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
    """One fault, on the first sample that shows it."""

    __module__ = "declop.testing"

    check: str
    method: str
    """As in `RMSNorm.cuda`."""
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
    """The outcome of checking one op."""

    __module__ = "declop.testing"

    op: str
    qualname: str
    passed: list[str] = attrs.Factory(list)
    """The checks that tested something, and found no fault."""
    skipped: dict[str, str] = attrs.Factory(dict)
    """The reason for each check that tested nothing, and, under `check: part`, for each part left out of another."""
    failures: list[Failure] = attrs.Factory(list)

    @property
    def failed(self) -> list[str]:
        return list(dict.fromkeys(failure.check for failure in self.failures))

    def __add__(self, other: Report) -> Report:
        passed, failures = self.passed + other.passed, self.failures + other.failures
        return Report(self.op, self.qualname, passed, self.skipped | other.skipped, failures)

    def as_dict(self) -> dict[str, object]:
        return attrs.asdict(self) | {"failed": self.failed}

    def __repr__(self) -> str:
        lines = [f"{self.op} ({self.qualname})"]
        outcomes = {"failed": self.failed, "passed": self.passed}
        lines += [f"  {word:8}{', '.join(names)}" for word, names in outcomes.items() if names]
        lines += [f"  skipped {name}: {reason}" for name, reason in self.skipped.items()]
        return "\n".join(lines)


class CheckError(DeclopError, AssertionError):
    """An op broke a promise. `failed` names the checks, and `report` holds the rest."""

    __module__ = "declop.testing"

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report, self.failed = report, report.failed

    def __str__(self) -> str:
        summary = f"{self.report.op} ({self.report.qualname}) fails: {', '.join(self.failed)}."
        return "\n\n".join([summary, *map(str, self.report.failures)])


class SamplesError(CheckError, ArgumentError):
    """There is nothing to check the op on. `failed` is `["samples"]`."""
