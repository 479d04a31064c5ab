import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from typing_extensions import assert_type

import declop
from declop import Op, WithResiduals


class Norm(Op):
    eps: float = 1e-6

    def forward(self, x: Tensor, weight: Tensor, *, dim: int = -1) -> Tensor:
        return x

    @declop.kernel("cuda", priority=10, when=lambda op, x, weight, dim: True)
    def persistent(self, x: Tensor, weight: Tensor, *, dim: int) -> Tensor:
        return x


class Child(Norm):
    extra: int = 0


class Saving(Op):
    size: int

    def forward(self, x: Tensor) -> WithResiduals[Tensor, Tensor]:
        return WithResiduals(x, x)


class Boxed(Tensor):
    pass


def is_small(op: Norm, x: Tensor, weight: Tensor, *, dim: int) -> bool:
    return x.numel() < 10


@declop.kernel("xpu", of=Norm, priority=1, when=is_small)
def agrees(op: Norm, x: Tensor, weight: Tensor, *, dim: int = -1) -> Tensor:
    return x


@declop.kernel(torch.device("mps"), of=Child)
def of_an_inherited_forward(op: Child, x: Tensor, weight: Tensor, *, dim: int = -1) -> Tensor:
    return x + op.extra


@declop.kernel("xpu", of=Saving)
def with_residuals(op: Saving, x: Tensor) -> WithResiduals[Tensor, Tensor]:
    return WithResiduals(x, x)


@declop.kernel(Boxed, of=Norm)
def for_a_subclass(op: Norm, x: Boxed, weight: Tensor, *, dim: int) -> Boxed:
    return x


@declop.kernel(TorchDispatchMode, of=Norm)
def for_a_mode(op: Norm, x: Tensor, weight: Tensor, *, dim: int, mode: TorchDispatchMode) -> Tensor:
    return x


@declop.kernel("xpu", of=Norm)  # error
def wrong_order(op: Norm, weight: Tensor, x: Tensor, *, dim: int = -1) -> Tensor:
    return x


@declop.kernel("xpu", of=Norm)  # error
def one_short(op: Norm, x: Tensor, *, dim: int = -1) -> Tensor:
    return x


@declop.kernel("xpu", of=Norm)  # error
def wrong_type(op: Norm, x: Tensor, weight: float, *, dim: int = -1) -> Tensor:
    return x


@declop.kernel("xpu", of=Norm)  # error
def wrong_op(op: Saving, x: Tensor, weight: Tensor, *, dim: int = -1) -> Tensor:
    return x


@declop.kernel("xpu", of=Saving)  # error
def without_residuals(op: Saving, x: Tensor) -> Tensor:
    return x


def kernels_stay_functions(x: Tensor) -> None:
    assert_type(agrees(Norm(), x, x), Tensor)
    assert_type(Norm().persistent(x, x, dim=0), Tensor)
    declop.unregister(agrees)

    agrees(Norm(), x)  # error
    declop.kernel(3)  # error
    declop.kernel("cpu", priority="high")  # error
    declop.kernel("cpu", of=Tensor)  # error


@declop.kernel("cuda", of=Norm, requires=["triton"], dtypes=(torch.float16, torch.bfloat16), contiguous=True)
def fills(op: Norm, x: Tensor, weight: Tensor, *, dim: int = -1, out: Tensor) -> None:
    pass


class Writes(Op):
    def forward(self, x: declop.Mut[Tensor]) -> None:
        pass


@declop.kernel("cuda", of=Writes)  # error
def has_nothing_to_fill(op: Writes, x: Tensor, *, out: Tensor) -> None:
    pass


@declop.kernel("cuda", of=Norm, backward=True, deterministic=False, when=lambda op, grad: declop.Unsupported("no"))
def vendor_backward(op: Norm, grad: Tensor) -> tuple[Tensor, None]:
    return grad, None


def options_and_blocks(x: Tensor) -> None:
    assert_type(vendor_backward(Norm(), x), tuple[Tensor, None])
    assert_type(declop.into(x, Norm())(x, x, dim=0), Tensor)
    assert_type(declop.into(x, Saving(size=1))(x), Tensor)
    with declop.prefer("triton", "forward", strict=True):
        pass

    declop.into(x, Norm())(x)  # error
    declop.prefer(["triton"])  # error
    declop.kernel("cpu", dtypes="float16")  # error
    declop.kernel("cpu", contigous=True)  # error: mypy pyright pyrefly
