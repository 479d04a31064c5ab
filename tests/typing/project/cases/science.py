import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from typing_extensions import assert_type

import declop
from declop import Op


class Sum(Op, namespace="cases", linear="x", gufunc="(n)->(n)"):
    def forward(self, x: Tensor) -> Tensor:
        return x.cumsum(-1)

    @declop.kernel("cpu", numpy=True)
    def cpu(self, x: NDArray[np.float64]) -> NDArray[np.float64]:
        return x


@declop.kernel("cpu", of=Sum, numpy=True, priority=1)
def on_arrays(op: Sum, x: NDArray[np.float64]) -> NDArray[np.float64]:
    return x


@declop.kernel("cpu", of=Sum, numpy=True, backward=True)
def adjoint(op: Sum, grad: NDArray[np.float64]) -> NDArray[np.float64]:
    return grad


@declop.kernel("cpu", of=Sum, priority=2)  # error
def without_the_option(op: Sum, x: NDArray[np.float64]) -> NDArray[np.float64]:
    return x


def calls(x: Tensor, array: NDArray[np.float64]) -> None:
    assert_type(Sum.apply(x), Tensor)
    assert_type(on_arrays(Sum(), array), NDArray[np.float64])
    assert_type(adjoint(Sum(), array), NDArray[np.float64])

    declop.kernel("cpu", numpy="yes")  # error


class SeveralNames(Op, linear=("x", "y")):  # error: ty
    pass
