"""Classes in all the places and styles that people write them in."""

import code
import functools
import importlib
import linecache
import py_compile
import sys
import textwrap
import zipfile

import pytest
import torch
from torch import Tensor

import declop
from declop import DeclopError, Op

from ..support import every_path, run_python

SOURCE = '''
from __future__ import annotations
from typing import TYPE_CHECKING
import declop
if TYPE_CHECKING:
    from collections.abc import Sequence
    from torch import Tensor
    from elsewhere import Logger

class Total(declop.Op):
    """A docstring."""
    weights: Sequence[float] = (2.0,)
    def forward(self, x: Tensor, log: declop.Opaque[Logger] = None) -> Tensor:
        """Another."""
        raise NotImplementedError
    def cpu(self, x: Tensor, log) -> Tensor:
        return x * sum(self.weights)
    def backward(self, grad: Tensor) -> Tensor:
        return grad * sum(self.weights)

'''


def works(cls):
    x = torch.ones((), requires_grad=True)
    y = cls.apply(x)
    y.backward()
    qualname = declop.info(cls).qualname
    declop.unregister(cls)
    return qualname, y.item(), x.grad.item()


def test_a_bare_exec():
    names = {}
    exec(SOURCE, names)
    assert works(names["Total"]) == ("main::total", 2, 2)


def test_exec_with_locals_of_its_own():
    names = {}
    exec(
        SOURCE.replace("Sequence[float]", "Weights").replace("class Total", "Weights = list[float]\nclass Total"),
        {},
        names,
    )
    assert works(names["Total"]) == ("main::total", 2, 2)


def test_the_repl_and_a_cell_that_runs_again():
    console = code.InteractiveConsole({"__name__": "__main__"})

    def type_in(text):
        for line in text.replace("\nclass", "\n\nclass").splitlines():
            console.push(line)
        return console.locals["Total"]

    held = type_in(SOURCE)()
    again = type_in(SOURCE.replace("x * sum", "x * 5 * sum"))
    assert held(torch.ones(())) == 10
    assert works(again) == ("main::total", 10, 2)


def test_a_zipped_package_with_no_source(tmp_path, monkeypatch):
    (tmp_path / "ops.py").write_text(SOURCE)
    with zipfile.ZipFile(tmp_path / "bundle.zip", "w") as bundle:
        bundle.write(py_compile.compile(tmp_path / "ops.py", tmp_path / "ops.pyc"), "zipped/__init__.pyc")
    (tmp_path / "ops.py").unlink()
    linecache.clearcache()
    monkeypatch.syspath_prepend(tmp_path / "bundle.zip")
    try:
        assert works(importlib.import_module("zipped").Total) == ("zipped::total", 2, 2)
    finally:
        del sys.modules["zipped"]


def test_without_docstrings_and_asserts():
    use = """
        import torch
        x = torch.ones((), requires_grad=True)
        Total.apply(x).backward()
        try:
            Total.apply(torch.ones(1).to_sparse())
        except declop.MissingRuleError:
            print(x.grad.item(), "Total" in declop.explain(Total))
    """
    assert run_python("-OO", source=SOURCE + textwrap.dedent(use), fresh=True).stdout == "2.0 True\n"


def test_a_class_that_a_function_has_replaced_raises():
    def make(factor, **keywords):
        class Scale(Op, **keywords):
            def forward(self, x: Tensor) -> Tensor:
                return x * factor

        return Scale

    x, first = torch.ones(()), make(2)
    held = first()
    assert held(x) == 2
    assert make(3).apply(x) == 3
    for call in (held, first.apply):
        with pytest.raises(DeclopError, match="name="):
            call(x)
    named = [make(factor, name=f"scale_{factor}") for factor in (4, 5)]
    assert [cls.apply(x) for cls in named] == [4, 5]


def test_quoted_annotations_see_local_names_from_subclasses_too():
    def library():
        Pair = tuple[Tensor, Tensor]

        class Base(Op, abstract=True):
            def forward(self, pair: "Pair") -> "Tensor":
                return pair[0] + pair[1]

        return Base

    class Add(library()):
        pass

    assert Add.apply((torch.ones(()), torch.ones(()))) == 2


def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def scaled(factor, x):
    return x * factor


@every_path
@pytest.mark.parametrize(
    "kernel",
    [
        logged(lambda self, x: x * 3),
        torch.no_grad()(lambda self, x: x * 3),
        torch.compiler.disable(lambda self, x: x * 3),
        staticmethod(lambda x: x * 3),
        classmethod(lambda cls, x: x * 3),
        functools.partial(scaled, 3),
        functools.partialmethod(lambda self, factor, x: x * factor, 3),
    ],
    ids=["wraps", "no_grad", "disable", "static", "class", "partial", "partialmethod"],
)
def test_decorated_methods(path, kernel):
    class Triple(Op):
        @logged
        def forward(self, x: Tensor) -> Tensor:
            raise NotImplementedError

        cpu = kernel

        @staticmethod
        def backward(grad):
            return grad * 3

    with path():
        assert works(Triple)[1:] == (3, 3)


@every_path
def test_parameter_names_that_a_schema_cannot_take_are_mapped(path):
    class Odd(Op):
        λ: float = 2.0
        _private: int = 1

        def forward(self, größe: Tensor, Ellipsis: int, NoneType: int = 1, *, α: float = 1.0) -> Tensor:
            return größe * self.λ + Ellipsis + NoneType + α + self._private

    with path():
        assert Odd(λ=3.0, private=2)(torch.ones(()), 1, α=2.0) == 9
    assert declop.info(Odd).schema.isascii()
