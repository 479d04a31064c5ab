"""Files that the first release with recording and tuning wrote still open."""

from pathlib import Path

import pytest
import torch

import declop

from .stored import Affine, ran

FOLDER = Path(__file__).parent


def test_stored_calls_open():
    calls = declop.Calls.load(FOLDER / "stored_calls.pt")
    first, second = calls.samples(Affine)
    assert calls.counts == {"stored_calls::affine": 4} and (first.kwargs, second.kwargs) == (
        {"shift": 0.5},
        {"shift": 0},
    )
    x, (weight, again, column), generator = first.args
    assert torch.equal(x, torch.arange(12.0).reshape(3, 4).t()) and x.stride() == (1, 4) and generator is None
    assert weight is again and weight.requires_grad and weight.tolist() == [1, 2, 3]
    assert column.tolist() == [1, 5, 9] and column.data_ptr() == x.data_ptr() + 4
    assert second.args[0].dtype is torch.bfloat16 and second.args[2].initial_seed() == 7


def test_a_stored_tuning_opens():
    tuning = declop.Tuning.load(FOLDER / "stored_tuning.json")
    ran.clear()
    with pytest.warns(declop.DeclopWarning, match="no NVIDIA H9000"), tuning:
        for shift, rows, dtype in [(0.5, 8, None), (0.5, 9, None), (0.0, 8, None), (0.0, 100, torch.bfloat16)]:
            Affine(shift=shift)(torch.ones(rows, 3, dtype=dtype), [torch.ones(3)])
        for rows in (4, 5):
            Affine()(torch.ones(rows, 3, requires_grad=True), [torch.ones(3)]).sum().backward()
    assert ran[:4] == ["narrow", "wide", "wide", "forward"]
    assert [name for name in ran if "backward" in name] == ["backward", "wide_backward"]
