"""One input that is derived from a sample, and what a comparison must know about it."""

from __future__ import annotations

import attrs

from .._trial import Trial


@attrs.frozen(eq=False)
class Case:
    label: str
    """What was changed, as in "large values in x"."""
    trial: Trial
    cause: str
    """What is usually wrong with a kernel that fails on such an input."""
    may_raise: bool = False
    """`forward` may take this input only by accident, so a kernel may raise any error. It must not be wrong."""
    needs_bounds_checks: bool = False
    """A kernel that works through pointers could crash on it, and is not given it."""
    is_mild: bool = False
    """Its values are about as well behaved as the sample's, so that finite differences work."""
    keeps_range: bool = True
    """Its values lie where the sample's do."""
    is_on_grid: bool = False
    """Its values are short binary fractions, so that they hit ties and thresholds exactly."""
    is_tiny: bool = False
    tests_distribution: bool = False
    """A number such as a probability has changed, so the draws of a random op are worth comparing again."""
    has_gradients: bool = True
    is_finite: bool = True
    gain: float = 1.0
    """By how much the products of its values exceed those of the sample, and with them the rounding errors."""
    loss_scale: float = 1.0
    """A factor on the gradients that flow into the op."""
    added_to: Trial | None = None
    """For a tensor whose shape is a guess, the call without it. A kernel fails only if it ignores the tensor."""
