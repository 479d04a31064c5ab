"""`declop stubs`: writes the .pyi file that gives types to the imports from `declop.ops.<namespace>`."""

from __future__ import annotations

import argparse
from pathlib import Path

from .._imported.namespaces import why_no_namespace
from .._stubs.module import render
from . import loading


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = "Write FOLDER/declop/ops/NAMESPACE.pyi, which types the imports from that module."
    parser.add_argument("namespaces", nargs="+", metavar="NAMESPACE", help="a namespace of torch.ops")
    parser.add_argument("--out", type=Path, default=Path("stubs"), metavar="FOLDER", help="default: stubs")
    parser.add_argument("--check", action="store_true", help="write nothing; exit with 1 if a file is out of date")


def run(arguments: argparse.Namespace) -> int:
    for reason in filter(None, map(why_no_namespace, arguments.namespaces)):
        raise loading.CommandError(f"{reason}\nTo import a module here, pass --import MODULE.")
    status = 0
    for namespace in arguments.namespaces:
        path, text = arguments.out / "declop" / "ops" / f"{namespace}.pyi", render(namespace)
        if not arguments.check:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8", newline="\n")
            print(path)
        elif not path.is_file() or path.read_text(encoding="utf-8", errors="replace") != text:
            print(f"{path} is out of date.")
            status = 1
    return status
