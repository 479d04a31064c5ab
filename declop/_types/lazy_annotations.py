"""Reading annotations on any Python.

From 3.14 on, they are evaluated when they are first read. That fails if one uses a name that was imported under
`TYPE_CHECKING` alone. They are then read as text, just as under `from __future__ import annotations`.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from typing import Any


def annotations_of(owner: Any) -> dict[str, Any]:
    """Those of a function, or of one class without its bases."""
    if sys.version_info >= (3, 14):
        import annotationlib

        try:
            return annotationlib.get_annotations(owner)
        except NameError:
            return annotationlib.get_annotations(owner, format=annotationlib.Format.STRING)
    return inspect.get_annotations(owner)


def signature(function: Callable[..., Any]) -> inspect.Signature:
    if sys.version_info >= (3, 14):
        import annotationlib

        try:
            return inspect.signature(function)
        except NameError:
            return inspect.signature(function, annotation_format=annotationlib.Format.STRING)
    return inspect.signature(function)
