"""Telling that cloudpickle or IPython's %autoreload is the caller.

Both copy a class attribute by attribute, with `setattr`, and neither has a hook through which a class could do that
for itself. Only the caller's frame tells them from an author who assigns a rule.
"""

from __future__ import annotations

from types import FrameType


def is_cloudpickle(frame: FrameType) -> bool:
    """joblib, Ray and Spark have copies of it inside their own packages."""
    return "cloudpickle" in str(frame.f_globals.get("__name__")).split(".")[:-1]


def is_autoreload(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") == "IPython.extensions.autoreload"
