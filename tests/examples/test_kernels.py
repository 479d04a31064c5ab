"""Each kernel of the example library, against code that shares nothing with it."""

import math

import pytest
import torch
import torch.nn.functional as F
from fusedops import (
    NMS,
    AddRMSNorm,
    Attention,
    CacheWrite,
    Granularity,
    LinearCrossEntropy,
    Quantize,
    RMSNorm,
    Rotary,
    SwiGLU,
    backends,
)
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import declop

from .references import assert_same_function, norm_by_torch, norm_in_place, outcome, rotary_pair, strided

DTYPES = [torch.float32, torch.float64]


@pytest.fixture(params=["cpp", "forward"])
def kernel(request):
    if request.param == "cpp" and backends.build.library() is None:
        pytest.skip("needs a C++ compiler")
    return request.param


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(37,), (2, 3, 19), (0, 4)])
def test_add_rms_norm(kernel, dtype, shape):
    inputs = strided(*shape, dtype=dtype), strided(*shape, dtype=dtype), strided(shape[-1], dtype=dtype)
    with declop.use(AddRMSNorm, kernel):
        assert_same_function(norm_in_place, norm_by_torch, *inputs)
        expected = norm_by_torch(*inputs)
        assert_close((AddRMSNorm(eps=0.01)(*inputs), inputs[1]), expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(37,), (2, 3, 19), (0, 4)])
def test_rms_norm(kernel, dtype, shape):
    fused, plain = (lambda x, w: (RMSNorm(eps=0.01)(x, w),)), (lambda x, w: (F.rms_norm(x, w.shape, w, 0.01),))
    with declop.use(RMSNorm, kernel):
        assert_same_function(fused, plain, strided(*shape, dtype=dtype), strided(shape[-1], dtype=dtype))


@pytest.mark.parametrize("dtype", DTYPES)
def test_rotary(kernel, dtype):
    q, k, angles = strided(2, 5, 3, 18, dtype=dtype), strided(2, 5, 1, 18, dtype=dtype), strided(5, 9, dtype=dtype)
    in_place, reference = rotary_pair(angles)
    with declop.use(Rotary, kernel):
        assert_same_function(in_place, reference, q, k)
        expected = reference(q, k)
        Rotary.apply(q, k, angles.cos(), angles.sin())
    assert_close((q, k), expected)


@pytest.mark.parametrize("dtype", DTYPES)
def test_swiglu_over_the_whole_range(kernel, dtype):
    gate = torch.cat([torch.linspace(-120, 120, 4001), torch.tensor([-1e30, 1e30, math.nan])]).to(dtype)
    with declop.use(SwiGLU, kernel):
        fused, plain = (lambda g, u: (SwiGLU.apply(g, u),)), (lambda g, u: (F.silu(g) * u,))
        assert_same_function(fused, plain, gate, strided(len(gate), dtype=dtype), equal_nan=True)


def test_second_derivatives_pass_through_backward_kernels():
    x, residual, weight = (torch.randn(s, dtype=torch.float64, requires_grad=True) for s in [(2, 3), (2, 3), 3])
    assert torch.autograd.gradgradcheck(norm_in_place, (x, residual, weight))
    assert torch.autograd.gradgradcheck(SwiGLU(), (x, residual))


def test_one_setting_turns_the_compiled_kernels_off(monkeypatch):
    monkeypatch.setattr(backends.cpp, "_function", None)
    with declop.prefer("forward"):
        assert_same_function(norm_in_place, norm_by_torch, torch.randn(3, 8), torch.randn(3, 8), torch.randn(8))


def test_a_kernel_fills_a_row_of_the_callers_buffer(kernel):
    gate, up, rows = strided(5), strided(5), torch.zeros(2, 5)
    with declop.prefer(kernel, strict=True):
        declop.into(rows[1], SwiGLU())(gate, up)
    assert_close(rows, torch.stack([torch.zeros(5), F.silu(gate) * up]))


def test_explain_says_why_a_compiled_kernel_does_not_run():
    assert "not cpp: it takes float32 or float64, but gate is" in declop.explain(SwiGLU, *torch.ones(2, 3).half())
    assert "not cpp: its tensors must have one" in declop.explain(SwiGLU, torch.ones(3), torch.ones(3).double())


def test_half_precision_falls_to_forward():
    inputs = [torch.randn(shape).bfloat16() for shape in [(3, 8), (3, 8), 8]]
    found, cotangents = outcome(norm_in_place, inputs)
    expected = outcome(norm_by_torch, [t.float() for t in inputs], [t.float() for t in cotangents])[0]
    assert {tensor.dtype for part in found for tensor in part} == {torch.bfloat16}
    assert_close(found, expected, check_dtype=False, atol=0.03, rtol=0.02)


@pytest.mark.parametrize("name", ["chunked", "forward"])
@pytest.mark.parametrize("target", [[3, 0, -100, 6, 3], [-100] * 5])
def test_linear_cross_entropy(name, target):
    target = torch.tensor(target)
    with declop.use(LinearCrossEntropy, name):
        assert_same_function(
            lambda hidden, weight: (LinearCrossEntropy(chunk=2)(hidden, weight, target),),
            lambda hidden, weight: (F.cross_entropy(hidden @ weight.T, target),),
            strided(5, 4),
            strided(7, 4),
            equal_nan=True,
        )


def test_the_loss_keeps_only_the_gradient_that_is_needed_and_consumes_it():
    hidden, weight, saved = torch.randn(5, 4, requires_grad=True), torch.randn(7, 4), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        loss = LinearCrossEntropy.apply(hidden, weight, torch.arange(5))
    assert [tensor.shape for tensor in saved if tensor.numel()] == [hidden.shape]
    loss.backward(retain_graph=True)
    with pytest.raises(declop.ContractError, match="second time"):
        loss.backward()


reach = st.none() | st.integers(0, 4)


@given(st.tuples(reach, reach), st.integers(1, 6), st.integers(0, 4), st.integers(1, 7), st.sampled_from([None, 0.3]))
def test_attention(window, queries, earlier, block, scale):
    left, right = (math.inf if side is None else side for side in window)
    keys = range(queries + earlier)
    mask = torch.tensor([[-left <= key - (query + earlier) <= right for key in keys] for query in range(queries)])

    def by_torch(q, k, v):
        scores = q @ k.repeat_interleave(2, 1).mT * (scale or 3**-0.5)
        output = F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
        return output, scores.masked_fill(~mask, -math.inf).logsumexp(-1)

    inputs = [strided(2, *shape, 3, dtype=torch.float64) for shape in [(4, queries), (2, len(keys)), (2, len(keys))]]
    op = Attention(window=window, scale=scale, block=block, return_lse=True)
    for name in ["blockwise", "forward"]:
        with declop.use(Attention, name):
            assert_same_function(lambda *qkv: tuple(op(*qkv)), by_torch, *inputs)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("left", [None, 0, 70, 500])
def test_attention_for_one_query(dtype, left):
    if backends.build.library() is None:
        pytest.skip("needs a C++ compiler")
    q, k = 3 * strided(2, 6, 1, 19, dtype=dtype), torch.randn(2, 150, 2, 19, dtype=dtype).transpose(1, 2)
    seen = torch.arange(150)[None] >= 149 - (149 if left is None else left)
    with declop.use(Attention, "decode"):
        assert_same_function(
            lambda *qkv: Attention(window=(left, 0))(*qkv)[:1],
            lambda *qkv: (F.scaled_dot_product_attention(*qkv, seen, enable_gqa=True),),
            *(q, k, strided(2, 2, 150, 19, dtype=dtype)),
        )


def test_attention_drops_the_same_weights_in_both_passes():
    def seeded(*qkv):
        torch.manual_seed(1)
        return Attention(dropout=0.4, block=2, window=(2, 1))(*qkv).output

    assert torch.autograd.gradcheck(seeded, [torch.randn(1, 2, 5, 2).double().requires_grad_() for _ in "qkv"])


def test_attention_dropout_is_fair_and_fresh():
    zeros, identity = torch.zeros(1, 8, 64, 64), torch.eye(64).expand(1, 8, 64, 64)
    first, second = (Attention(dropout=0.25, block=24)(zeros, zeros, identity).output * 64 for _ in range(2))
    assert_close(first.unique(), torch.tensor([0, 1 / 0.75]))
    dropped = first == 0
    assert dropped.float().mean() == pytest.approx(0.25, abs=0.01)
    for other in [second == 0, dropped.mT, *(dropped.roll(1, dim) for dim in (1, 2, 3))]:
        assert (dropped & other).float().mean() == pytest.approx(0.25**2, abs=0.01)


def test_cache_write(kernel):
    key, value, caches, slots = strided(4, 2, 3), strided(4, 2, 3), torch.randn(2, 3, 5, 2, 3), [7, -1, 0, 14]
    expected = caches.clone()
    for token, slot in enumerate(slots):
        if slot >= 0:
            expected[:, slot // 5, slot % 5] = torch.stack([key[token], value[token]])
    with declop.use(CacheWrite, kernel):
        CacheWrite.apply(key, value, caches[0], caches[1], torch.tensor(slots))
        with pytest.raises(IndexError, match="out of bounds"):
            CacheWrite.apply(key, value, caches[0], caches[1], torch.tensor([7, -1, 0, 15]))
    assert torch.equal(caches, expected)


def test_quantize():
    x = torch.tensor([[254.0, -3.2, 0.9], [0.0, 0.0, 0.0], [-12.7, 5.04, 1.2]], requires_grad=True)
    by_row, whole = Quantize.apply(x), Quantize(granularity=Granularity.TENSOR)(x)
    assert by_row.codes.tolist() == [[127, -2, 0], [0, 0, 0], [-127, 50, 12]]
    assert whole.codes.tolist() == [[127, -2, 0], [0, 0, 0], [-6, 3, 1]]
    assert whole.codes.dtype is torch.int8 and whole.scale == 2 and not whole.scale.requires_grad
    assert_close(by_row.rounded, by_row.codes * by_row.scale)
    cotangent = torch.randn(3, 3)
    assert torch.equal(torch.autograd.grad(by_row.rounded, x, cotangent)[0], cotangent)


@pytest.mark.parametrize("count", [0, 1, 40])
def test_nms_against_counting_pixels(kernel, count):
    corners = torch.randint(8, (count, 2))
    boxes, scores = torch.cat([corners, corners + torch.randint(1, 7, (count, 2))], 1), torch.rand(count)
    pixels = [{(x, y) for x in range(x1, x2) for y in range(y1, y2)} for x1, y1, x2, y2 in boxes.tolist()]
    expected = []
    for box in sorted(range(count), key=lambda box: -scores[box]):
        if all(len(pixels[box] & pixels[kept]) <= 0.25 * len(pixels[box] | pixels[kept]) for kept in expected):
            expected.append(box)
    with declop.use(NMS, kernel):
        assert NMS(threshold=0.25)(boxes.float(), scores).tolist() == expected


@pytest.mark.parametrize("op", [AddRMSNorm, Rotary, SwiGLU, LinearCrossEntropy, Attention, CacheWrite, NMS])
def test_a_wrong_shape_is_refused_before_a_kernel_reads_it(op):
    sample = next(op().samples(torch.device("cpu")))
    sample = getattr(sample, "args", sample)
    for index, tensor in enumerate(sample):
        with pytest.raises(ValueError, match=f"{op.__name__} takes .* but got the shapes"):
            op.apply(*sample[:index], tensor[..., :-1], *sample[index + 1 :])
