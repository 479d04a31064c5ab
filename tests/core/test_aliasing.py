"""Overlap, held against NumPy's exact answer."""

import itertools

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from declop._dispatch import aliasing

SLICES = st.builds(slice, st.integers(0, 5), st.integers(1, 6), st.integers(1, 3))


@settings(max_examples=200)
@given(st.lists(st.tuples(SLICES, SLICES, st.booleans(), st.booleans()), min_size=2, max_size=4))
def test_overlap_of_views(picks):
    base = torch.zeros(6, 6)
    views = [(base.view(torch.int16) if narrow else base)[rows, columns] for rows, columns, narrow, _ in picks]
    written = [flag for *_, flag in picks]
    expected = [
        (i, j)
        for i, j in itertools.combinations(range(len(views)), 2)
        if (written[i] or written[j]) and np.shares_memory(views[i].numpy(), views[j].numpy())
    ]
    assert aliasing.find_overlap(views, written) in (expected or [None])


@settings(max_examples=200)
@given(st.lists(st.tuples(st.integers(0, 20), st.integers(1, 6)), min_size=2, max_size=6))
def test_a_borrowed_result_is_copied_exactly_when_it_shares_memory(stretches):
    array = np.zeros(30)
    tensors = [torch.from_numpy(array[start : start + length]) for start, length in stretches]
    half = len(tensors) // 2
    taken = tensors[:half]
    for before, after in zip(tensors[half:], aliasing.clone_if_aliased(tensors[half:], taken)):
        assert (after is not before) == any(np.shares_memory(before.numpy(), other.numpy()) for other in taken)
        taken = [*taken, after]
