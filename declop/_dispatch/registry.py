"""The one table of the ops that are defined. `_register` writes it, and everything else looks ops up here."""

from __future__ import annotations

import os
import threading
from typing import Protocol

from .._torch import library
from .operator import Operator


class Registration(Protocol):
    """What the dispatcher holds for one name. It outlives a definition that is replaced by one of the same schema."""

    operator: Operator
    origin: tuple[str, str]
    """The module and the qualified name of the class."""
    library: library.Library

    def swap(self, operator: Operator) -> bool:
        """Let another definition take the place of this one. False if the dispatcher would have to know."""

    def update_keys(self) -> None:
        """Register the dispatch keys that the op needs now, and withdraw those that it no longer does."""


registrations: dict[str, Registration] = {}
"""By qualified name. Hold `lock` to change it."""

lock = threading.RLock()
if hasattr(os, "register_at_fork"):  # a child has no other thread that could release it
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


def current(qualname: str) -> Operator | None:
    found = registrations.get(qualname)
    return found.operator if found else None


def operators() -> list[Operator]:
    """Every op that has a class of its own, in the order of definition."""
    return [each.operator for each in list(registrations.values()) if each.operator.forward_op is None]


def successor(operator: Operator) -> Operator | None:
    """The definition that a call of this one runs: itself, or one of the same schema that has replaced it."""
    found = None if operator.retired else current(operator.qualname)
    return found if found and found.signature.schema == operator.signature.schema else None


def why_out_of_date(operator: Operator) -> str:
    """For a definition that has no successor."""
    found = current(operator.qualname)
    state = f"now has another schema: {found.signature.schema}" if found else "was unregistered"
    return (
        operator.retired or f"{operator.title} is out of date, since {operator.qualname} {state}.\nUse the new class."
    )
