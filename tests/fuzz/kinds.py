"""The ways to write a body as an op. Every op here is correct, so none may warn, and `refuses` says when one may raise.

A kind is a function of a `Body` and a name for the op. It returns the class, or a `Pair` if the op does more than call
the body on (x, y).
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, func
from torch._subclasses.fake_tensor import FakeTensorMode

from declop import HigherOrderOp, Mut, Needs, NoGrad, Op, WithResiduals

from .bodies import discarding, each, tupled


@dataclass(frozen=True)
class Pair:
    """An op, and plain code with the same signature and meaning."""

    op: type
    plain: Callable
    call: Callable = lambda function, x, y: function(x, y)  # how to pass x and y to either of them
    plain_under_autocast: Callable | None = None


@dataclass(frozen=True)
class Kind:
    make: Callable
    # Whether the manual lets the op raise, given the derivatives that are taken of it, the innermost first:
    # "rf" is forward mode over reverse mode.
    refuses: Callable = lambda modes: False
    forward_only: bool = False  # `forward` is the only method
    runs_once: bool = False  # `forward` runs under autograd, so its backward pass is that of plain code
    writes: bool = False
    random: bool = False
    residuals: int = 0  # how many results `torch.ops` adds
    class_only: bool = False  # `torch.ops` takes other arguments than the class does
    higher_order: bool = False
    exports: bool = True

    def pair(self, body, name):
        made = self.make(body, name)
        return made if isinstance(made, Pair) else Pair(made, body.fn)


KINDS = {}


def kind(**traits):
    def register(make):
        KINDS[make.__name__] = Kind(make, **traits)
        return make

    return register


def through_numpy(tensor):
    """A contiguous copy that autograd, transforms and tracers cannot follow. It fails on a conjugate view."""
    return torch.from_numpy(tensor.detach().cpu().numpy().copy()).to(tensor.device)


def require_fake(body):
    """While a dual level is open, torch fails an assertion on fake tensors in a few more ops."""
    level = torch.autograd.forward_ad.dual_level()
    with discarding("`out` and numpy=True need a fake"), level, FakeTensorMode(allow_non_fake_inputs=True) as mode:
        body.fn(*map(mode.from_tensor, body.inputs[0]))


def opaquely(function, *arguments):
    results = function(*(each(through_numpy, argument) for argument in arguments))
    return each(lambda result: through_numpy(result.clone()), results)


def contiguous(results):
    """Lay results out as `opaquely` does, since a kernel must agree with the fake."""
    return each(lambda result: result.clone(memory_format=torch.contiguous_format), results)


# Derived rules.


@kind(forward_only=True)
def reference(body, name, **keywords):
    class Reference(Op, name=name, **keywords):
        def forward(self, x: Tensor, y: Tensor) -> body.annotation:
            return body.fn(x, y)

    return Reference


@kind(forward_only=True, runs_once=True)
def no_recompute(body, name):
    return reference(body, name, recompute=False)


@kind(forward_only=True)
def inline(body, name):
    return reference(body, name, inline=True)


@kind()
def autocast_policy(body, name):
    def widened(x, y):
        return body.fn(*(t.double() if t.dtype == torch.float32 else t for t in (x, y)))

    return Pair(reference(body, name, autocast=torch.float64), body.fn, plain_under_autocast=widened)


@kind()
def kernel(body, name):
    class Kernel(Op, name=name):
        def forward(self, x: Tensor, y: Tensor) -> body.annotation:
            return contiguous(body.fn(x, y))

        def cpu(self, x, y):
            return opaquely(body.fn, x, y)

        cuda = cpu

    return Kernel


def opaque_base(body):
    class OpaqueForward(Op, abstract=True):
        def forward(self, x: Tensor, y: Tensor) -> body.annotation:
            return opaquely(body.fn, x, y)

        def fake(self, x, y):
            return contiguous(body.fn(x, y))

    return OpaqueForward


@kind(refuses=lambda modes: modes != "")
def no_rule(body, name):
    class NoRule(opaque_base(body), name=name):
        pass

    return NoRule


# Written rules.


@kind()
def backward(body, name, **keywords):
    class Backward(Op, name=name, **keywords):
        def forward(self, x: Tensor, y: Tensor) -> body.annotation:
            return body.fn(x, y)

        def backward(self, grad, x, y, needs):
            dx, dy = body.vjp(x, y, grad)
            return {"x": dx if needs.x else None, "y": dy if needs.y else None}

    return Backward


@kind()
def inline_backward(body, name):
    return backward(body, name, inline=True)


@kind()
def no_grad_backward(body, name):
    class NoGradBackward(Op, name=name):
        def forward(self, x: Tensor, y: Tensor) -> body.annotation:
            return body.fn(x, y)

        def backward(self, grad, x, y):
            gradients = body.vjp(x, y, grad)
            with torch.no_grad():
                return tuple(None if each is None else each * 1 for each in gradients)

    return NoGradBackward


@kind()
def opaque_backward(body, name, **keywords):
    class OpaqueBackward(opaque_base(body), name=name, **keywords):
        def backward(self, grad, x, y):
            return body.vjp(x, y, grad)

    return OpaqueBackward


@kind()
def effects(body, name):
    return opaque_backward(body, name, effects=True)


@kind()
def solver(body, name):
    """As in an iterative solver, `forward` has the right value and the wrong derivative."""

    class Solver(Op, name=name):
        def forward(self, x: Tensor, y: Tensor) -> body.annotation:
            return body.fn(2 * x - x.detach(), 2 * y - y.detach())

        def backward(self, grad, x, y):
            return body.vjp(x, y, grad)

    return Solver


@kind()
def all_rules(body, name):
    class AllRules(opaque_base(body), name=name):
        def backward(self, grad, x, y):
            return body.vjp(x, y, grad)

        def jvp(self, tangents, x, y):
            return body.jvp(x, y, tangents.x, tangents.y)

        def vmap(self, dims, x, y):
            size = len(x if dims.x else y)
            rows = [tupled(self(x[i] if dims.x else x, y[i] if dims.y else y)) for i in range(size)]
            return body.pack([torch.stack(column) for column in zip(*rows)])

    return AllRules


@kind()
def uses_result(body, name):
    def plain(x, y):
        return *tupled(body.fn(x, y)), (x / 4).exp()

    class UsesResult(Op, name=name):
        def forward(self, x: Tensor, y: Tensor) -> tuple[Tensor, ...]:
            return opaquely(plain, x, y)

        def fake(self, x, y):
            return contiguous(plain(x, y))

        def backward(self, grad, x, y, result):
            dx, dy = body.vjp(x, y, body.pack(grad[:-1]))
            return dx + grad[-1] * result[-1].conj() / 4, dy

    return Pair(UsesResult, plain)


@kind()
def overwrites_saved(body, name):
    class OverwritesSaved(opaque_base(body), name=name):
        def backward(self, grad: Mut[body.annotation], x: Mut[Tensor], y):
            return body.vjp(x.mul_(2) / 2, y, each(lambda g: g.mul_(4) / 4, grad))

    return OverwritesSaved


def opaque_vjp(body, grad, x, y):
    dx, dy = opaquely(body.vjp, x, y, grad)
    return dx, torch.zeros_like(y) if dy is None else dy.sum_to_size(y.shape)


@kind()
def backward_kernel(body, name):
    class BackwardKernel(Op, name=name):
        def forward(self, x: Tensor, y: Tensor) -> body.annotation:
            return body.fn(x, y)

        def backward_cpu(self, grad, x, y):
            return opaque_vjp(body, grad, x, y)

        backward_cuda = backward_cpu

    return BackwardKernel


@kind(refuses=lambda modes: modes not in ("", "r"))
def all_opaque(body, name):
    class AllOpaque(opaque_base(body), name=name):
        def backward_cpu(self, grad, x, y):
            return opaque_vjp(body, grad, x, y)

        backward_cuda = backward_cpu

    return AllOpaque


@kind(residuals=1)
def residuals(body, name):
    class Residuals(Op, name=name):
        def forward(
            self, x: Tensor, y: Tensor, *, needs: Needs = Needs()
        ) -> WithResiduals[body.annotation, Tensor | None]:
            return WithResiduals(body.fn(x, y), 2 * x if needs.x or needs.y else None)

        def backward(self, grad, x, y, residuals):
            return body.vjp(residuals / 2, y, grad)

    return Residuals


@kind(residuals=2, refuses=lambda modes: "r" in modes[:-1])
def residuals_alone(body, name):
    class ResidualsAlone(Op, name=name):
        def forward(self, x: Tensor, y: Tensor) -> WithResiduals[body.annotation, tuple[Tensor, Tensor]]:
            return WithResiduals(body.fn(x, y), (2 * x, y))

        def backward(self, grad, residuals):
            return body.vjp(residuals[0] / 2, residuals[1], grad)

    return ResidualsAlone


@kind()
def saved(body, name):
    class Saved(Op, name=name):
        def forward(self, x: Tensor, y: Tensor) -> body.annotation:
            return body.fn(x, y)

        def save(self, x):
            return {"scaled": 2 * x, "by": 2}

        def backward(self, grad, x, y, saved):
            return body.vjp(saved["scaled"] / saved["by"], y, grad)

    return Saved


# Writes. Each op reads copies first, so that its meaning does not depend on whether its arguments overlap.


def squares_x(body):
    def plain(x, y):
        old = x.clone()
        results = body.fn(old, y.clone())
        x.mul_(old)
        return results

    return plain


@kind(writes=True)
def writes(body, name):
    plain = squares_x(body)

    class Writes(Op, name=name):
        def forward(self, x: Mut[Tensor], y: Tensor) -> body.annotation:
            return plain(x, y)

    return Pair(Writes, plain)


@kind(writes=True)
def writes_opaquely(body, name):
    class WritesOpaquely(Op, name=name):
        def forward(self, x: Mut[Tensor], y: Tensor) -> body.annotation:
            results = opaquely(body.fn, x, y)
            x.data.copy_(opaquely(lambda old: old * old, x))  # `data` hides the write from the version counter
            return results

        def fake(self, x, y):
            return contiguous(body.fn(x, y))

        def backward(self, grad, grad_x, x, y):
            dx, dy = body.vjp(x, y, grad)
            return dx + 2 * grad_x * x.conj(), dy

    return Pair(WritesOpaquely, squares_x(body))


@kind(writes=True)
def writes_both(body, name):
    def plain(x, y):
        total = body.floating(x.clone(), y.clone())[0].sum().real
        x.mul_(total.sin())
        y.mul_(total.cos())

    class WritesBoth(Op, name=name):
        def forward(self, x: Mut[Tensor], y: Mut[Tensor]) -> None:
            plain(x, y)

    return Pair(WritesBoth, plain)


@kind(writes=True)
def writes_statistics(body, name):
    def plain(x, y, level):
        results = body.fn(x * level.clone(), y.clone())
        level.mul_(0.5)
        return results

    class WritesStatistics(Op, name=name):
        def forward(self, x: Tensor, y: Tensor, level: Mut[NoGrad[Tensor]]) -> body.annotation:
            return plain(x, y, level)

    def call(function, x, y):
        level = torch.ones_like(x)
        return *tupled(function(x, y, level)), level

    return Pair(WritesStatistics, plain, call)


# Random numbers.


def draw_mask(x):
    return torch.rand(x.shape, device=x.device) < 0.5


def damped(x, mask):
    return torch.where(mask, x * 0.875, x)


@kind(random=True, runs_once=True)
def random(body, name):
    def plain(x, y):
        return body.fn(damped(x, draw_mask(x)), y)

    class Random(Op, name=name, random=True):
        def forward(self, x: Tensor, y: Tensor) -> body.annotation:
            return plain(x, y)

    return Pair(Random, plain)


@kind(random=True, residuals=1)
def random_backward(body, name):
    class RandomBackward(Op, name=name, random=True):
        def forward(self, x: Tensor, y: Tensor) -> WithResiduals[body.annotation, Tensor]:
            mask = draw_mask(x)
            return WithResiduals(opaquely(body.fn, damped(x, mask), y), mask)

        def fake(self, x, y):
            return WithResiduals(contiguous(body.fn(x, y)), x.new_empty(x.shape, dtype=torch.bool))

        def backward(self, grad, x, y, residuals):
            dx, dy = body.vjp(damped(x, residuals), y, grad)
            return damped(dx, residuals), dy

    return Pair(RandomBackward, lambda x, y: body.fn(damped(x, draw_mask(x)), y))


# Lists and structures.


@kind(forward_only=True)
def lists(body, name):
    def plain(tensors):
        return list(tupled(body.fn(*tensors)))

    class Lists(Op, name=name):
        def forward(self, tensors: list[Tensor]) -> list[Tensor]:
            return plain(tensors)

    return Pair(Lists, plain, lambda function, x, y: function([x, y]))


@kind()
def lists_backward(body, name):
    class ListsBackward(Op, name=name):
        def forward(self, tensors: list[Tensor]) -> list[Tensor]:
            return list(tupled(opaquely(body.fn, *tensors)))

        def fake(self, tensors):
            return list(tupled(contiguous(body.fn(*tensors))))

        def backward(self, grad, tensors):
            return list(body.vjp(*tensors, body.pack(grad)))

    return Pair(ListsBackward, lambda tensors: body.fn(*tensors), lambda function, x, y: function([x, y]))


@dataclass
class Batch:
    values: Tensor
    divisor: int
    absent: Tensor | None = None


class Report(NamedTuple):
    results: tuple[Tensor, ...]
    snapshot: NoGrad[Tensor]
    absent: Tensor | None


@kind(class_only=True)
def structures(body, name):
    def plain(batch, extras):
        return Report(tupled(body.fn(batch.values / batch.divisor, extras["y"])), batch.values.detach() * 3, None)

    class Structures(Op, name=name):
        def forward(self, batch: Batch, extras: dict[str, Tensor]) -> Report:
            return plain(batch, extras)

    def call(function, x, y):
        report = function(Batch(2 * x, 2), {"unused": x, "y": y})
        return *report.results, report.snapshot * x

    return Pair(Structures, plain, call)


@kind(class_only=True)
def structures_backward(body, name):
    derived = structures(body, f"{name}_base")

    class StructuresBackward(derived.op, name=name):
        def backward(self, grad, batch, extras):
            dx, dy = body.vjp(batch.values / batch.divisor, extras["y"], body.pack(grad.results))
            return Batch(dx / batch.divisor, None), {"unused": None, "y": dy}

    return Pair(StructuresBackward, derived.plain, derived.call)


# Higher-order ops. Their function closes over y.


def closing_over_y(op, body):
    return Pair(op, lambda fn, x: fn(x), lambda function, x, y: function(lambda t: body.fn(t, y), x))


def higher_order_base(body):
    class Call(HigherOrderOp, abstract=True):
        def forward(self, fn, x: Tensor) -> body.annotation:
            return fn(x)

    return Call


@kind(higher_order=True, class_only=True, runs_once=True)
def higher_order(body, name):
    class HigherOrder(higher_order_base(body), name=name):
        pass

    return closing_over_y(HigherOrder, body)


@kind(higher_order=True, class_only=True)
def higher_order_kernel(body, name):
    class HigherOrderKernel(higher_order_base(body), name=name):
        def cpu(self, fn, x):
            return fn(x.detach())

        cuda = cpu

    return closing_over_y(HigherOrderKernel, body)


@kind(higher_order=True, class_only=True)
def higher_order_backward(body, name):
    class HigherOrderBackward(higher_order_base(body), name=name):
        def backward(self, grad, fn, x):
            wanted = [i for i, has_gradient in enumerate(body.has_gradient) if has_gradient]
            vjp = func.vjp(lambda t: [tupled(fn(t))[i] for i in wanted], x)[1]
            return vjp([tupled(grad)[i] for i in wanted])[0]

    return closing_over_y(HigherOrderBackward, body)


@kind(higher_order=True, class_only=True)
def higher_order_nested(body, name):
    """The outer function closes over the inner operand, and over a variable that changes after the call."""

    def call(function, x, y):
        scale = 1.0
        results = function(lambda t: function(lambda u: body.fn(t * scale, u), y), x)
        scale = 2.0
        return results

    return Pair(higher_order_backward(body, name).op, lambda fn, x: fn(x), call)
