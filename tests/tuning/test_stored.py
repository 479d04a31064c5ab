"""Files that the first release with recording and tuning wrote still open."""

from pathlib import Path

import torch

import declop

from .stored import Affine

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
