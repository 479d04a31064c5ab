"""The errors that declop raises, and the source places that they quote."""

from __future__ import annotations

import difflib
import inspect
import os
import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple


class DeclopError(Exception):
    """The base of every error that declop raises."""

    __module__ = "declop"


class DefinitionError(DeclopError, TypeError):
    """A class statement does not describe a valid op."""

    __module__ = "declop"


class MissingRuleError(DeclopError, NotImplementedError):
    """The op lacks a method that this use needs, and it cannot be derived."""

    __module__ = "declop"


class ContractError(DeclopError, RuntimeError):
    """A method broke what its class declares."""

    __module__ = "declop"


class ArgumentError(DeclopError, TypeError, ValueError):
    """A caller passed a value that the op's annotations do not allow."""

    __module__ = "declop"


class UnknownOpError(DeclopError, LookupError):
    """No op has that name."""

    __module__ = "declop"


class DeclopWarning(UserWarning):
    """An op works as documented, but probably not as its author meant."""

    __module__ = "declop"


class Place(NamedTuple):
    """Where something was written."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"


def warn(place: Place, message: str) -> None:
    """At the author's line."""
    warnings.warn_explicit(message, DeclopWarning, place.file, place.line)


def unwrapped(function: Any) -> Any:
    """`inspect.unwrap`, which is slow to find that there is nothing to do."""
    return inspect.unwrap(function) if hasattr(function, "__wrapped__") else function


def place_of(function: object) -> Place:
    code = getattr(unwrapped(function), "__code__", None) if callable(function) else None
    return Place(code.co_filename, code.co_firstlineno) if code else Place("<unknown>", 0)


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest of the known words, or nothing."""
    close = difflib.get_close_matches(word, list(known), n=3)
    return f" Did you mean {' or '.join(close)}?" if close else ""
