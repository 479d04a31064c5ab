from torch import Tensor
from typing_extensions import assert_type

from declop import Dims, Needs, Op, Tangents, WithResiduals


class Loss(Op):
    def forward(self, x: Tensor, *, needs: Needs = Needs()) -> WithResiduals[Tensor, tuple[Tensor, Tensor]]:
        assert_type(needs.x, bool)
        return WithResiduals(x, (x, x))

    def cpu(self, x: Tensor) -> WithResiduals[Tensor, tuple[Tensor, Tensor]]:
        return WithResiduals(x, x)  # error

    def backward(self, grad: Tensor, residuals: tuple[Tensor, Tensor], needs: Needs) -> Tensor | None:
        return grad if needs.x else None

    def jvp(self, tangents: Tangents) -> Tensor:
        return assert_type(tangents.x, Tensor)

    def vmap(self, dims: Dims, x: Tensor) -> Tensor:
        assert_type(dims.x, bool)
        return x


class Both(Op):
    def forward(self, x: Tensor) -> WithResiduals[tuple[Tensor, int], Tensor]:
        return WithResiduals((x, x.dim()), x)


def callers_see_only_the_result(x: Tensor) -> None:
    assert_type(Loss()(x), Tensor)
    assert_type(Loss.apply(x), Tensor)
    assert_type(Both.apply(x), tuple[Tensor, int])
    assert_type(Loss().forward(x).result, Tensor)
    assert_type(Loss().forward(x).residuals, tuple[Tensor, Tensor])

    Loss.apply(x).residuals  # error
    Loss()(x, x)  # error
