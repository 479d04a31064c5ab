"""A written `backward` in a generated node, under `create_graph=True`.

Torch code that takes only tracked values is simply run under autograd, as in `Backward._written`. It is watched each
time, since any run may take a branch that leaves torch. The general backward pass then takes over.
"""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from .._autograd.backward import WatchedRuns
from .._autograd.lost_history import BackwardMode
from .._autograd.plan import NodePlan
from .._dispatch.escape_detection import is_untraceable
from .._torch import guards

DECLINED = object()


def is_enough(plan: NodePlan) -> bool:
    rule = plan.rule
    is_tracked = not (plan.untracked or plan.takes_saved or plan.takes_numbers)
    return rule is not None and rule is plan.operator.definition.backward and is_tracked and not rule.consumes


class WatchedBackward:
    def __init__(self, plan: NodePlan) -> None:
        self.runs, self.plain = plan.operator.kept(WatchedRuns), guards.PlainTensorTest()

    def __call__(self, run: Callable[[], object], *grads: Tensor | None) -> object:
        """What the rule returns, or `DECLINED`."""
        if not (self.runs.last_stayed_in_torch and self.plain.holds(*grads) and guards.function_modes_can_act()):
            return DECLINED
        mode = BackwardMode()
        guards.push_function_mode(mode)
        try:
            value = run()
        except (RuntimeError, TypeError) as error:
            if not is_untraceable(error):
                raise
            return DECLINED
        finally:
            guards.pop_function_mode()
        return DECLINED if mode.value_escape or mode.is_opaque(value) else value
