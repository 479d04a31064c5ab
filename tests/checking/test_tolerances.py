"""Rounding passes and a few units in the last place more do not, whatever the values and the dtype."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from declop._compare.closeness import Reference, Tolerance

dtypes = st.sampled_from([torch.bfloat16, torch.float16, torch.float32, torch.float64])


def layer_norm_by_steps(x):
    centred = x - x.mean(-1, keepdim=True)
    return centred / (centred * centred).mean(-1, keepdim=True).add(1e-5).sqrt()


PAIRS = [
    (lambda x: torch.nn.functional.layer_norm(x, x.shape[-1:]), layer_norm_by_steps),
    (torch.nn.functional.silu, lambda x: x / (1 + (-x).exp())),
    (lambda x: x.logsumexp(-1), lambda x: (x - x.amax(-1, keepdim=True)).exp().sum(-1).log() + x.amax(-1)),
    (lambda x: (x * x.flip(-1)).sum(), lambda x: x.double().flatten().dot(x.flip(-1).double().flatten()).to(x.dtype)),
    (lambda x: x @ x.T, lambda x: (x[:, None] * x[None]).sum(-1)),
]


def differs(reference, kernel, x):
    expected = Reference("forward", lambda point: {"result": reference(point["x"])}, {"x": x}, Tolerance())
    return expected.difference({"result": kernel(x)})


def draw(seed, rows, columns, dtype):
    return torch.randn(rows, columns, dtype=torch.float64, generator=torch.Generator().manual_seed(seed)).to(dtype)


@pytest.mark.parametrize("pair", range(len(PAIRS)))
@given(st.integers(0, 10**6), st.integers(1, 9), st.integers(2, 200), dtypes)
def test_another_order_of_operations_passes(pair, seed, rows, columns, dtype):
    reference, kernel = PAIRS[pair]
    x = draw(seed, rows, columns, dtype)
    assert differs(reference, kernel, x) is None
    assert differs(kernel, reference, x) is None


@given(st.integers(0, 10**6), dtypes)
def test_a_small_factor_is_caught(seed, dtype):
    error = {torch.bfloat16: 0.03, torch.float16: 0.004, torch.float32: 2e-5, torch.float64: 1e-11}[dtype]
    reference, kernel = PAIRS[0]
    assert differs(reference, lambda x: (kernel(x.double()) * (1 + error)).to(dtype), draw(seed, 8, 32, dtype))


@given(st.integers(0, 10**6), st.integers(0, 4095), dtypes)
def test_one_wrong_element_is_caught_and_located(seed, index, dtype):
    def kernel(x):
        y = x.tanh()
        y.view(-1)[index] += 0.1
        return y

    assert f"at [{index // 64}, {index % 64}]" in differs(torch.tanh, kernel, draw(seed, 64, 64, dtype)).text


def test_the_fill_value_of_a_mask_does_not_loosen_the_rest():
    mask = torch.ones(8, 8, dtype=torch.bool).triu(1)
    x = draw(0, 8, 8, torch.float32)
    assert differs(lambda x: x.masked_fill(mask, -1e9), lambda x: (1.01 * x).masked_fill(mask, -1e9), x)


def test_nan_and_infinity_must_be_in_the_same_places():
    x = torch.tensor([[-1.5, 0.0, 2.5]])
    assert differs(torch.log, lambda x: x.double().log().float(), x) is None
    assert differs(torch.log, lambda x: x.abs().log(), x)
    assert differs(torch.log, lambda x: x.log().nan_to_num(torch.nan), x)


def test_large_integers_are_compared_exactly():
    assert differs(lambda x: x + 2**60, lambda x: x + 2**60 + 1, torch.arange(4))
