"""One function of a module, written as an op in each way. The same code on a deep copy of the module is the oracle."""

import copy

import torch
from torch import Tensor, func, nn

from declop import Op


def plain(x, net):
    return x + net(net(x).sin())


def by_autograd(grad, x, net):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        found = torch.autograd.grad(plain(x, net), [x, *net.parameters()], grad)
    return found[0], dict(zip(dict(net.named_parameters()), found[1:]))


class Derived(Op, namespace="module_arguments"):
    def forward(self, x: Tensor, net: nn.Module) -> Tensor:
        return plain(x, net)


class RunsOnce(Derived, recompute=False):
    pass


class ByAutograd(Derived):
    def backward(self, grad, x, net):
        return by_autograd(grad, x, net)


class ByKernel(Derived):
    def backward_cpu(self, grad, x, net):
        return by_autograd(grad, x, net)


class ByTransform(Derived):
    def backward(self, incoming, x, net):
        def function(x, parameters):
            return plain(x, lambda y: func.functional_call(net, parameters, (y,)))

        return func.vjp(function, x, dict(net.named_parameters()))[1](incoming)


OPS = [Derived, RunsOnce, ByAutograd, ByKernel, ByTransform]


class Model(nn.Module):
    def __init__(self, function, net):
        super().__init__()
        self.function, self.net = function, net

    def forward(self, x):
        return self.function(x, self.net)


def models(op, net):
    """The op and the plain code, each with a module of its own."""
    return Model(op.apply, net.double()), Model(plain, copy.deepcopy(net))


def mlp(*middle):
    """The last layer shares its weight with the first, and has a frozen bias."""
    net = nn.Sequential(nn.Linear(3, 3), *middle, nn.Tanh(), nn.Linear(3, 3))
    net[-1].weight = net[0].weight
    net[-1].bias.requires_grad_(False)
    return net


class Averaging(nn.Module):
    """It assigns to one buffer, writes to another, and only reads the third."""

    def __init__(self):
        super().__init__()
        for name in ("mean", "calls", "mask"):
            self.register_buffer(name, torch.ones(3))

    def forward(self, x):
        result = (x * self.mask).mul_(self.mean) * self.calls.clone()
        if self.training:
            self.mean = 0.5 * self.mean + 0.5 * x.detach().mean(0)
            self.calls += 1
        return result


def blend(average, value):
    average.data.lerp_(value.detach(), 0.5)


class ThroughData(Averaging):
    def forward(self, x):
        blend(self.mean, x.mean(0))
        return x * self.mean.clone()


def batch(*shape):
    return torch.randn(*shape, 4, 3, dtype=torch.float64)


def step(model, x, between=lambda model: None):
    """The result, all gradients, and the state afterwards."""
    x = x.clone().requires_grad_()
    model.zero_grad()
    result = model(x)
    between(model)
    result.sin().sum().backward()
    return result, x.grad, [p.grad for p in model.parameters()], list(model.state_dict().values())
