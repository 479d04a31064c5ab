import torch
from torch import Tensor, nn
from typing_extensions import assert_type

from declop import Mut, NoGrad, Op


class Residual(Op):
    def forward(self, x: Tensor, net: nn.Module) -> Tensor:
        result: Tensor = x + net(x)
        return result

    def backward(self, grad: Tensor, x: Tensor, net: nn.Module) -> tuple[Tensor, dict[str, Tensor]]:
        parameters = dict(net.named_parameters())
        dx, *found = torch.autograd.grad(net(x), [x, *parameters.values()], grad)
        return grad + dx, dict(zip(parameters, found))


class Marked(Op):
    def forward(self, x: Tensor, fixed: NoGrad[nn.Linear], norm: Mut[nn.BatchNorm1d]) -> Tensor:
        assert_type(fixed.in_features, int)
        return norm.forward(fixed.forward(x))


def modules_keep_their_classes(x: Tensor, linear: nn.Linear, norm: nn.BatchNorm1d) -> None:
    assert_type(Residual()(x, linear), Tensor)
    assert_type(Marked.apply(x, linear, norm), Tensor)

    Residual.apply(x, torch.sin)  # error
    Marked()(x, norm, norm)  # error
