"""One overload in the dispatcher.

Registering again while another thread calls the op crashes. So what the dispatcher holds is fixed, and looks up the
current definition on each call; a new definition with the same schema only takes that place.
"""

from __future__ import annotations

import functools
from typing import Any

from .._rules import fake, python, transforms
from .._rules.operator import Operator
from .._torch import keys, library, tracing
from . import table


class Entry:
    def __init__(self, operator: Operator, origin: tuple[str, str]) -> None:
        self.operator, self.origin = operator, origin
        """`origin` is the module and the qualified name of the class."""
        self.form = self.form_of(operator)
        self.library = library.Library(operator.qualname, *operator.definition.place)
        try:
            self.overload = operator.overload = self.library.define(operator.signature.schema, table.tags_of(operator))
            self.library.implement_fake(self._fake_handler())
            self.library.implement_python(self._find_python_handler)
            if operator.definition.options.effects:
                self.library.declare_effects()
            self.cover()
        except BaseException:
            self.library.destroy()
            raise

    @staticmethod
    def form_of(operator: Operator) -> object:
        """What the dispatcher fixes for good when an op is defined."""
        return operator.signature.schema, table.tags_of(operator), operator.definition.options.effects

    def swap(self, operator: Operator) -> None:
        operator.overload = self.overload
        self.cover(operator)
        self.operator = operator

    def cover(self, operator: Operator | None = None) -> None:
        """Register the keys that the op needs and does not have yet."""
        for key in table.keys_of(operator or self.operator):
            if key not in self.library.keys:
                self.library.implement(key, self._handler(key))

    def _handler(self, key: str) -> library.Handler:
        rule = table.rule_at(key)
        if key == keys.TRANSFORMS:
            rule = functools.partial(transforms.at_transforms, library.current_handler(self.library.qualname, key))

        @tracing.never_captured
        def handler(key_set: keys.KeySet, /, *args: object, **kwargs: object) -> Any:
            operator = self.operator
            flat = operator.signature.bind(args, kwargs)
            return operator.signature.to_dispatcher(rule(operator, key_set, flat), flat)

        return handler

    def _fake_handler(self) -> library.Handler:
        @tracing.never_captured
        def handler(*args: object, **kwargs: object) -> Any:
            operator = self.operator
            flat = operator.signature.bind(args, kwargs)
            return operator.signature.to_dispatcher(fake.fake(operator, flat), flat)

        return handler

    def _find_python_handler(self, kind: type) -> library.Handler | None:
        operator = self.operator
        rules = python.rules_for(operator, kind)
        if not rules:
            return None

        @tracing.never_captured
        def handler(
            owner: Any, func: object, types: object, args: tuple[object, ...], kwargs: dict[str, object]
        ) -> Any:
            flat = operator.signature.bind(args, kwargs or {})
            for rule in rules:
                returns = rule(operator, owner, flat)
                if returns is not None:
                    return operator.signature.to_dispatcher(returns, flat)
            return owner.__torch_dispatch__(func, types, args, kwargs)

        return handler
