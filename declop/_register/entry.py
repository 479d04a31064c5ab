"""One overload that declop defines.

Registering again while another thread calls the op crashes. So what the dispatcher holds is fixed, and looks up the
current definition on each call; a new definition with the same schema only takes that place.
"""

from __future__ import annotations

import torch

from .._rules.compiling import functional
from .._rules.operator import Operator
from .._torch import library, overloads
from . import handlers, table


class Entry:
    def __init__(self, operator: Operator, origin: tuple[str, str]) -> None:
        self.operator, self.origin = operator, origin
        """`origin` is the module and the qualified name of the class."""
        self.form = _form_of(operator)
        self.library = library.Library(operator.qualname, *operator.definition.place)
        try:
            self.overload = operator.overload = self.library.define(operator.signature.schema, self.form[1])
            overloads.intercept(self.overload, handlers.with_bypass, self)
            self.library.implement_fake(handlers.for_tracers(self))
            self.library.implement_python(lambda kind: handlers.in_python(self.operator, kind))
            if operator.definition.options.effects:
                self.library.declare_effects()
            self.library.own(functional.define_twin(operator))
            self.cover()
        except BaseException:
            self.library.destroy()
            raise

    def swap(self, operator: Operator) -> bool:
        """Let another definition take the place of this one, if the dispatcher need not know."""
        if operator.definition.identity.existing or _form_of(operator) != self.form:
            return False
        operator.overload = self.overload
        self._add_keys(operator)
        self.operator = operator
        return True

    def cover(self) -> None:
        """Register the keys that the op needs now, and withdraw those of plug-ins that have gone."""
        self.library.withdraw(keep=self._add_keys(self.operator))

    def _add_keys(self, operator: Operator) -> list[str]:
        own = table.keys_of(operator) + table.targets_of(operator.definition.kernels)
        wanted = own + table.targets_of(operator.kernels)
        for key in wanted:
            if key not in self.library.keys:
                handler = handlers.at_key(self, key, handlers.rule_at(operator.qualname, key))
                self.library.implement(key, handlers.with_entrance(self, key, handler), removable=key not in own)
        return wanted


def _form_of(operator: Operator) -> tuple[str, frozenset[torch.Tag], bool]:
    """What the dispatcher fixes for good when an op is defined."""
    return operator.signature.schema, table.tags_of(operator), operator.definition.options.effects
