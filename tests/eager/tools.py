import contextlib

import pytest
import torch

from ..support import generally, past_first_calls, through_dispatcher


@contextlib.contextmanager
def profiled_steadily():
    with past_first_calls(), through_dispatcher():
        yield


every_path = pytest.mark.parametrize(
    "path",
    [contextlib.nullcontext, past_first_calls, profiled_steadily, generally],
    ids=["first calls", "generated", "dispatcher", "general"],
)


def leaf(*values):
    return torch.tensor(values or (1.0, 2.0, 3.0), dtype=torch.float64, requires_grad=True)


def grad(y, x, **keywords):
    return torch.autograd.grad(y.sum(), x, allow_unused=True, **keywords)[0]


def through_numpy(function, *tensors):
    return torch.as_tensor(function(*(tensor.detach().numpy() for tensor in tensors)))
