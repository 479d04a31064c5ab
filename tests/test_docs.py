"""The Python blocks of each page run as a script, and every link leads to a page and a heading."""

import importlib.util
import re
import runpy

import pytest

import declop
from declop._dispatch import registry

from .support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
FOR_CONTRIBUTORS = {"internals.md", "patches.md", "testing.md", "formats.md"}
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def text_of(page):
    return page.read_text(encoding="utf-8")


def script_of(page):
    """The page's examples, each on the line where the page has it, so that a traceback leads there."""
    text, script = text_of(page), ""
    for example in EXAMPLE.finditer(text):
        if "import onnxruntime" in example[1] and not importlib.util.find_spec("onnxruntime"):
            continue  # It has no build for the newest Python.
        script += "\n" * (text.count("\n", 0, example.start(1)) - script.count("\n")) + example[1]
    return script


def outside_blocks(page):
    return re.sub(r"```.*?```", "", text_of(page), flags=re.DOTALL)


def anchors_of(page):
    """GitHub makes an anchor from a heading by dropping its punctuation, and joining its words with hyphens."""
    headings = re.findall(r"^#+ (.*)", outside_blocks(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


def links_of(page):
    """The file and the anchor of each link that stays in the repository."""
    prose = re.sub(r"`[^`\n]*`", "", outside_blocks(page))
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose)
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


@each([page for page in PAGES if EXAMPLE.search(text_of(page))])
def test_examples_run_as_a_script(page, monkeypatch, tmp_path):
    """Each page is a new `__main__`. A process for each would spend most of its time on warming up torch's tracers."""
    script = tmp_path / "example.py"
    script.write_text(script_of(page), encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    try:
        runpy.run_path(str(script), run_name="__main__")
    finally:
        for operator in registry.operators():
            if operator.cls.__module__ == "__main__":
                declop.unregister(operator.cls)


@each(PAGES)
def test_links_lead_somewhere(page):
    links = links_of(page)
    assert [path for path, _ in links if not path.exists()] == []
    assert [f"{path.name}#{anchor}" for path, anchor in links if anchor and anchor not in anchors_of(path)] == []


@each([page for page in PAGES if page.name not in FOR_CONTRIBUTORS])
def test_pages_for_users_cite_no_tests(page):
    assert re.findall(r"\btests[/.]\w+|\btest_\w+\.py", text_of(page)) == []
