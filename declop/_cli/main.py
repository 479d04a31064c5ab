"""The entry point: picks a command, and turns what goes wrong into a message."""

from __future__ import annotations

import argparse
import importlib
import importlib.metadata
import os
import sys
from collections.abc import Sequence

from .._errors import DeclopError
from . import loading

COMMANDS = {
    "list": ("listing", "list the ops of a module"),
    "explain": ("explaining", "show what serves each dispatch key of an op"),
    "check": ("check", "test every promise that ops make"),
    "bench": ("bench", "time the kernels of ops"),
    "tune": ("tuning", "find the fastest right kernel for each recorded call"),
    "stubs": ("stubs", "write the .pyi file that types the imports from a namespace"),
}
"""The module and the summary of each command. Only the module of the command that runs is imported."""
_IMPORT_HELP = "first import this module or .py file, or load this shared library (may be repeated)"


def _parser(command: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="declop", description="Work with PyTorch operators declared as classes.")
    parser.add_argument("--version", action="version", version=f"declop {_version()}")
    parser.add_argument("--traceback", action="store_true", help="show the traceback of an error")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, (module, summary) in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary)
        if name == command:
            found = importlib.import_module(f".{module}", __package__)
            found.add_arguments(subparser)
            subparser.add_argument("--import", dest="imports", action="append", metavar="MODULE", help=_IMPORT_HELP)
            subparser.set_defaults(run=found.run)
    return parser


def _version() -> str:
    try:
        return importlib.metadata.version("declop")
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"


def main(argv: Sequence[str] | None = None) -> int:
    """The exit status: what the command's `run` returns, or 2 where it could not do its job."""
    words = list(sys.argv[1:] if argv is None else argv)
    arguments = _parser(next((word for word in words if not word.startswith("-")), None)).parse_args(words)
    try:
        loading.load_all(arguments.imports or ())
        status = int(arguments.run(arguments) or 0)
        sys.stdout.flush()
    except BrokenPipeError:  # as in `declop explain aten::add | head`; Python would complain again when it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except KeyboardInterrupt:
        return 130
    except (DeclopError, OSError) as error:
        if arguments.traceback:
            raise
        print(f"declop {arguments.command}: {error}", file=sys.stderr)
        return 2
    return status
