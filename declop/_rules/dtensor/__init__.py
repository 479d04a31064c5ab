"""Calls with DTensor arguments."""

from typing import TYPE_CHECKING

from ..._lazy import modules_of

if not TYPE_CHECKING:
    __getattr__ = modules_of(__name__)
