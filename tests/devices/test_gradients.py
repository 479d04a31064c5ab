"""The matrix of tests/gradients on an accelerator, where each backward pass runs on a thread of the device."""

import pytest
import torch

pytest.importorskip("numpy")

from declop import MissingRuleError

from ..gradients import uses
from ..gradients.kinds import KINDS, plain
from ..gradients.test_matrix import GROUP_OF, WORKS, W, X, plainly, together, working
from .support import compiled


@pytest.mark.parametrize("use", GROUP_OF, ids=lambda use: use.__name__)
def test_eager(accelerator, use):
    x, w = X.to(accelerator), W.to(accelerator)
    expected, works = use(plain, x, w), {}
    for kind, f in KINDS.items():
        try:
            found = use(f, x.clone(), w.clone())
        except MissingRuleError:
            works[kind] = False
        else:
            torch.testing.assert_close(found, expected, msg=lambda message, kind=kind: f"{kind}: {message}")
            works[kind] = True
    assert works == {kind: row[GROUP_OF[use]] for kind, row in WORKS.items()}


def test_training_a_compiled_function(accelerator):
    kinds, x, w = working("reverse"), X.to(accelerator), W.to(accelerator)
    f = compiled(together(kinds), "inductor" if accelerator == "cuda" else "aot_eager")
    torch.testing.assert_close(uses.backward(f, x, w), uses.backward(plainly(kinds), x, w))
