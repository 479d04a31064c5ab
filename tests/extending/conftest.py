import itertools
import sys

import pytest
import torch

import declop
from declop._dispatch import registry

_numbers = itertools.count()


@pytest.fixture
def lib():
    """A `torch.library.Library` with a namespace of its own. Classes let go of its ops before it goes."""
    with torch.library._scoped_library(f"theirs{next(_numbers)}", "FRAGMENT") as library:
        yield library
        for operator in registry.operators():
            if operator.qualname.startswith(f"{library.ns}::"):
                declop.unregister(operator.cls)


@pytest.fixture
def project(tmp_path, monkeypatch):
    """An importable folder. The modules that come from it, and their ops, go with the test."""
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    before = set(registry.operators())
    yield tmp_path
    for operator in registry.operators():
        if operator not in before:
            declop.unregister(operator.cls)
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]
