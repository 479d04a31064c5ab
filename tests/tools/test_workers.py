"""Ops of a script in other processes: sent by cloudpickle, as joblib, Dask and Ray do, or defined there again."""

import pickle
import textwrap

import pytest
import torch
from torch import Tensor

from declop import Op
from tests.support import run_python

cloudpickle = pytest.importorskip("cloudpickle")

SCRIPT = """
from __future__ import annotations
import dataclasses, enum, pathlib, cloudpickle, torch, declop
from torch import Tensor as T
from declop.ops.aten import Relu

class Sign(enum.Enum):
    PLUS = 1
    MINUS = -1

@dataclasses.dataclass
class Options:
    sign: Sign

SLOPE = 10

class Base(declop.Op, abstract=True, namespace="sent"):
    by: float = 2.0
    def forward(self, x: T, options: Options | None = None) -> T:
        return x * self.by * (options.sign.value if options else 1)

class Scale(Base):
    def backward(self, grad):
        return grad * SLOPE
    def _others(self):
        return Heir, DEFAULT

class Heir(Scale):
    def forward(self, x: T, options: Options | None = None) -> T:
        return super().forward(x, options) + 100

@declop.kernel("cpu", of=Heir)
def plugged_in(op, x, options=None):
    return x + 200

class Shifted(Relu.default):
    def forward(self, x: T) -> T:
        return super().forward(x) + 1

class Twice(declop.HigherOrderOp):
    def forward(self, fn, x: T) -> T:
        return fn(fn(x))

for result in ("x + 1", "x + 2"):
    exec(f"class Again(declop.Op):\\n def forward(self, x: T) -> T: return {result}")
    OLD = globals().get("OLD", Again)

DEFAULT = Scale(by=5)

def compiled(x):
    cls = Scale  # Dynamo 2.11 would look for any global of a function like this in the worker's own __main__.
    return torch.compile(lambda x: cls.apply(x), backend="aot_eager", fullgraph=True)(x)

calls = [
    Scale.apply, Scale(by=3), lambda x: DEFAULT(x, Options(Sign.MINUS)), Heir(), Shifted.apply,
    lambda x: Twice.apply(torch.neg, x), OLD(), compiled,
]

def run(call):
    x = torch.ones((), requires_grad=True)
    result = call(x)
    return result.item(), torch.autograd.grad(result, x)[0].item()

def send(name):
    print([run(call) for call in calls * 3][-len(calls):])
    pathlib.Path(name).write_bytes(cloudpickle.dumps([cloudpickle.dumps((run, call)) for call in calls]))

send("first")
SLOPE = 20
Scale.cpu = lambda self, x, options=None: x * 7
send("second")
"""

WORKER = """
import pathlib, pickle
for name in ("first", "second"):
    print([run(call) for run, call in map(pickle.loads, pickle.loads(pathlib.Path(name).read_bytes()))])
"""


def test_a_worker_computes_what_the_script_does(tmp_path):
    first = [(2, 10), (3, 10), (-5, 10), (201, 2), (2, 1), (1, 1), (3, 1), (2, 10)]
    second = [(7, 20), (7, 20), (7, 20), (201, 2), (2, 1), (1, 1), (3, 1), (7, 20)]
    for source in (SCRIPT, WORKER):
        assert list(map(eval, run_python(source=source, cwd=tmp_path).stdout.splitlines())) == [first, second]


def test_what_comes_back_is_the_same_class_and_plain_pickles_hold_only_names():
    class Local(Op, namespace="sent"):
        by: int = 1

        def forward(self, x: Tensor) -> Tensor:
            return x + self.by

    forward, op = Local.forward, Local(by=2)
    assert op(torch.zeros(())) == 2 and Local.apply(torch.zeros(())) == 1
    cls, twin, apply = pickle.loads(cloudpickle.dumps((Local, op, Local.apply)))
    assert cls is Local and cls.forward is forward and twin == op
    assert twin(torch.zeros(())) == 2 and apply(torch.zeros(())) == Local.apply(torch.zeros(())) == 1
    assert b"restore" in pickle.dumps(op) and b"forward" not in pickle.dumps(op)


@pytest.mark.parametrize("where", ["before", "between", "after"])
def test_a_module_that_is_both_run_and_imported(tmp_path, where):
    source = """
        import torch, declop
        {before}
        class Shift(declop.Op, namespace="run_twice"):
            def forward(self, x: torch.Tensor) -> torch.Tensor:
                return x + 1
        {between}
        @declop.kernel("cpu", of=Shift)
        def fast(op, x):
            return x + 2
        {after}
        if __name__ == "__main__":
            print([cls.apply(torch.zeros(())).item() for cls in (Shift, both.Shift)], declop.info(Shift).kernels)
    """
    places = {"before": "", "between": "", "after": "", where: "import both"}
    (tmp_path / "both.py").write_text(textwrap.dedent(source).format(**places))
    done = run_python(tmp_path / "both.py")
    assert done.stdout.strip() == "[2.0, 2.0] ('fast', 'forward')" and "Warning" not in done.stderr
