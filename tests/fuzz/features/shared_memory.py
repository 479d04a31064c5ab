"""Ops whose results, residuals or workspaces are the caller's own memory."""

import torch
from torch import Tensor

from declop import Mut, Op, Scratch, View, WithResiduals

from ..bodies import tupled
from ..kinds import Pair, contiguous, kind, opaquely


def with_view(op, body):
    def call(function, x, y):
        """Uses write to results, which torch refuses for a view from a Function. So they get a product of it."""
        results, view = function(x, y)
        return *tupled(results), view * 3

    return Pair(op, lambda x, y: (body.fn(x, y), x[None]), call)


@kind(forward_only=True, class_only=True)
def view(body, name, **keywords):
    class Views(Op, name=name, **keywords):
        def forward(self, x: Tensor, y: Tensor) -> tuple[body.annotation, View[Tensor]]:
            return body.fn(x, y), x[None]

    pair = with_view(Views, body)
    # A kernel gets a copy of a conjugate view, with other strides, of which `x[None]` cannot be taken again.
    return Pair(Views, pair.plain, lambda function, x, y: pair.call(function, x.resolve_conj().resolve_neg(), y))


@kind(forward_only=True, class_only=True, runs_once=True)
def view_no_recompute(body, name):
    return view(body, name, recompute=False)


@kind(class_only=True)
def view_backward(body, name):
    """The view has another derivative than a plain one."""

    class ViewBackward(Op, name=name):
        def forward(self, x: Tensor, y: Tensor) -> tuple[tuple[Tensor, ...], View[Tensor]]:
            return tupled(opaquely(body.fn, x, y)), x

        def fake(self, x, y):
            return tupled(contiguous(body.fn(x, y))), x

        def backward(self, grad, x, y):
            dx, dy = body.vjp(x, y, body.pack(grad[0]))
            return dx + 2 * grad[1], dy

    return Pair(ViewBackward, lambda x, y: (body.fn(x, y), 2 * x - x.detach()), with_view(ViewBackward, body).call)


@kind(residuals=2)
def shared_residuals(body, name):
    class SharedResiduals(Op, name=name):
        def forward(self, x: Tensor, y: Tensor) -> WithResiduals[body.annotation, tuple[Tensor, Tensor]]:
            return WithResiduals(body.fn(x, y), (x[None], y))

        def backward(self, grad, x, y, residuals):
            return body.vjp(residuals[0][0], residuals[1], grad)

    return SharedResiduals


def with_workspace(op, plain):
    """`plain` must make `x` contiguous, as the workspace does: some of torch's ops refuse a mix of layouts."""

    def call(function, x, y):
        return function(x, y, torch.zeros(x.shape, dtype=x.dtype, device=x.device))

    return Pair(op, lambda x, y, work: plain(x, y), call)


@kind()
def scratch(body, name):
    class Workspace(Op, name=name):
        def forward(self, x: Tensor, y: Tensor, work: Scratch[Tensor]) -> body.annotation:
            return body.fn(work.zero_().add_(x) * 1, y)

    # A second run of forward gets a workspace that is batched if any argument is, and so cannot branch on it.
    return with_workspace(Workspace, lambda x, y: body.fn((x + y.new_zeros(())).contiguous(), y))


@kind()
def scratch_backward(body, name):
    class WorkspaceBackward(Op, name=name):
        def forward(self, x: Tensor, y: Tensor, work: Scratch[Tensor]) -> body.annotation:
            return opaquely(body.fn, work.copy_(x), y)

        def fake(self, x, y, work):
            return contiguous(body.fn(x.contiguous(), y))

        def backward(self, grad, x, y):
            return body.vjp(x.contiguous(), y, grad)

    return with_workspace(WorkspaceBackward, lambda x, y: body.fn(x.contiguous(), y))


@kind(writes=True)
def writes_without_old_value(body, name):
    """Nothing is copied for its backward pass, which names the new value."""

    def plain(x, y):
        return body.fn(x.mul_(2).clone(), y.clone())

    class WritesWithoutOldValue(Op, name=name):
        def forward(self, x: Mut[Tensor], y: Tensor) -> body.annotation:
            return plain(x, y)

        def backward(self, grad, grad_x, new_x, y):
            dx, dy = body.vjp(new_x, y, grad)
            return 2 * (dx + grad_x), dy

    return Pair(WritesWithoutOldValue, plain)
