"""The matrix of tests/gradients on an accelerator, where each backward pass runs on a thread of the device."""

import pytest
import torch

pytest.importorskip("numpy")


from ..gradients import uses
from ..gradients.test_matrix import GROUP_OF, W, X, assert_as_documented, plainly, together, working
from .support import compiled


@pytest.mark.parametrize("use", GROUP_OF, ids=lambda use: use.__name__)
def test_eager(accelerator, use):
    assert_as_documented(use, X.to(accelerator), W.to(accelerator))


def test_training_a_compiled_function(accelerator):
    kinds, x, w = working("reverse"), X.to(accelerator), W.to(accelerator)
    f = compiled(together(kinds), "inductor" if accelerator == "cuda" else "aot_eager")
    torch.testing.assert_close(uses.backward(f, x, w), uses.backward(plainly(kinds), x, w))
