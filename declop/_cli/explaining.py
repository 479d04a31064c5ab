"""`declop explain`: prints what serves each dispatch key of an op."""

from __future__ import annotations

import argparse
import json

from .._explain import report
from . import loading


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = "Show what serves each dispatch key of an op."
    parser.add_argument("target", metavar="OP", help="MODULE:Class, path/to/file.py:Class or namespace::name")
    parser.add_argument("--json", action="store_true", help="print a JSON object")


def run(arguments: argparse.Namespace) -> int:
    reports = report.reports(loading.load_op(arguments.target))
    if not arguments.json:
        print("\n\n".join(map(report.as_text, reports)))
        return 0
    first, *others = map(report.as_json, reports)
    print(json.dumps({**first, "other_overloads": others}, indent=2))
    return 0
