"""The errors that declop raises, and the source places that they quote."""

from __future__ import annotations

import difflib
import inspect
import os
import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple


class DeclopError(Exception):
    """The base of every error that declop raises.

    >>> import declop
    >>> try:
    ...     declop.lookup("example::missing")
    ... except declop.DeclopError as error:
    ...     print(type(error).__name__)
    UnknownOpError
    """

    __module__ = "declop"


class DefinitionError(DeclopError, TypeError):
    """A class statement does not describe a valid op.

    >>> import declop, torch
    >>> class Double(declop.Op):  # doctest: +ELLIPSIS
    ...     def forward(self, x) -> torch.Tensor:
    ...         return x * 2
    Traceback (most recent call last):
    declop.DefinitionError: Double.forward ... x has no annotation...

    Nothing stays registered, and an earlier definition of the op keeps working.
    """

    __module__ = "declop"


class MissingRuleError(DeclopError, NotImplementedError):
    """The op lacks a method that this use needs, and it cannot be derived.

    >>> import declop, torch
    >>> class Double(declop.Op):
    ...     def forward(self, x: torch.Tensor) -> torch.Tensor:
    ...         return torch.from_numpy(x.detach().numpy() * 2)
    >>> Double.apply(torch.ones(2, requires_grad=True)).sum().backward()  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    declop.MissingRuleError: Double ... cannot be differentiated...
    """

    __module__ = "declop"


class ContractError(DeclopError, RuntimeError):
    """A method broke what its class declares.

    >>> import declop, torch
    >>> class Double(declop.Op):
    ...     def forward(self, x: torch.Tensor) -> torch.Tensor:
    ...         return x * 2
    ...     def cpu(self, x):
    ...         return x + x, x
    >>> Double.apply(torch.ones(2))  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    declop.ContractError: Double.cpu did not return what Double.forward declares...
    """

    __module__ = "declop"


class ArgumentError(DeclopError, TypeError, ValueError):
    """A caller passed a value that the op's annotations do not allow.

    >>> import declop, torch
    >>> class Double(declop.Op):
    ...     def forward(self, x: torch.Tensor) -> torch.Tensor:
    ...         return x * 2
    >>> Double.apply("one")  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    declop.ArgumentError: Double...x must be a Tensor...
    """

    __module__ = "declop"


class UnknownOpError(DeclopError, LookupError):
    """No op has that name.

    >>> import declop
    >>> declop.lookup("aten::rellu")  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    declop.UnknownOpError: There is no op 'aten::rellu'...Did you mean aten::relu...
    """

    __module__ = "declop"


class DeclopWarning(UserWarning):
    """An op works as documented, but probably not as its author meant.

    >>> import declop, torch, warnings
    >>> warnings.simplefilter("error", declop.DeclopWarning)  # stop at the first
    >>> class Double(declop.Op):  # doctest: +ELLIPSIS
    ...     def forward(self, x: torch.Tensor) -> torch.Tensor:
    ...         return x * 2
    ...     def cuda(self, x) -> list[torch.Tensor]: ...
    Traceback (most recent call last):
    declop.DeclopWarning: Double.cuda ... but forward returns `Tensor`...
    """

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
    """A generated function may have `_declop_stands_for`, the author's function that it calls."""
    function = getattr(function, "_declop_stands_for", function)
    code = getattr(unwrapped(function), "__code__", None) if callable(function) else None
    return Place(code.co_filename, code.co_firstlineno) if code else Place("<unknown>", 0)


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest of the known words, or nothing."""
    close = difflib.get_close_matches(word, list(known), n=3)
    return f" Did you mean {' or '.join(close)}?" if close else ""
