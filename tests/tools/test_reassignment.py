"""Kernels and rules that are assigned to a class, or deleted from it, after its class statement."""

import textwrap
import unittest.mock

import pytest
import torch
from torch import Tensor

import declop
from declop import DeclopWarning, DefinitionError, Op
from tests.support import every_path, run_python


def gradient(function):
    x = torch.full((), 3.0, requires_grad=True)
    return torch.autograd.grad(function(x), x)[0].item()


def value(function):
    return function(torch.full((), 3.0)).item()


@pytest.fixture
def square():
    class Square(Op, namespace="reassigned"):
        def forward(self, x: Tensor) -> Tensor:
            return x * x

        def backward(self, grad, x):
            return grad * x * 10

    return Square


@every_path
def test_a_new_backward_may_name_other_values(square, path):
    calls = [square.apply, square(), torch.ops.reassigned.square]
    with path():
        assert {gradient(call) for call in calls * 3} == {30}
        square.backward = lambda self, grad, result: grad * result
        assert {gradient(call) for call in [*calls, square.apply] * 3} == {9}
        del square.backward
        assert {gradient(call) for call in [*calls, square.apply] * 3} == {6}


def test_compiled_code_and_transforms_follow(square):
    compiled = torch.compile(lambda x: square.apply(x) + square()(x), backend="aot_eager", fullgraph=True)
    assert gradient(compiled) == 60
    square.backward = lambda self, grad, result: grad * result
    assert gradient(compiled) == 18
    assert torch.func.grad(square.apply)(torch.tensor(3.0)) == 9


def test_kernels_come_and_go(square):
    @declop.kernel("cuda", of=square)
    def plugged_in(op, x): ...

    assert value(square.apply) == 9
    square.cpu = lambda self, x: x + 1
    square.fast = declop.kernel("cpu", priority=1)(lambda self, x: x + 2)
    assert value(square.apply) == 5
    square.fast = None
    assert value(square.apply) == 4
    del square.cpu
    assert value(square.apply) == 9 and declop.info(square).kernels == ("plugged_in", "forward")
    square.backward_cpu = lambda self, grad: grad * 7
    assert gradient(square.apply) == 7


def test_subclasses_follow_unless_they_have_their_own(square):
    class Heir(square): ...

    class Own(square):
        def backward(self, grad):
            return grad * 2

    class Base(Op, abstract=True):
        def forward(self, x: Tensor) -> Tensor:
            return x * x

    class FromAbstract(Base): ...

    ops = [Heir(), Own(), FromAbstract()]
    assert [gradient(op) for op in ops] == [30, 2, 6]
    square.backward = Base.backward = lambda self, grad: grad * 5
    assert [gradient(op) for op in ops] == [5, 2, 5]


def test_mock_patches_a_rule_and_puts_it_back(square):
    with unittest.mock.patch.object(square, "backward", lambda self, grad: grad):
        assert gradient(square.apply) == 1
    assert gradient(square.apply) == 30


def test_forward_may_get_another_signature(square):
    def forward(self, x: Tensor, power: int = 3) -> Tensor:
        return x**power

    apply = square.apply
    assert value(apply) == 9
    square.forward = forward
    assert value(apply) == 27 and value(lambda x: square()(x, 4)) == 81


def test_a_faulty_assignment_changes_nothing(square):
    class Heir(square):
        def cpu(self, x):
            return x * x

    def forward(self, x: Tensor, y: Tensor) -> Tensor: ...

    backward = square.backward
    with pytest.raises(DefinitionError, match="names 'y'"):
        square.backward = lambda self, grad, y: grad
    with pytest.raises(DefinitionError, match=r"Heir\.cpu does not take the parameters"):
        square.forward = forward
    with pytest.raises(DefinitionError, match=r"declop\.unregister"):
        del square.forward
    assert square.backward is backward
    assert gradient(square.apply) == gradient(Heir.apply) == 30


def test_an_assignment_that_can_have_no_effect_warns():
    scope = {"__name__": "reassigned_cell", "Op": Op, "Tensor": Tensor}
    cell = "class Scale(Op):\n by: float = 2.0\n def forward(self, x: Tensor) -> Tensor: return x * self.by"
    exec(cell, scope)
    old = scope["Scale"]
    with pytest.warns(DeclopWarning, match=r"Write Scale\(by=...\)"):
        old.by = 3.0
    exec(cell, scope)
    with pytest.warns(DeclopWarning, match="Assign to the new class") as caught:
        old.backward = lambda self, grad: grad
    assert caught[0].filename == __file__
    declop.unregister(old)


LIBRARY = """
from torch import Tensor
from declop import Op

class Base(Op):
    def forward(self, x: Tensor) -> Tensor:
        return x * x

class Square(Base):
    by: float = {by}

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) * self.by

    {backward}

import torch; Square.apply(torch.ones(1)), Square()(torch.ones(1))
"""

SESSION = """
import os, pathlib, sys
from IPython.core.interactiveshell import InteractiveShell

shell = InteractiveShell.instance()

def cell(source):
    shell.run_cell(source).raise_error()

def edit(step, backward, by=1.0):
    file = pathlib.Path("edited.py")
    file.write_text(LIBRARY.format(backward=backward, by=by))
    os.utime(file, (2e9 + 10 * step,) * 2)

edit(0, "def backward(self, grad, x): return grad * x * 10")
cell('''
import torch
from edited import Square

class Heir(Square): ...

op = Square()
calls = [Square.apply, op, lambda x: Square()(x), Heir.apply, torch.compile(lambda x: op(x), backend="aot_eager")]

def report():
    x = torch.full((), 3.0, requires_grad=True)
    print("gradients", *{torch.autograd.grad(call(x), x)[0].item() for call in calls * 3})
report()
''')
cell("%load_ext autoreload")
cell("%autoreload 2")
edit(1, "def backward(self, grad, result): return grad * result")
cell("report()")
edit(2, "")
cell("report()")
edit(3, "", by=2.0)
cell("calls = [Square.apply, Square()]; report()")
cell("Square.backward = lambda self, grad: grad; report()")
"""


def test_under_autoreload(tmp_path):
    pytest.importorskip("IPython")
    environment = {"IPYTHONDIR": str(tmp_path), "PYTHONDONTWRITEBYTECODE": "1"}
    done = run_python(source=f"LIBRARY = {LIBRARY!r}\n{textwrap.dedent(SESSION)}", cwd=tmp_path, env=environment)
    found = [line.split()[1:] for line in done.stdout.splitlines() if line.startswith("gradients")]
    assert found == [["30.0"], ["9.0"], ["6.0"], ["12.0"], ["1.0"]], done.stdout + done.stderr
    assert "autoreload of" not in done.stderr
