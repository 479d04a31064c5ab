import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx
from typing_extensions import assert_type

import declop


class PairFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, x: Tensor) -> tuple[Tensor, Tensor]:
        return x.sin(), x.cos()


def fast(ctx: FunctionCtx, x: Tensor) -> tuple[Tensor, Tensor]:
    return x.sin(), x.cos()


def adapted(x: Tensor) -> None:
    pair = declop.from_function(PairFunction, x, namespace="cases", surrogate=True)
    assert_type(pair.apply(x), tuple[Tensor, Tensor])
    assert_type(pair()(x), tuple[Tensor, Tensor])
    declop.kernel("cuda", of=pair)(pair.as_kernel(fast))
    declop.testing.check(pair)

    declop.from_function(torch.sin)  # error
    declop.from_function(torch.nn.ReLU)  # error
    declop.from_function(PairFunction, random="yes")  # error
