"""What tracers and compilers need of an op: its fake, a functional form, and caches that follow its code."""

from typing import TYPE_CHECKING

from ..._lazy import modules_of

if not TYPE_CHECKING:
    __getattr__ = modules_of(__name__)
