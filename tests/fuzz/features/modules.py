"""Ops that take an `nn.Module`. It computes the body, and `functional_call` makes y one of its parameters."""

import torch
from torch import Tensor, func, nn

from declop import Op

from ..bodies import tupled
from ..kinds import Pair, kind


class Layer(nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn, self.y = fn, nn.Parameter(torch.empty(0))

    def forward(self, x):
        return self.fn(x, self.y)


class Decaying(Layer):
    """Each call halves a buffer, which the result depends on."""

    def __init__(self, fn):
        super().__init__(fn)
        self.register_buffer("level", torch.empty(0))

    def forward(self, x):
        results = self.fn(x * self.level.clone(), self.y.clone())
        self.level.mul_(0.5)
        return results


class Caller(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, function, x):
        return function(x, self.net)


def calling(op, body):
    caller = Caller(Layer(body.fn))
    return Pair(op, lambda x, net: net(x), lambda f, x, y: func.functional_call(caller, {"net.y": y}, (f, x)))


def takes_module(body):
    class TakesModule(Op, abstract=True):
        def forward(self, x: Tensor, net: nn.Module) -> body.annotation:
            return net(x)

    return TakesModule


def module_kind(**traits):
    return kind(class_only=True, exports=False, **traits)


@module_kind(forward_only=True)
def module(body, name):
    class Derived(takes_module(body), name=name):
        pass

    return calling(Derived, body)


@module_kind()
def module_backward(body, name):
    class Written(takes_module(body), name=name):
        def backward(self, grad, x, net):
            dx, dy = body.vjp(x, net.y, grad)
            return dx, {"y": dy}

    return calling(Written, body)


@module_kind()
def module_autograd(body, name):
    class RunsAutograd(takes_module(body), name=name):
        def backward(self, grad, x, net):
            pairs = [pair for pair in zip(tupled(net(x)), tupled(grad)) if pair[0].requires_grad]
            results, grads = zip(*pairs)
            dx, dy = torch.autograd.grad(results, [x, *net.parameters()], grads, allow_unused=True)
            return dx, {"y": dy}

    return calling(RunsAutograd, body)


@module_kind(writes=True)
def module_buffer(body, name):
    class Updates(takes_module(body), name=name):
        pass

    def call(function, x, y):
        level = torch.ones_like(x)
        return *tupled(func.functional_call(caller, {"net.y": y, "net.level": level}, (function, x))), level

    caller = Caller(Decaying(body.fn))
    return Pair(Updates, lambda x, net: net(x), call)
