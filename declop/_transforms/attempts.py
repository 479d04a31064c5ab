"""How an op's methods have fared under `vmap`. Whether code can be batched shows only when it is tried."""

from __future__ import annotations

from collections.abc import Hashable

from .._dispatch.operator import Operator


class VmapAttempts:
    def __init__(self, operator: Operator) -> None:
        self.batched: set[Hashable] = set()
        """The ways in which `backward` has been batched."""
        self.failures: dict[str, str] = {}
        """For "forward" and "backward", what the method raised if its last attempt ended in a loop."""
        self.rule_drops_residuals = False
        """The written `vmap` has returned a bare result, as one that calls the op does."""


def of(operator: Operator) -> VmapAttempts:
    return operator.kept(VmapAttempts)
