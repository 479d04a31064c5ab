import numpy as np
import pytest
import torch


def numbers(requires_grad=True):
    return torch.tensor([1.0, 2.0, 3.0], dtype=torch.float64, requires_grad=requires_grad)


def through_numpy(function, *tensors):
    return torch.from_numpy(np.asarray(function(*(tensor.detach().numpy() for tensor in tensors))))


def gradient(f, x, **keywords):
    return torch.autograd.grad(f(x).sum(), x, **keywords)[0]


def second(f, x):
    return gradient(lambda x: gradient(f, x, create_graph=True), x)


def compiled(f, **keywords):
    return torch.compile(f, **{"backend": "aot_eager", "fullgraph": True, **keywords})


eager_and_compiled = pytest.mark.parametrize("run", [lambda f: f, compiled], ids=["eager", "compiled"])
