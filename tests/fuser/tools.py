"""Ops to look for, and the comparison of fused code with the same code left as it is."""

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

from declop import Fuser, Op, WithResiduals

from ..support import Module


class RMSNorm(Op, namespace="fusing"):
    """In the order of Llama, which casts down before it applies the weight."""

    eps: float = 1e-6

    def forward(self, x: Tensor, weight: Tensor) -> WithResiduals[Tensor, Tensor]:
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        rstd = torch.rsqrt(wide.square().mean(-1, keepdim=True) + self.eps)
        return WithResiduals((wide * rstd).to(x.dtype) * weight, rstd)

    def backward_cpu(self, grad: Tensor, x: Tensor, weight: Tensor, *, residuals: Tensor) -> tuple[Tensor, Tensor]:
        normed, scaled = x * residuals, grad.to(residuals.dtype) * weight
        grad_x = residuals * (scaled - normed * (scaled * normed).mean(-1, keepdim=True))
        return grad_x.to(x.dtype), (grad * normed).sum_to_size(weight.shape).to(weight.dtype)


class SwiGLU(Op, namespace="fusing", name="swiglu"):
    def forward(self, gate: Tensor, up: Tensor) -> Tensor:
        return F.silu(gate) * up


def rstd(x, eps=1e-5):
    return torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


def norm(x, weight, eps=1e-5):
    return weight * (x * rstd(x, eps))


def tensors(*shapes, dtype=torch.float32):
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes or [(2, 3, 8), (8,)]]


def observe(function, args):
    """The results, with their strides and whether they need gradients; the arguments afterwards; the gradients."""
    leaves = [arg.detach().requires_grad_(arg.requires_grad) for arg in args]
    given = [leaf.clone() for leaf in leaves]
    torch.manual_seed(1)
    results = tree_leaves(function(*given))
    tracked = [result for result in results if result.requires_grad]
    weights = [torch.arange(result.numel()).cos().view(result.shape).to(result.dtype) for result in tracked]
    wanted = [leaf for leaf in leaves if leaf.requires_grad]
    grads = torch.autograd.grad(tracked, wanted, weights, materialize_grads=True) if tracked else ()
    return results, [(*result.stride(), result.requires_grad) for result in results], given, grads


def compiled(fuser, function, args, dynamic=False):
    torch.compiler.reset()
    return torch.compile(function, backend=fuser, fullgraph=True, dynamic=dynamic)


def exported(fuser, function, args, dynamic=False):
    shapes = (tuple([torch.export.Dim.AUTO] * arg.dim() for arg in args),) if dynamic else None
    program = torch.export.export(Module(function), tuple(arg.clone() for arg in args), dynamic_shapes=shapes)
    return fuser.apply(program).module()


def fuse(ops, function, args=None, way=compiled, backend="eager", casts=False, dynamic=False, **tolerances):
    """Assert that fusing changes nothing. Returns the number of calls that it has made, and its report."""
    args = args or tensors()
    fuser = Fuser(*ops if isinstance(ops, list) else [ops], backend=backend, casts=casts)
    fused = way(fuser, function, args, dynamic)
    actual, expected = observe(fused, args), observe(function, args)
    assert actual[1] == expected[1]
    torch.testing.assert_close(actual, expected, **tolerances or {"rtol": 1e-4, "atol": 1e-5})
    return sum(fuser.counts.values()), str(fuser)


HALF = {"rtol": 0.03, "atol": 0.06}
