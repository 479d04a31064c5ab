"""Every op in `torch.ops` as a class: `from declop.ops.aten import Addmm`."""

# A name in this module hides the namespace that it spells, hence the alias.
from typing import TYPE_CHECKING

from .._imported import namespaces as _declop_namespaces
from .._imported.classes import ImportedOp

__all__ = ["ImportedOp"]

_declop_namespaces.install()

if not TYPE_CHECKING:
    __getattr__ = _declop_namespaces.package_attribute
    __dir__ = _declop_namespaces.package_names
