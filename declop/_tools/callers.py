"""Telling that cloudpickle or IPython's %autoreload is the caller.

Both copy a class attribute by attribute, with `setattr`, and neither has a hook through which a class could do that
for itself. Only the caller's frame tells them from an author who assigns a rule.
"""

from __future__ import annotations

from types import FrameType

from .._read.statement import SCRIPTS


def is_cloudpickle(frame: FrameType) -> bool:
    """joblib, Ray and Spark have copies of it inside their own packages."""
    return "cloudpickle.cloudpickle" in str(frame.f_globals.get("__name__"))


def is_sent_by_value(cls: type) -> bool:
    """Whether cloudpickle sends the class itself, and not its name."""
    return cls.__module__ in SCRIPTS or "<locals>" in cls.__qualname__


def is_autoreload(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") == "IPython.extensions.autoreload"
