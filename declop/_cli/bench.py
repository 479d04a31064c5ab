"""`declop bench`: times the kernels of ops, and prints a table or JSON."""

from __future__ import annotations

import argparse
import contextlib
import json
import sys

import attrs

from .._calls.calls import Calls, calls_of
from .._explain.report import table
from ..testing._checking import Examination
from ..testing._timing import Timing, duration, resized, timings
from ..testing._trial import Settings, Trial
from . import loading
from .check import add_sample_arguments, examinations


def _size(text: str) -> tuple[int, int]:
    old, _, new = text.partition("=")
    if not (old.isdigit() and new.isdigit()):
        raise argparse.ArgumentTypeError(f"{text!r} must have the form OLD=NEW, as in 8=4096")
    return int(old), int(new)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = "Time each kernel of an op, forward and backward, beside forward and compiled forward."
    parser.epilog = "Results and gradients are verified first. The exit status is 1 if any are wrong."
    parser.add_argument("targets", nargs="+", metavar="MODULE:Class", help=loading.TARGET_HELP)
    parser.add_argument("--sample", type=int, metavar="N", help="its index (default: the largest on each device)")
    resize = "resize every dimension of the sample that has size OLD (may be repeated)"
    parser.add_argument("--size", type=_size, action="append", default=[], metavar="OLD=NEW", help=resize)
    add_sample_arguments(parser)
    for option in ("--rtol", "--atol"):
        parser.add_argument(option, type=float, default=0.0, help="error to allow beyond rounding")
    parser.add_argument("--backend", default="inductor", help="that of torch.compile (default: %(default)s)")
    parser.add_argument("--no-compile", action="store_true", help="leave out compiled forward")
    parser.add_argument("--seconds", type=float, default=0.2, help="spent on each figure (default: %(default)s)")
    parser.add_argument("--json", action="store_true", help="print a JSON list; times are in seconds")


def _chosen(examination: Examination) -> list[Trial]:
    """The largest sample on each device; and of recorded calls, also the one that was made most often."""
    trials = examination.trials
    by_size = sorted(trials.values(), key=lambda trial: sum(tensor.numel() for tensor in trial.inputs.values()))
    chosen = list({trial.devices[0]: trial for trial in by_size}.values())
    if isinstance(examination.calls, Calls):
        counts = [call.count for call in calls_of(examination.calls, examination.operator)]
        chosen.append(trials[max(trials, key=counts.__getitem__)])
    return list(dict.fromkeys(chosen))


def run(arguments: argparse.Namespace) -> int:
    records, is_wrong, settings = [], False, Settings(arguments.rtol, arguments.atol)
    for examination in examinations(arguments.targets, settings, arguments.device, arguments.calls).values():
        examination.index = arguments.sample
        with contextlib.redirect_stdout(sys.stderr):
            trials = [resized(trial, dict(arguments.size)) for trial in _chosen(examination)]
        for trial in trials:
            with contextlib.redirect_stdout(sys.stderr):
                found = list(timings(trial, None if arguments.no_compile else arguments.backend, arguments.seconds))
            is_wrong = is_wrong or any(timing.wrong for timing in found)
            figures = [attrs.asdict(timing) for timing in found]
            records.append({"op": trial.operator.qualname, "sample": str(trial), "timings": figures})
            if not arguments.json:
                print(f"{trial}\n{_text(found)}\n", flush=True)
        examination.forget()
    if arguments.json:
        print(json.dumps(records, indent=2))
    return int(is_wrong)


def _cells(seconds: float | None, base: float | None) -> tuple[str, str]:
    """A duration, and its speed against that of `forward`."""
    if seconds is None:
        return "-", ""
    return duration(seconds), f"{base / seconds:.2f}x" if seconds and base else ""


def _text(found: list[Timing]) -> str:
    base = next((timing for timing in found if timing.name == "forward"), Timing("forward", None, None, ""))
    rows = [["kernel", "forward", "speed", "backward", "speed", "note"]]
    for timing in found:
        figures = [*_cells(timing.forward, base.forward), *_cells(timing.backward, base.backward)]
        rows.append([timing.name, *figures, f"WRONG: {timing.wrong}" if timing.wrong else timing.note])
    return "\n".join(table(rows))
