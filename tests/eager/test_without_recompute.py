"""With `recompute=False`, an op means what its `forward` means as plain code, wherever it is called."""

import pytest
import torch
from torch import Tensor, func, nn
from torch.testing import assert_close

from declop import DeclopWarning, MissingRuleError, Op, Opaque, explain

from .tools import grad, leaf


@pytest.fixture
def layer():
    class Layer(Op, recompute=False):
        def forward(self, x: Tensor, module: Opaque[nn.Module]) -> Tensor:
            return module(x)

    return Layer()


def compiled(function):
    return torch.compile(function, backend="aot_eager", fullgraph=True)


def test_compiled_code_updates_statistics_once(layer):
    norm, plain = nn.BatchNorm1d(3, affine=False), nn.BatchNorm1d(3, affine=False)
    x = torch.randn(4, 3, requires_grad=True)
    assert_close(grad(compiled(lambda x: layer(x, norm))(x).sin(), x), grad(plain(x).sin(), x))
    assert_close(norm.state_dict(), plain.state_dict())


def test_compiled_code_warns_of_parameters(layer):
    linear = nn.Linear(3, 1).double()
    with pytest.warns(DeclopWarning, match="not among its arguments"):
        compiled(lambda x: layer(x, linear))(leaf())


def test_compiled_code_may_branch_on_data():
    class Branch(Op, recompute=False):
        def forward(self, x: Tensor) -> Tensor:
            return x**2 if x.sum() > 0 else -x

        def fake(self, x):
            return torch.empty_like(x)

    for x, expected in [(leaf(1.0), 2), (leaf(-1.0), -1)]:
        assert grad(compiled(Branch.apply)(x), x).item() == expected


def test_an_ensemble_shares_its_input(layer):
    class Model(nn.Sequential):
        def forward(self, x):
            return layer(x, self[0])

    model, weights, x = Model(nn.Linear(2, 1, bias=False)), torch.randn(3, 1, 2), torch.randn(2)
    assert_close(func.vmap(lambda w: func.functional_call(model, {"0.weight": w}, x))(weights), weights @ x)


def test_functionalize_sees_a_captured_tensor():
    box = []

    class Scale(Op, recompute=False):
        def forward(self, x: Tensor) -> Tensor:
            return x * box[-1]

    def f(x):
        box.append(2 * x)
        return Scale.apply(x).sum()

    assert func.grad(func.functionalize(f))(torch.ones(2)).tolist() == [4, 4]


def test_an_argument_that_goes_through_numpy_raises():
    class Scale(Op, recompute=False):
        def forward(self, x: Tensor, y: Tensor) -> Tensor:
            return x * torch.from_numpy(y.detach().numpy() ** 2)

    y = leaf()
    with pytest.raises(MissingRuleError, match="autograd does not see"):
        grad(Scale.apply(leaf(), y), y)


def test_explain_says_that_it_runs_once(layer):
    assert "run once, under autograd" in explain(layer)


def test_beside_a_kernel_it_warns_of_a_captured_tensor():
    weight = leaf()

    class Scale(Op, recompute=False):
        def forward(self, x: Tensor) -> Tensor:
            return x * weight

        def cpu(self, x):
            return torch.from_numpy(x.numpy() * weight.detach().numpy())

    with pytest.warns(DeclopWarning, match="not among its arguments"):
        Scale.apply(leaf()).sum().backward()
