"""Every public name has a docstring with its arguments, and with an example that runs as it stands."""

import ast
import doctest
import inspect
import itertools
import re
import warnings

import pytest

import declop
import declop.ops
import declop.testing
from declop._dispatch import registry
from declop._read.keywords import KEYWORDS
from declop._read.marks import _DEFAULTS
from tests.support import ROOT

PUBLIC = {name: getattr(module, name) for module in (declop, declop.ops, declop.testing) for name in module.__all__}
every_name = pytest.mark.parametrize("name", PUBLIC)


def docstring(name):
    if not isinstance(PUBLIC[name], tuple):
        return inspect.cleandoc(PUBLIC[name].__doc__ or "")
    # A constant has its docstring only in the source, after the assignment.
    body = ast.parse((ROOT / "declop/testing/_checking.py").read_text()).body
    [found] = [after for node, after in itertools.pairwise(body) if ast.unparse(node).startswith(f"{name}:")]
    return found.value.value


def arguments(value):
    if value in (declop.Op, declop.kernel):
        return KEYWORDS if value is declop.Op else {"target", "of", "when", *_DEFAULTS}
    if isinstance(value, type):
        value = None if issubclass(value, declop.Op) else value.__init__
    return set(inspect.signature(value).parameters) - {"self"} if inspect.isroutine(value) and is_python(value) else ()


def is_python(function):
    return inspect.isfunction(getattr(function, "__func__", function))


@every_name
def test_the_example_runs(name, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    example = doctest.DocTestParser().get_doctest(docstring(name), {"__name__": "__main__"}, name, None, 0)
    assert any(name in step.source + step.want for step in example.examples), "no example shows this name"
    assert any(step.want for step in example.examples), "the example shows no result"
    before, report = set(registry.operators()), []
    try:
        with warnings.catch_warnings():
            failed, _ = doctest.DocTestRunner(verbose=False).run(example, out=report.append, clear_globs=False)
    finally:
        for operator in set(registry.operators()) - before:
            if operator.cls.__module__ == "__main__":
                declop.unregister(operator.cls)
    assert not failed, "".join(report)


@every_name
def test_every_argument_is_described(name):
    heads = re.findall(r"^    ([*\w, ]+): \S", docstring(name), re.MULTILINE)
    assert set(arguments(PUBLIC[name])) - set(re.findall(r"\w+", " ".join(heads))) == set()


@pytest.mark.parametrize("name", [name for name, value in PUBLIC.items() if isinstance(value, type)])
def test_every_method_has_a_docstring_that_names_its_arguments(name):
    for method in (method for method in vars(PUBLIC[name]) if not method.startswith("_")):
        member = getattr(PUBLIC[name], method)
        if (is_python(member) or isinstance(member, property)) and not issubclass(PUBLIC[name], declop.Op):
            assert member.__doc__, method
            assert set(arguments(member)) <= set(re.findall(r"\w+", member.__doc__)), method
