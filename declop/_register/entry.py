"""One overload that declop defines.

Registering again while another thread calls the op crashes. So what the dispatcher holds is fixed, and looks up the
current definition on each call; a new definition with the same schema only takes that place.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from .._dispatch import registry
from .._dispatch.operator import Operator
from .._torch import keys, library, patches, tracing
from . import handlers, table


class Entry:
    def __init__(self, operator: Operator, origin: tuple[str, str]) -> None:
        self.operator, self.origin = operator, origin
        self.form = _form_of(operator)
        self._follow(operator)
        self._has_out_variant = False
        self.library = library.Library(operator.qualname, *operator.definition.place)
        try:
            self.overload = operator.overload = self.library.define(operator.signature.schema, self.form[1])
            patches.intercept_calls(self.overload, _call_overload, self)
            self.library.implement_fake(handlers.for_fake_tensors(self))
            self.library.implement_python(self._rule_in_python)
            if operator.definition.options.effects:
                self.library.declare_effects()
            if operator.signature.mutable or operator.signature.views:
                from .._compile import functional_variant

                self.library.own(functional_variant.define(operator))
            self.update_keys()
        except BaseException:
            self.library.destroy()
            raise

    def swap(self, operator: Operator) -> bool:
        if operator.definition.identity.existing or _form_of(operator) != self.form:
            return False
        operator.overload = self.overload
        self._add_keys(operator)
        self.operator = operator
        self._follow(operator)
        return True

    def _follow(self, operator: Operator) -> None:
        self._forget_generated()
        operator.on_change(self._forget_generated)

    def _forget_generated(self) -> None:
        """Both functions are generated when they are first called. Each gives NotImplemented for a call it declines."""
        self.overload_fast_path: library.Handler = functools.partial(self._generate, "overload_fast_path")
        self.dispatcher_kernel: library.Handler = functools.partial(self._generate, "dispatcher_kernel")
        self._modes_without_rule: set[type] = set()

    def _rule_in_python(self, kind: type) -> library.Handler | None:
        """torch asks this on every call under a mode, so the modes that need no rule are remembered.

        Tensor subclasses are not, since a DTensor strategy may be registered later.
        """
        without_rule = self._modes_without_rule
        if kind in without_rule:
            return None
        rule = handlers.in_python(self.operator, kind)
        if rule is None and not issubclass(kind, torch.Tensor):
            without_rule.add(kind)
        return rule

    def _generate(self, name: str, /, *args: object, **kwargs: object) -> Any:
        from .._codegen import overload_call

        with registry.lock:
            setattr(self, name, overload_call.generate(self.operator, name))
        # From this depth, `_call_overload` would take arguments that do not fit for a kernel's own TypeError.
        return NotImplemented if name == "overload_fast_path" else self.dispatcher_kernel(*args, **kwargs)

    def update_keys(self) -> None:
        self.library.withdraw(keep=self._add_keys(self.operator))

    def _add_keys(self, operator: Operator) -> list[str]:
        if not self._has_out_variant and any(kernel.method.takes_out for kernel in operator.kernels):
            from .._compile import out_variant

            self.library.own(out_variant.define(self, operator))
            self._has_out_variant = True
        own = table.keys_of(operator) + table.targets_of(operator.definition.kernels)
        wanted = own + table.targets_of(operator.kernels)
        for key in wanted:
            if key not in self.library.keys:
                handler = handlers.at_key(self, key, handlers.rule_at(operator.qualname, key))
                if key == "Autograd" or table.is_backend(key):
                    handler = functools.partial(_try_generated_kernel, self, handler, key == "Autograd")
                self.library.implement(key, handler, removable=key not in own)
        return wanted


@tracing.skip_dynamo
def _call_overload(entry: Entry, dispatch: library.Handler, /, *args: object, **kwargs: object) -> Any:
    """What a call to `torch.ops` from Python runs in place of `dispatch`."""
    try:
        result = entry.overload_fast_path(*args, **kwargs)
    except TypeError as error:
        if error.__traceback__ and error.__traceback__.tb_next:
            raise
        result = NotImplemented  # The arguments do not fit the parameters, and torch has its own error for that.
    return dispatch(*args, **kwargs) if result is NotImplemented else result


@tracing.skip_dynamo
def _try_generated_kernel(
    entry: Entry, general: library.Handler, is_autograd: bool, /, *args: Any, **kwargs: Any
) -> Any:
    # In inference mode a call passes no autograd key, and so its backend is the first key that it reaches.
    is_first = is_autograd or (torch.is_inference_mode_enabled() and keys.is_at_the_top())
    result = entry.dispatcher_kernel(*args, **kwargs) if is_first else NotImplemented
    return general(*args, **kwargs) if result is NotImplemented else result


def _form_of(operator: Operator) -> tuple[str, frozenset[torch.Tag], bool]:
    """What the dispatcher fixes for good when an op is defined."""
    return operator.signature.schema, table.tags_of(operator), operator.definition.options.effects
