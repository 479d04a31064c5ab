"""The example ops beside the same functions in plain torch, for the tests of the C++ and of the Triton kernels."""

import torch
import torch.nn.functional as F
from fusedops import AddRMSNorm, Rotary
from torch.testing import assert_close


def strided(*shape, dtype=torch.float32):
    return torch.randn(*shape, 2, dtype=dtype)[..., 0]


def outcome(function, inputs, cotangents=None):
    """The results, and the gradients for random cotangents."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    results = function(*leaves)
    cotangents = cotangents or [torch.randn_like(result) for result in results]
    return (results, torch.autograd.grad(results, leaves, cotangents)), cotangents


def assert_same_function(actual, expected, *inputs, **tolerances):
    wanted, cotangents = outcome(expected, inputs)
    assert_close(outcome(actual, inputs, cotangents)[0], wanted, **tolerances)


def norm_in_place(x, residual, weight):
    residual = residual.clone()
    return AddRMSNorm(eps=0.01)(x, residual, weight), residual


def norm_by_torch(x, residual, weight):
    return F.rms_norm(x + residual, weight.shape, weight, 0.01), x + residual


def rotary_pair(angles):
    def in_place(q, k):
        q, k = q.clone(), k.clone()
        Rotary.apply(q, k, angles.cos(), angles.sin())
        return q, k

    def by_complex_numbers(*tensors):
        turned = [torch.complex(*x.chunk(2, -1)) * (1j * angles[:, None]).exp() for x in tensors]
        return tuple(torch.cat([z.real, z.imag], -1) for z in turned)

    return in_place, by_complex_numbers
