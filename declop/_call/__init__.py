"""Step five: the code that is generated for each op, on first use, to construct and to call it."""

from typing import TYPE_CHECKING

from .._lazy import modules_of

if not TYPE_CHECKING:
    __getattr__ = modules_of(__name__)
