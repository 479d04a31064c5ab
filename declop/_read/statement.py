"""What surrounds a class statement: where it stands, and the local names that its annotations can see."""

from __future__ import annotations

import os
import sys
from types import FrameType
from typing import Any

from .._types.lazy_annotations import annotations_of
from .code import functions_in

SCRIPTS = ("__main__", "__mp_main__")
"""The names of the module that was run, or of a notebook. A worker that multiprocessing spawns has the second."""


def is_same_module(one: str, other: str) -> bool:
    """A file that is both run and imported is two modules."""
    if one == other or (one in SCRIPTS and other in SCRIPTS):
        return True
    files = [getattr(sys.modules.get(name), "__file__", None) for name in (one, other)]
    paths = [os.path.realpath(file) for file in files if file]
    return (one in SCRIPTS or other in SCRIPTS) and len(paths) == 2 and paths[0] == paths[1]


def statement_frame() -> FrameType:
    """The frame that runs the class statement. Call this from the metaclass's `__new__`."""
    frame = sys._getframe(1)
    while frame.f_back and (frame.f_code.co_name in ("__new__", "new_class") or "<generic" in frame.f_code.co_name):
        frame = frame.f_back
    return frame


class Locals(dict[str, Any]):
    """The names of the functions around a class. It keeps those that annotations use, for the sake of subclasses.

    Reading a frame's locals keeps their values alive, so that waits until an annotation needs one.
    """

    def __init__(self, frame: FrameType | None, qualname: str) -> None:
        self._frame = frame
        self._enclosing = set(qualname.split(".")[:-1]) - {"<locals>"}
        self._available: dict[str, Any] = {}

    def _load(self) -> dict[str, Any]:
        frame, self._frame = self._frame, None
        is_first = True
        while frame is not None and (is_first or self._enclosing):
            if (is_first or frame.f_code.co_name in self._enclosing) and frame.f_locals is not frame.f_globals:
                self._available = {**frame.f_locals, **self._available}
            self._enclosing.discard(frame.f_code.co_name)
            frame, is_first = frame.f_back, False
        return self._available

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or name in self._load()

    def __missing__(self, name: str) -> Any:
        return self.setdefault(name, self._load()[name])

    def close(self, cls: type, is_read: bool) -> None:
        """Release the frame. An abstract class keeps the locals, since its annotations are read with each subclass."""
        if not is_read and _has_quoted_annotations(cls):
            self._load()
        else:
            self._frame, self._available = None, {}


def _has_quoted_annotations(cls: type) -> bool:
    owners: list[Any] = [cls, *(function for member in vars(cls).values() for function in functions_in(member))]
    return any("'" in repr(annotation) for owner in owners for annotation in annotations_of(owner).values())
