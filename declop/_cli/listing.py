"""`declop list`: prints the ops of some modules, with their schemas and kernels."""

from __future__ import annotations

import argparse
import json

from .._functions import info
from . import loading


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = "List the ops of modules, with their schemas and kernels."
    parser.add_argument("targets", nargs="+", metavar="MODULE", help=loading.TARGET_HELP)
    parser.add_argument("--json", action="store_true", help="print a JSON list")


def run(arguments: argparse.Namespace) -> int:
    classes = dict.fromkeys(cls for target in arguments.targets for cls in loading.load_ops(target))
    rows = [(f"{cls.__module__}:{cls.__qualname__}", info(cls)) for cls in classes]
    if arguments.json:
        fields = ("qualname", "schema", "kernels")
        print(json.dumps([{"class": name} | {f: getattr(about, f) for f in fields} for name, about in rows], indent=2))
        return 0
    for name, about in rows:
        print(f"{name}\n  {about.schema}\n  kernels: {', '.join(about.kernels) or 'none of its own'}")
    return 0
