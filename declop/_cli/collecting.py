"""`pytest --declop MODULE`: one test for each op and check."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from typing import Any

import pytest

from .._errors import DeclopError
from ..testing import CHECKS, CheckError
from ..testing._checking import Examination
from .check import examinations


class Collection:
    def __init__(self, targets: Sequence[str]) -> None:
        self.targets = list(dict.fromkeys(targets))

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if isinstance(collector, pytest.Session):
            report.result += [OneTarget.from_parent(collector, name=name, nodeid=name) for name in self.targets]
        return report


class OneTarget(pytest.Collector):
    def collect(self) -> Iterator[pytest.Collector]:
        try:
            found = examinations([self.name])
        except DeclopError as error:
            raise self.CollectError(f"--declop {self.name}: {error}") from error
        return (OneOp.from_parent(self, name=name, examination=examination) for name, examination in found.items())


class OneOp(pytest.Collector):
    def __init__(self, *, examination: Examination, **keywords: Any) -> None:
        super().__init__(**keywords)
        self.examination = examination

    def collect(self) -> Iterator[pytest.Item]:
        definition = self.examination.operator.definition
        has_samples = definition.samples is not None or not definition.parameters
        return (OneCheck.from_parent(self, name=name) for name in (CHECKS if has_samples else ["samples"]))

    def teardown(self) -> None:
        self.examination.forget()


class OneCheck(pytest.Item):
    parent: OneOp

    def runtest(self) -> None:
        report = self.parent.examination.run(self.name)
        if report.failures:
            raise CheckError(report)
        if not report.passed:
            raise pytest.skip.Exception(report.skipped[self.name], _use_item_location=True)
        if report.skipped:
            text = "\n".join(f"{part}: {reason}" for part, reason in report.skipped.items())
            self.add_report_section("call", "parts that were skipped", text)

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        return str(excinfo.value) if isinstance(excinfo.value, CheckError) else super().repr_failure(excinfo, style)

    def reportinfo(self) -> tuple[str, int, str]:
        place = self.parent.examination.operator.definition.place
        return place.file, place.line - 1, f"{self.parent.name}: {self.name}"
