"""A neural ODE. Its adjoint recovers each state by stepping back in time, so memory does not grow with the steps."""

import torch
from torch import Tensor, nn

from declop import Op


def runge_kutta(net: nn.Module, y: Tensor, dt: float) -> Tensor:
    k1 = net(y)
    k2 = net(y + dt / 2 * k1)
    k3 = net(y + dt / 2 * k2)
    return y + dt / 6 * (k1 + 2 * k2 + 2 * k3 + net(y + dt * k3))


class NeuralODE(Op):
    """The solution of `dy/dt = net(y)` after `time`. The gradient is only as exact as stepping back is."""

    time: float = 1.0
    steps: int = 16

    def forward(self, y: Tensor, net: nn.Module) -> Tensor:
        for _ in range(self.steps):
            y = runge_kutta(net, y, self.time / self.steps)
        return y

    def fake(self, y, net):
        return torch.empty_like(y)

    def backward(self, grad, y, net, result):
        """Naming `y` saves it, so that `forward` can supply second derivatives."""
        dt, parameters = self.time / self.steps, dict(net.named_parameters())
        y, totals = result, dict.fromkeys(parameters, 0)
        for _ in range(self.steps):
            y = runge_kutta(net, y, -dt).detach().requires_grad_()
            with torch.enable_grad():
                stepped = runge_kutta(net, y, dt)
            grad, *found = torch.autograd.grad(stepped, [y, *parameters.values()], grad, materialize_grads=True)
            totals = {name: total + each for (name, total), each in zip(totals.items(), found)}
        return grad, totals

    def samples(self, device):
        yield torch.randn(4, 2, device=device), nn.Sequential(nn.Linear(2, 2), nn.Tanh()).to(device)
