"""One AOTInductor package, since each takes long to compile, run here and in a new process."""

import pytest
import torch
from torch import Tensor, nn
from torch.testing import assert_close

from declop import ContractError, Mut

from ..support import run_python
from .library import Accumulate, Activate, Base, Config, Decay, Mode, Norm


class Put(Base):
    def forward(self, out: Mut[Tensor], x: Tensor, peak: Mut[Tensor] | None = None) -> None:
        out.copy_(x)


class Roll(Base):
    def forward(self, source: Tensor, target: Mut[Tensor]) -> None:
        for index in range(len(source)):
            target[index] = source[index - 1]


class Turned(Base):
    def forward(self, x: Tensor, out: Mut[Tensor] | None = None) -> Tensor:
        return (x + 1).T.contiguous().T if len(x) < 50 else x.double()

    def fake(self, x, out=None):
        return x.new_empty(x.shape)


class Options(Base):
    def forward(
        self, x: Tensor, dims: list[int], more: list[Tensor], scales: list[float], flags: list[bool], dtype: torch.dtype
    ) -> tuple[Tensor, Tensor | None, int]:
        return (x + sum([*dims, *more, *scales, *flags])).to(dtype), None, x.shape[0]


class Kept(Base):
    def forward(self, x: Tensor) -> Tensor:
        return x[x > 0]


class Served(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.linspace(1, 2, 4))
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x, cache):
        left, right = Activate.apply(Norm(eps=0.5)(x, self.weight), Config(Mode.TANH, self.weight)).parts
        board = x.new_zeros(2, x.shape[0], 4)
        Put.apply(board[0, :, :2], left)
        Put.apply(board[1, :, 2:], right + 10)
        Put.apply(cache[1, 1 : x.shape[0] + 1], Turned.apply(x))
        Roll.apply(board[1].clone(), board[1])
        Roll.apply(cache[1, :-1], cache[1, 1:])
        Accumulate.apply(self.total, x)
        wide, _, rows = Options.apply(x, [], [], [], [], torch.float64)
        wide = Options.apply(wide, [rows, 1], [x], [0.5], [True], torch.float32)[0] + Kept.apply(x).sum()
        return wide, board, Decay.apply([board[1, 1:]])[0], self.total + 1


def assert_like_eager(package):
    loaded, model = torch._inductor.aoti_load_package(str(package)), Served()
    ours, theirs = torch.zeros(2, 65, 4), torch.zeros(2, 65, 4)
    for rows in (3, 7, 3, 20):
        x = torch.randn(rows, 4)
        with torch.no_grad():
            assert_close((*loaded(x, ours), ours), (*model(x, theirs), theirs))
    return loaded


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    shapes = {0: torch.export.Dim("rows", min=3, max=60)}, None
    program = torch.export.export(Served(), (torch.randn(5, 4), torch.zeros(2, 65, 4)), dynamic_shapes=shapes)
    path = str(tmp_path_factory.mktemp("aot_inductor") / "model.pt2")
    return torch._inductor.aoti_compile_and_package(program, package_path=path)


def test_dynamic_shapes_views_and_writes(package):
    assert_like_eager(package)


def test_a_new_process_needs_only_the_library(package):
    run_python(source=f"from {__name__} import assert_like_eager; assert_like_eager({package!r})")


def test_a_result_that_differs_from_the_fake_stops_the_run(package, capfd):
    loaded = torch._inductor.aoti_load_package(package)
    with pytest.raises((ContractError, RuntimeError)) as caught:
        loaded(torch.randn(55, 4), torch.zeros(2, 65, 4))
    assert "traced code assumes" in str(caught.value) + capfd.readouterr().err
