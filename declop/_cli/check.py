"""`declop check`: runs `declop.testing` on every op of some modules, and prints a table or JSON."""

from __future__ import annotations

import argparse
import contextlib
import json
import sys
import time
from collections.abc import Iterable, Sequence

from .._calls.calls import Calls
from .._explain.report import table
from .._fields import required_fields
from .._op import Op, operator_of
from ..testing import CHECKS, CheckError, Report
from ..testing._checking import Examination, selected
from ..testing._trial import Settings
from . import loading


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = "Test every promise that ops make, on their samples. The exit status is 1 if a check fails."
    parser.epilog = f"The checks are: {', '.join(CHECKS)}."
    parser.add_argument("targets", nargs="+", metavar="MODULE", help=loading.TARGET_HELP)
    for option, text in (("--only", "run just these checks"), ("--skip", "leave out these checks")):
        parser.add_argument(option, action="extend", type=lambda names: names.split(","), metavar="A,B", help=text)
    add_sample_arguments(parser)
    parser.add_argument("--nonfinite", action="store_true", help="also put NaN and infinity into the arguments")
    parser.add_argument("--backend", default=Settings().backend, help="that of torch.compile (default: %(default)s)")
    for option in ("--rtol", "--atol"):
        parser.add_argument(option, type=float, default=0.0, help="error to allow beyond rounding")
    parser.add_argument("--json", action="store_true", help="print a JSON list, with one record for each op")
    parser.add_argument("-q", "--quiet", action="store_true", help="show neither progress nor the reasons for skips")


def add_sample_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--calls", metavar="FILE", help="take as samples the calls that declop.record has saved")
    parser.add_argument("--device", help="where the samples are made (default: the CPU, and any accelerator)")


def recorded_ops(classes: Sequence[type[Op]], calls: Calls, path: str) -> list[type[Op]]:
    """Those of the ops that have recorded calls. Never none."""
    counts = calls.counts
    found = [cls for cls in classes if operator_of(cls).qualname in counts]
    others = ", ".join(operator_of(cls).qualname for cls in classes if cls not in found)
    if not found:
        held = f"It has calls of {', '.join(counts)}" if counts else "It has no calls at all"
        raise loading.CommandError(f"{path} has no calls of {others}. {held}.\nName other ops, or record these.")
    if others:
        print(f"Left out, since {path} has no calls of them: {others}.", file=sys.stderr)
    return found


def subjects(cls: type[Op]) -> Sequence[Op | type[Op]]:
    """Where a field has no default, the instances at the top of the class's module stand in for it."""
    values = vars(sys.modules[cls.__module__]).values() if cls.__module__ in sys.modules else ()
    instances = [value for value in values if type(value) is cls] if required_fields(cls) else []
    return list(dict.fromkeys(instances)) or [cls]


def examinations(
    targets: Iterable[str], settings: Settings | None = None, device: str | None = None, calls_path: str | None = None
) -> dict[str, Examination]:
    """One for each op of the targets, under a title that is unique."""
    classes = list(dict.fromkeys(cls for target in targets for cls in loading.load_ops(target)))
    calls = None
    if calls_path is not None:
        calls = Calls.load(calls_path)
        classes = recorded_ops(classes, calls, calls_path)
    names = [cls.__name__ for cls in classes]
    origins = [(cls.__module__, cls.__qualname__) for cls in classes]
    found = {}
    for cls, origin in zip(classes, origins):
        prefix = f"{cls.__module__}." if names.count(cls.__name__) > 1 else ""
        # One class statement in a function may have made several ops.
        suffix = f"[{operator_of(cls).qualname.replace('::', '.')}]" if origins.count(origin) > 1 else ""
        for subject in subjects(cls) if calls is None else [cls]:
            title = repr(subject) if isinstance(subject, Op) else cls.__qualname__
            found[prefix + title + suffix] = Examination(subject, None, settings, device, calls=calls)
    return found


def run(arguments: argparse.Namespace) -> int:
    names = selected(arguments.only, arguments.skip)
    settings = Settings(arguments.rtol, arguments.atol, arguments.backend, nonfinite=arguments.nonfinite, asked=names)
    found = examinations(arguments.targets, settings, arguments.device, arguments.calls)
    reports = {}
    for index, (title, examination) in enumerate(found.items(), 1):
        # What a kernel prints must not end up in the JSON.
        with contextlib.redirect_stdout(sys.stderr):
            progress = None if arguments.quiet else f"[{index}/{len(found)}] {title}"
            reports[title] = _examine(examination, names, progress)
    if arguments.json:
        print(json.dumps([report.as_dict() for report in reports.values()], indent=2))
    else:
        print(_text(reports, names, arguments.quiet))
    return int(any(report.failures for report in reports.values()))


def _examine(examination: Examination, names: Sequence[str], progress: str | None) -> Report:
    """Each name is shown before its check runs, so that a crash points at its cause."""

    def show(text: str, end: str = "") -> None:
        if progress is not None:
            print(text, end=end, file=sys.stderr, flush=True)

    show(f"{progress}:")
    start = time.perf_counter()
    try:
        report = examination.run_all(names, lambda name: show(f" {name}"))
    except CheckError as error:
        report = error.report
    examination.forget()
    show(f" ... {'FAILED' if report.failures else 'ok'} ({time.perf_counter() - start:.1f} s)", "\n")
    return report


def _cell(report: Report, name: str) -> str:
    if name in report.failed or "samples" in report.failed:
        return "FAIL" if name in report.failed else "?"
    passed = "ok*" if any(part.startswith(f"{name}: ") for part in report.skipped) else "ok"
    return passed if name in report.passed else "-"


def _text(reports: dict[str, Report], names: Sequence[str], quiet: bool) -> str:
    blocks = [str(failure) for report in reports.values() for failure in report.failures]
    skips: dict[str, list[str]] = {}
    for title, report in reports.items():
        for part, reason in report.skipped.items():
            if part.partition(":")[0] in names:
                skips.setdefault(reason, []).append(f"{title} [{part}]")
    if skips and not quiet:
        lines = [f"  {reason}\n    {', '.join(where)}" for reason, where in skips.items()]
        blocks.insert(0, "\n".join(["Skipped (-), or skipped in part (*):", *lines]))
    rows = [[title, *(_cell(report, name) for name in names)] for title, report in reports.items()]
    failed = sum(bool(report.failures) for report in reports.values())
    summary = f"{len(reports)} {'ops' if len(reports) > 1 else 'op'} checked, {failed} failed."
    return "\n\n".join([*blocks, "\n".join(table([["op", *names], *rows])), summary])
