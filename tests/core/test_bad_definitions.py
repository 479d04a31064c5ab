"""A faulty class is refused at its statement, by name, and leaves nothing behind."""

import textwrap

import pytest
import torch
from torch import Tensor

import declop
from declop import DefinitionError, Op

FORWARD = "def forward(self, x: Tensor, weight: Tensor) -> Tensor: return x * weight\n"


def define(body, keywords=""):
    names = {**vars(declop), "Tensor": Tensor, "torch": torch, "__name__": "bad_ops"}
    exec(compile(f"class Bad(Op, {keywords}):\n{textwrap.indent(body, '    ')}", "ops.py", "exec"), names)
    return names["Bad"]


FAULTS = {
    "no annotation": ("def forward(self, x) -> Tensor: return x", r"Bad.forward \(ops.py:2\).*x has no annotation"),
    "no result": ("def forward(self, x: Tensor): return x", "result has no annotation"),
    "unsupported": ("def forward(self, x: set[int]) -> Tensor: ...", r"x: set\[int\].*Opaque"),
    "swapped": (
        FORWARD + "def cuda(self, weight, x): ...",
        r"forward \(ops.py:2\): \(x, weight\).*cuda    \(ops.py:3\): \(weight, x\).*same order",
    ),
    "short fake": (FORWARD + "def fake(self, x): ...", "Bad.fake does not take the parameters"),
    "long kernel": (FORWARD + "def cpu(self, x, weight, eps=1): ...", "Bad.cpu does not take"),
    "starred kernel": (FORWARD + "def cpu(self, *args): ...", "Bad.cpu does not take"),
    "other type": (FORWARD + "def cpu(self, x: Tensor, weight: int): ...", "weight is an int"),
    "other default": (
        "def forward(self, x: Tensor, n: int = 1) -> Tensor: ...\ndef cpu(self, x, n=2): ...",
        "n=1.*n=2",
    ),
    "needs in a kernel alone": (FORWARD + "def cpu(self, x, weight, *, needs): ...", "Bad.cpu does not take"),
    "unknown in backward": (FORWARD + "def backward(self, grad, wieght): ...", "'wieght'.*Did you mean weight"),
    "no residuals": (FORWARD + "def backward(self, grad, residuals): ...", "WithResiduals"),
    "no save": (FORWARD + "def backward(self, grad, saved): ...", "no `save`"),
    "cdua": (FORWARD + "def cdua(self, x, weight): ...", r"Bad.cdua \(ops.py:3\).*Did you mean cuda"),
    "backwards": (FORWARD + "def backwards(self, grad): ...", "Did you mean backward"),
    "backward_cdua": (FORWARD + "def backward_cdua(self, grad): ...", "Did you mean backward_cuda"),
    "forward_cuda": (FORWARD + "def forward_cuda(self, x, weight): ...", "Did you mean cuda"),
    "CPU": (FORWARD + "def CPU(self, x, weight): ...", "Did you mean cpu"),
    "setup_context": (FORWARD + "@staticmethod\ndef setup_context(ctx, inputs, output): ...", "save"),
    "foward": ("def foward(self, x: Tensor) -> Tensor: ...", "Did you mean forward"),
    "static forward": ("@staticmethod\ndef forward(ctx, x: Tensor) -> Tensor: ...", "an op has no ctx"),
    "own apply": (FORWARD + "def apply(self): ...", "apply.*reserved"),
    "own init": (FORWARD + "def __init__(self): ...", "__init__.*reserved"),
    "kernel is no method": (FORWARD + "cuda = 3", "Bad.cuda must be a method"),
    "tensor field": ("bias: Tensor\n" + FORWARD, "bias holds a tensor.*argument of forward"),
    "nested tensor field": ("bias: list[Tensor] | None = None\n" + FORWARD, "bias holds a tensor"),
    "field and argument": ("x: int = 0\n" + FORWARD, "both a field and an argument"),
    "field named as a method": ("cuda: bool = True\n" + FORWARD, "cannot be called cuda"),
    "wrong default": ("eps: float = 'small'\n" + FORWARD, "eps must be a float"),
    "does nothing": ("def forward(self, x: Tensor) -> None: print(x)", "returns nothing.*effects=True"),
    "mutable int": ("def forward(self, n: Mut[int]) -> Tensor: ...", "only tensors can be written"),
    "generator": ("def forward(self, x: Tensor) -> Tensor: yield x", "not yield"),
}

KEYWORDS = {
    **{f"namespace={name!r}": "reserved" for name in ("aten", "at", "prim", "prims", "torch", "pytorch")},
    "namespace='my-lib'": "not an ASCII identifier",
    "namespace='load_library'": "keeps for itself",
    "name='größe'": "not an ASCII identifier",
    "name='name'": "keeps for itself",
    "name='while'": "keyword",
    "overload='default'": "keeps for itself",
    "overload='op'": "keeps for itself",
    "mutates=['x']": "Mut",
    "mutates_args=()": "Mut",
    "autocast='half'": "promote",
    "random=1": "True or False",
    "tags=['pointwise']": "torch.Tag",
    "namespce='a'": "Did you mean namespace",
    "surrogate=True": "Write backward",
    "schema='(Tensor x) -> Tensor'": "weight",
    "schema='(Tensor x,, ) ->'": "cannot read",
}


@pytest.mark.parametrize(
    ("body", "keywords", "message"),
    [
        *(pytest.param(body, "", message, id=name) for name, (body, message) in FAULTS.items()),
        *(pytest.param(FORWARD, keywords, message, id=keywords) for keywords, message in KEYWORDS.items()),
    ],
)
def test_a_fault_is_refused_and_the_earlier_op_keeps_working(body, keywords, message):
    with pytest.raises(DefinitionError, match="(?s)" + message):
        define(body, keywords)
    assert not hasattr(torch.ops.bad_ops, "bad")

    earlier = define(FORWARD)
    try:
        with pytest.raises(DefinitionError):
            define(body, keywords)
        x = torch.tensor(3.0)
        assert earlier.apply(x, x) == torch.ops.bad_ops.bad(x, x) == 9
    finally:
        declop.unregister(earlier)


@pytest.mark.parametrize("helper", ["make", "take", "scale", "reduce", "cap", "gpu_blocks", "forward_pass", "_cdua"])
def test_other_methods_are_the_authors_own(helper):
    cls = define(FORWARD + f"def {helper}(self): return 1")
    declop.unregister(cls)
    assert getattr(cls, helper)(None) == 1


def test_a_helper_that_is_used_may_look_like_a_typo():
    cls = define(FORWARD + "def cpu(self, x, weight): return self.forward_cpu(x)\ndef forward_cpu(self, x): return -x")
    assert cls.apply(torch.ones(1), torch.ones(1)) == -1
    declop.unregister(cls)


def test_one_name_for_two_classes_gives_both_places():
    class First(Op, name="shared"):
        def forward(self, x: Tensor) -> Tensor:
            return x + 1

    with pytest.raises(DefinitionError, match=r"(?s)First \(test_bad_definitions.py:\d+\).*Second \(test_bad"):

        class Second(Op, name="shared"):
            def forward(self, x: Tensor) -> Tensor:
                return x + 2

    assert torch.ops.tests.shared(torch.zeros(1)) == 1
