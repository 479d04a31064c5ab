"""The benchmarks compare like with like. Nothing here looks at a time."""

import pytest
import torch

from benchmarks import calls, gradients, graphs, kernels, timing, unusual


@pytest.mark.parametrize("part", [calls, gradients, graphs, kernels, unusual], ids=lambda part: part.__name__)
def test_the_contestants_of_each_row_give_the_same_values(part):
    rows = list(part.rows())
    assert rows
    for row in rows:
        assert set(row.targets) < set(row.contestants)
        with row.context():
            expected = row.contestants["declop"]()
            for contestant in row.contestants.values():
                torch.testing.assert_close(contestant(), expected, msg=row.work)


def test_a_ratio_is_taken_within_each_round():
    times = timing.Times(ours=[1, 10, 4], theirs=[2, 20, 1])
    assert times.ratio("ours", "theirs") == 0.5 and times.typical("ours") == 4
