"""The ops of `torch.ops` as classes: what `declop.ops` hands out."""

from typing import TYPE_CHECKING

from .._lazy import modules_of

if not TYPE_CHECKING:
    __getattr__ = modules_of(__name__)
