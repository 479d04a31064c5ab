"""A sparse solve. The factorisation is kept as a residual, so that the backward pass is two triangular solves."""

import torch
from scipy.sparse import csc_array
from scipy.sparse.linalg import SuperLU, splu
from torch import Tensor

import declop
from declop import NoGrad, Op, Opaque, WithResiduals


class SparseSolve(Op, linear="b"):
    """The vector x with `A x = b`, where A has `values` at the rows `indices[0]` and the columns `indices[1]`."""

    def forward(self, indices: NoGrad[Tensor], values: Tensor, b: Tensor) -> WithResiduals[Tensor, Opaque[SuperLU]]: ...

    def fake(self, indices, values, b):
        torch._check(b.dim() == 1 and b.dtype == values.dtype, lambda: "b must be a vector with the dtype of values")
        return WithResiduals(b.new_empty(b.shape), None)

    @declop.kernel("cpu", numpy=True)
    def cpu(self, indices, values, b):
        lu = splu(csc_array((values, tuple(indices)), shape=(len(b), len(b))))
        return WithResiduals(lu.solve(b), lu)

    @declop.kernel("cpu", numpy=True, backward=True)
    def backward_cpu(self, grad, indices, result, residuals):
        grad_b = residuals.solve(grad, trans="H")
        return -grad_b[indices[0]] * result[indices[1]].conj(), grad_b

    def backward(self, grad, indices, values, result):
        """The same in differentiable code, for forward mode and higher orders. It factorises again."""
        grad_b = self(indices.flip(0), values.conj(), grad)
        return -grad_b[indices[0]] * result[indices[1]].conj(), grad_b

    def samples(self, device):
        indices = torch.tensor([[0, 1, 2, 0, 2], [0, 1, 2, 1, 0]], device=device)
        yield indices, torch.tensor([3.1, 2.2, 4.3, 0.7, -1.4], device=device), torch.randn(3, device=device)
