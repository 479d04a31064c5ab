"""The Python examples of each page run, in order, as one module."""

import importlib.util
import re
import sys
import types

import pytest

import declop
from declop._dispatch import registry

from .support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if EXAMPLE.search(page.read_text())], ids=lambda p: p.name)
def test_examples_run(page, monkeypatch, tmp_path):
    text, module = page.read_text(), types.ModuleType("mylib")
    monkeypatch.setitem(sys.modules, "mylib", module)
    monkeypatch.chdir(tmp_path)
    try:
        for example in EXAMPLE.finditer(text):
            if "import onnxruntime" in example[1] and not importlib.util.find_spec("onnxruntime"):
                continue  # It has no build for the newest Python.
            source = "\n" * text.count("\n", 0, example.start(1)) + example[1]
            exec(compile(source, str(page), "exec", dont_inherit=True), vars(module))
    finally:
        for operator in registry.operators():
            if operator.cls.__module__ == "mylib":
                declop.unregister(operator.cls)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
