import torch
from torch import Tensor
from torch.export import ExportedProgram
from typing_extensions import assert_type

import declop
from declop import Fuser, Op


class Shrink(Op):
    by: float = 1.0

    def forward(self, x: Tensor) -> Tensor:
        return x / (x.abs() + self.by)

    @declop.spelling
    def with_sign(self, x: Tensor) -> Tensor:
        return x / (x * x.sign() + self.by)


def fusing(x: Tensor, program: ExportedProgram) -> None:
    fuser = Fuser(Shrink, Shrink(by=2.0), backend="aot_eager", casts=True)
    torch.compile(Shrink().with_sign, backend=fuser)
    assert_type(fuser.apply(program), ExportedProgram)
    assert_type(fuser.counts, dict[str, int])
    assert_type(Shrink().with_sign(x), Tensor)

    Fuser(torch.relu)  # error
    Fuser(Shrink, casts="yes")  # error
    fuser.apply(torch.nn.ReLU())  # error
    Shrink().with_sign("x")  # error
