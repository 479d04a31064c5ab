"""`declop explain`."""

from __future__ import annotations

import argparse
import json

from .._explain import report
from . import loading
from .main import Subparsers


def add(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser("explain", description="Show what serves each dispatch key of an op.")
    parser.add_argument("target", metavar="OP", help="MODULE:Class, path/to/file.py:Class or namespace::name")
    parser.add_argument("--json", action="store_true", help="print a JSON object")
    loading.add_imports(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    loading.load_all(arguments.imports)
    reports = report.reports(loading.load_op(arguments.target))
    if not arguments.json:
        print("\n\n".join(map(report.as_text, reports)))
        return 0
    first, *others = map(report.as_json, reports)
    print(json.dumps({**first, "other_overloads": others}, indent=2))
    return 0
