"""An op that writes or has effects is told of a parameter that loses its gradient, and of no other."""

import contextlib

import pytest
import torch
from torch import Tensor, nn

from declop import DeclopWarning, Mut, Op

WEIGHT = nn.Parameter(torch.ones(2, 2))
LOG = []


def set_row(x):
    result = x.clone()
    result[0] = WEIGHT[0]
    return result


def under_no_grad(x):
    with torch.no_grad():
        return x * WEIGHT


USES = [lambda x: x * WEIGHT, lambda x: torch.cat([x, WEIGHT.T])[1:3].sin(), lambda x: WEIGHT.to(x), set_row]
CONSTANTS = [
    lambda x: x * WEIGHT.detach(),
    lambda x: x * WEIGHT.data,
    lambda x: x.to(WEIGHT).view_as(WEIGHT) + torch.ones_like(WEIGHT) + WEIGHT.new_ones(2),
    lambda x: x * (WEIGHT > 0),
    lambda x: LOG.append(WEIGHT.norm()) or x * 2,
    under_no_grad,
]


def with_effects(body):
    class Logs(Op, namespace="parameter_flow", effects=True):
        def forward(self, x: Tensor) -> Tensor:
            return body(x)

    return Logs.apply


def with_write(body):
    class Writes(Op, namespace="parameter_flow"):
        def forward(self, x: Mut[Tensor]) -> None:
            x.copy_(body(x.clone()))

    return lambda x: Writes.apply(x) or x


@pytest.mark.parametrize("make", [with_effects, with_write])
@pytest.mark.parametrize("body", USES + CONSTANTS)
def test_only_a_lost_gradient_is_reported(make, body):
    x = torch.rand(2, 2)
    expected = body(x)
    assert expected.requires_grad == (body in USES)
    with pytest.warns(DeclopWarning, match="not among its arguments") if body in USES else contextlib.nullcontext():
        found = make(body)(x)
    assert torch.equal(found, expected) and not found.requires_grad
