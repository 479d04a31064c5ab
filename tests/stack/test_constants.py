"""Real tensors that a traced method finds outside its arguments."""

import torch
from torch._subclasses import FakeTensorMode

from declop._torch import constants


def test_asking_for_writes_ends_even_if_the_fake_mode_is_turned_off():
    """torch leaves it off after some of its errors, as for `quantile` in forward mode."""
    table = torch.ones(2)
    with FakeTensorMode(), torch._C._DisableTorchDispatch(), constants.lifting(None) as lifted:
        table.sin()
        assert not lifted.has_written()
        table.mul_(2)
        assert lifted.has_written()
