"""`declop tune`: finds the fastest right kernel for each recorded call, and writes the tuning to a file."""

from __future__ import annotations

import argparse
import os
from pathlib import Path

from .._calls.calls import Calls
from .._tuning.tune import tune
from . import loading
from .check import recorded_ops


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = "Find the fastest kernel that is right for each recorded call, forward and backward."
    parser.epilog = "To use the result, set DECLOP_TUNING to the name of the file."
    parser.add_argument("targets", nargs="+", metavar="MODULE", help=loading.TARGET_HELP)
    parser.add_argument("--calls", required=True, metavar="FILE", help="the calls that declop.record has saved")
    parser.add_argument("-o", "--output", required=True, metavar="FILE", help="the JSON file to write")
    parser.add_argument("--device", help="where to run the calls (default: where they were recorded)")
    parser.add_argument("--seconds", type=float, default=0.2, help="spent on each call and pass (default: %(default)s)")
    for option in ("--rtol", "--atol"):
        parser.add_argument(option, type=float, default=0.0, help="error to allow beyond rounding")
    parser.add_argument("-q", "--quiet", action="store_true", help="show neither progress nor the table")


def run(arguments: argparse.Namespace) -> int:
    output = Path(arguments.output)
    if output.is_dir() or not output.parent.is_dir():  # Say so before the work, and not after it.
        raise loading.CommandError(f"cannot write {output}. Name a file in a folder that exists.")
    calls = Calls.load(arguments.calls)
    if output.exists() and os.path.samefile(output, arguments.calls):
        raise loading.CommandError(f"{output} holds the calls. Name another file for the tuning.")
    classes = list(dict.fromkeys(cls for target in arguments.targets for cls in loading.load_ops(target)))
    options = {name: getattr(arguments, name) for name in ("seconds", "rtol", "atol", "device", "quiet")}
    tuning = tune(calls, ops=recorded_ops(classes, calls, arguments.calls), **options)
    tuning.save(output)
    if not arguments.quiet:
        print(f"\nWrote {output}. Entries that replace a default: {len(tuning.entries)}.")
    return 0
