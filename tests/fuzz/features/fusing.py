"""Graphs that a Fuser has rewritten, against the same graphs left as they are."""

import torch
from torch import Tensor

import declop
from declop import Fuser, Op

from ..bodies import Discard, discarding, tupled
from ..kinds import Pair, kind, reference
from ..uses import _compile, use


@kind(forward_only=True, class_only=True)
def fused_program(body, name):
    """The body is exported, and the uses go around that program. The op is in it only if a Fuser has put it there."""
    op, programs = reference(body, name), {}

    class Model(torch.nn.Module):
        def forward(self, x, y):
            return tupled(body.fn(x, y))

    try:
        fuser = Fuser(op)
        for x, y in body.inputs:
            with discarding("torch cannot export the body"):
                program = torch.export.export(Model(), (x.clone(), y.clone()))
            programs[x.shape, y.shape] = program.module(), fuser.apply(program).module()
        if not any(fuser.counts.values()):
            raise Discard("the Fuser leaves the body alone")
    except (declop.MissingRuleError, Discard) as error:
        declop.unregister(op)
        raise Discard(str(error) if isinstance(error, Discard) else "the Fuser refuses the op") from error

    def call(function, x, y):
        if x is y:
            raise Discard("the program was exported for two tensors")
        # Autocast would act on whatever is left of the plain code, and the expected values are computed without it.
        with torch.autocast(x.device.type, enabled=False):
            return programs[x.shape, y.shape][function is not body.fn](x, y)

    return Pair(op, body.fn, call)


class Wave(Op, namespace="fuzz_fusing"):
    step: float = 1.0
    start: float = 0.0

    def forward(self, x: Tensor) -> Tensor:
        return (x * self.step + self.start + 0.5).cos()


class Weighted(Op, namespace="fuzz_fusing"):
    def forward(self, x: Tensor, weight: Tensor) -> Tensor:
        return x * (weight + x / 8)


class Scaled(Op, namespace="fuzz_fusing"):
    by: float = 1.0

    def forward(self, x: Tensor) -> Tensor:
        return x * self.by


class Sum(Op, namespace="fuzz_fusing"):
    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y


@use(weight=2, compiles=True)
def fuser(fn, randomness):
    """These ops are parts of the code that the other uses and the views put around an op, and near to other parts."""
    return _compile(fn, Fuser(Wave, Weighted, Scaled, Sum, backend="aot_eager"), dynamic=None)
