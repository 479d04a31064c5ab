"""The mistakes that people bring from `torch.autograd.Function`. Each error says what to write instead."""

import attrs
import pytest
import torch
from torch import Tensor
from torch.amp import custom_bwd, custom_fwd
from torch.fx.experimental.proxy_tensor import make_fx

from declop import DeclopWarning, DefinitionError, Op

X = torch.ones(2)


def test_a_static_forward_with_ctx():
    with pytest.raises(DefinitionError, match=r"Remove @staticmethod, and write `def forward\(self, x: Tensor\)"):

        class Scale(Op):
            @staticmethod
            @custom_fwd(device_type="cpu")
            def forward(ctx, x):
                return x * 2


@pytest.mark.parametrize(
    ("rule", "remedy"),
    [
        (lambda self, ctx, grad: grad, r"Write `def backward\(self, grad, x\)`"),
        (staticmethod(lambda ctx, dy: dy), r"Remove @staticmethod, and write `def backward\(self, dy, x\)`"),
    ],
)
def test_a_backward_with_ctx(rule, remedy):
    with pytest.raises(DefinitionError, match=remedy):

        class Scale(Op):
            def forward(self, x: Tensor) -> Tensor:
                return x * 2

            backward = rule


def test_an_argument_may_be_called_ctx():
    with pytest.raises(DefinitionError, match=r"^Attend.cpu does not take the parameters[^@]*order.$"):

        class Attend(Op):
            def forward(self, ctx: Tensor) -> Tensor: ...

            def cpu(self, context): ...


def test_storing_on_self():
    class Scale(Op):
        by: float = 2.0

        def forward(self, x: Tensor) -> Tensor:
            self.x = x
            return x * 2

    with pytest.raises(attrs.exceptions.FrozenInstanceError, match=r"(?s)self\.x.*def backward\(self, grad, x\)"):
        Scale.apply(X)
    with pytest.raises(attrs.exceptions.FrozenInstanceError, match=r"declop\.replace\(op, by="):
        Scale().by = 3


def test_custom_fwd_and_custom_bwd():
    with pytest.warns(DeclopWarning, match=r"(?s)Scale\.backward is decorated with @custom_bwd.*autocast="):

        class Scale(Op):
            @custom_fwd(device_type="cpu", cast_inputs=torch.float32)
            def forward(self, x: Tensor) -> Tensor:
                return x * 2

            @custom_bwd(device_type="cpu")
            def backward(self, grad):
                return grad * 2

    with pytest.raises(attrs.exceptions.FrozenInstanceError, match=r'(?s)forward .*@custom_fwd.*autocast="float32"'):
        Scale.apply(X)


def test_self_taken_for_ctx():
    with pytest.warns(DeclopWarning, match=r"(?s)uses ctx\.save_for_backward.*def backward\(self, grad, x\)"):

        class Scale(Op):
            def forward(ctx, x: Tensor) -> Tensor:
                ctx.save_for_backward(x)
                return x * 2


def test_a_leftover_symbolic():
    with pytest.warns(DeclopWarning, match=r"(?s)Scale\.symbolic is ignored.*decompositions") as caught:

        class Scale(Op):
            def forward(self, x: Tensor) -> Tensor:
                return x * 2

            @staticmethod
            def symbolic(g, x): ...

    assert caught[0].filename == __file__ and Scale.apply(X).tolist() == [2, 2]


@pytest.fixture
def scale():
    class Scale(Op):
        by: float = 2.0

        def forward(self, x: Tensor) -> Tensor:
            return x * self.by

    return Scale


def test_calling_the_class(scale):
    class Required(scale):
        by: float

    for _ in range(2):  # before and after the code is generated
        with pytest.raises(TypeError, match=r"write Scale\.apply\(x\) or Scale\(by=\.\.\.\)\(x\)"):
            scale(X)
        with pytest.raises(TypeError, match=r"write Required\(by=\.\.\.\)\(x\)"):
            Required(X)
        with pytest.raises(TypeError, match="missing the field by"):
            Required()
        assert scale()(X).tolist() == Required(by=2)(X).tolist() == [2, 2]


def test_a_field_passed_to_apply(scale):
    for _ in range(2):
        for args, kwargs in [((X, 3.0), {}), ((X,), {"by": 3.0}), ((X,), {"by": None})]:
            with pytest.raises(TypeError, match=r"call that: Scale\(by=\.\.\.\)\(x\)"):
                scale.apply(*args, **kwargs)
        assert scale.apply(X).tolist() == [2, 2]
    for graph in (make_fx(scale.apply)(X), torch.fx.symbolic_trace(scale.apply)):
        assert len(graph.graph.find_nodes(op="placeholder")) == 1 and graph(X).tolist() == [2, 2]
