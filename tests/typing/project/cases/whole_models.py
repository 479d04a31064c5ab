import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from typing_extensions import assert_type

import declop
from declop import Op, Scratch, View


class Softplus(Op):
    def forward(self, x: Tensor) -> Tensor:
        return x.exp().log1p()

    @declop.spelling
    def with_log(self, x: Tensor) -> Tensor:
        return torch.log(1 + x.exp())


class First(Op):
    def forward(self, x: Tensor, work: Scratch[Tensor]) -> View[Tensor]:
        return assert_type(work, Tensor)


def fusing(model: nn.Module, program: ExportedProgram, x: Tensor) -> None:
    fuser = declop.Fuser(Softplus, Softplus(), backend="eager", casts=True)
    torch.compile(model, backend=fuser)
    assert_type(fuser.counts, dict[str, int])
    assert_type(fuser.apply(program), ExportedProgram)
    assert_type(Softplus().with_log(x), Tensor)
    assert_type(First.apply(x, x), Tensor)

    declop.Fuser(model)  # error
    declop.Fuser(Softplus, casts="yes")  # error
    fuser.apply(model)  # error
    Softplus().with_log(x, x)  # error


def tuning(x: Tensor) -> None:
    with declop.record(max_bytes=1) as calls:
        assert_type(calls, declop.Calls)
    assert_type(calls.counts, dict[str, int])
    assert_type(calls.samples(Softplus), list[declop.testing.Sample])
    assert_type(declop.Calls.load("calls.pt"), declop.Calls)
    with declop.tune(calls, ops=[Softplus]) as tuned, declop.prefer("forward", strict=True) as nothing:
        assert_type(tuned.entries, list[dict[str, object]])
        assert_type(nothing, None)
    assert_type(declop.Tuning.load("tuning.json"), declop.Tuning)

    declop.tune("calls.pt")  # error
    declop.prefer(Softplus)  # error
