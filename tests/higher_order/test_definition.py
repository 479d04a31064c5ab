import pickle

import pytest
import torch
from torch import Tensor

import declop
from declop import DeclopError, DefinitionError, HigherOrderOp, Mut

from .ops import Base, OnCpu, Repeat


def test_it_is_an_op_like_others():
    assert declop.info(OnCpu).qualname == "higher::on_cpu"
    assert declop.info(OnCpu).kernels == ("cpu", "forward")
    assert declop.lookup("higher::repeat") is Repeat
    assert pickle.loads(pickle.dumps(Repeat(times=5))) == Repeat(times=5) != Repeat()
    with pytest.raises(DefinitionError, match="abstract"):
        HigherOrderOp.apply(torch.sin)


def no_parameter(self) -> Tensor: ...
def tensor_first(self, x: Tensor, fn) -> Tensor: ...
def starred(self, *fn) -> Tensor: ...
def writes(self, fn, x: Mut[Tensor]) -> None: ...
def unannotated(self, fn, x) -> Tensor: ...
def good(self, fn, x: Tensor) -> Tensor: ...


@pytest.mark.parametrize(
    ("body", "keywords", "message"),
    [
        ({"forward": no_parameter}, {}, "takes no function"),
        ({"forward": tensor_first}, {}, "x comes first, so it is the function"),
        ({"forward": starred}, {}, "must be positional"),
        ({"forward": writes}, {}, "writes to an argument"),
        ({"forward": unannotated}, {}, "x has no annotation"),
        ({"forward": good}, {"effects": True}, "has effects"),
        ({"forward": good}, {"schema": "(Tensor x) -> Tensor"}, "no type for a function"),
        ({"forward": good, "cpu": lambda self, x: x}, {}, "does not take the parameters"),
        ({"forward": good, "backward": lambda self, grad, f: grad}, {}, "names 'f'"),
    ],
)
def test_faulty_definitions_register_nothing(body, keywords, message):
    with pytest.raises(DefinitionError, match=message):
        type(Base)("Faulty", (Base,), dict(body), **keywords)
    assert not hasattr(torch.ops.higher, "faulty")
    assert not hasattr(torch.ops.higher_order, "higher__faulty")


def test_redefinition_reaches_old_instances_and_compiled_code():
    source = """
class Scaled(Base):
    def forward(self, fn, x: Tensor) -> Tensor:
        return fn(x) * {}
"""
    names = {"Base": Base, "Tensor": Tensor, "__name__": __name__}
    exec(source.format(2), names)
    op, x = names["Scaled"](), torch.zeros(1)
    compiled = torch.compile(lambda x: op(torch.cos, x), backend="aot_eager", fullgraph=True)
    assert compiled(x) == 2
    exec(source.format(3), names)
    assert op(torch.cos, x) == compiled(x) == 3
    declop.unregister(names["Scaled"])
    with pytest.raises(DeclopError, match="unregistered"):
        names["Scaled"].apply(torch.cos, x)


def test_explain_names_the_kernel():
    assert "cpu" in declop.explain(OnCpu(), torch.sin, torch.ones(1))
