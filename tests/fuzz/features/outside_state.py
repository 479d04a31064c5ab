"""Ops that read a variable or a list which the caller changes between the call and the backward pass."""

import types

from torch import Tensor

from declop import Op

from ..kinds import Pair, higher_order_backward, kind


@kind(compiles=False)  # A graph makes the caller's assignments only after it has run.
def changing_state(body, name):
    settings = types.SimpleNamespace(scale=0.5)

    def plain(x, y):
        return body.fn(x * settings.scale, y)

    class ChangingState(Op, name=name):
        def forward(self, x: Tensor, y: Tensor) -> body.annotation:
            return plain(x, y)

    def call(function, x, y):
        settings.scale = 1.0
        results = function(x, y)
        settings.scale = 0.5
        return results

    return Pair(ChangingState, plain, call)


@kind(higher_order=True, class_only=True, compiles=False)
def higher_order_growing_list(body, name):
    def call(function, x, y):
        scales = [1.0]
        results = function(lambda t: body.fn(t * scales[-1], y), x)
        scales.append(0.5)
        return results

    return Pair(higher_order_backward(body, name).op, lambda fn, x: fn(x), call)
