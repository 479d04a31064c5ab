"""One definition of an op, as its rules see it.

Rules only read an `Operator`. The few attributes that change after construction are written by `_register` alone, and
whatever a rule works out from them it keeps in a function of its own, marked `@cached_per_operator`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

from .._errors import MissingRuleError
from .._lower.signature import Flat, Signature
from .._read.definition import BackwardKernel, Definition, Function, Kernel, Method
from .._torch import keys, library, tracing
from . import current_device

_State = TypeVar("_State")
_Function = TypeVar("_Function", bound=Callable[..., Any])


class Operator:
    overload: library.Overload
    """Set when the op is registered."""

    def __init__(
        self,
        cls: type,
        definition: Definition,
        signature: Signature,
        *,
        forward_op: Operator | None = None,
        python_call: Callable[..., Any] | None = None,
    ) -> None:
        self.cls, self.definition, self.signature = cls, definition, signature
        self.title, self.qualname = definition.title, definition.identity.qualname
        self.forward_op = forward_op
        """For the op `<name>_backward`, the op whose backward kernels it holds."""
        self.python_call = python_call
        """For a higher-order op, what a call of the class runs in place of a call to the dispatcher."""

        self.kernels: tuple[Kernel, ...] = definition.kernels
        """The class's own, and those that others have added."""
        self.backward_kernels: tuple[BackwardKernel, ...] = definition.own_backward_kernels
        """Likewise."""
        self.wrapped: dict[Method, Function] = {}
        """For the kernels that are not called as they are written: what `kernel_options` has made of them."""
        self.backward_op: Operator | None = None
        self.existing_keys: set[str] | None = None
        """With `existing=`, the dispatch keys that are served by the kernels which the op already had."""
        self.is_current = True
        self.retired: str | None = None
        """Why this definition can no longer be called."""

        self._kept: dict[Hashable, Any] = {}
        self._cached: dict[Hashable, Any] = {}
        self._listeners: list[Callable[[], None]] = []

    def kept(self, make: Callable[[Operator], _State]) -> _State:
        """State that another module has for this op. It is made once, and is freed with the op."""
        state: _State = self._kept.get(make) or self._kept.setdefault(make, make(self))
        return state

    def all_kernels(self) -> list[Kernel | BackwardKernel]:
        return [*self.kernels, *self.backward_kernels]

    def on_change(self, listener: Callable[[], None]) -> None:
        self._listeners.append(listener)

    def changed(self) -> None:
        """Say that calls may now take another path, so that nothing which was worked out before is used again."""
        self._cached = {}
        for listener in self._listeners:
            listener()

    def instance(self, flat: Flat) -> Any:
        """The instance whose fields are in a flat call."""
        return self.with_fields({field.parameter.name: field.rebuild(flat) for field in self.signature.fields})

    def with_fields(self, fields: dict[str, Any]) -> Any:
        """An instance, from values that were converted and validated when the first one was made."""
        op: Any = object.__new__(self.cls)
        vars(op).update(fields)
        if hasattr(op, "__attrs_post_init__"):
            op.__attrs_post_init__()
            vars(op).update(fields)
        return op

    def function_of(self, method: Method) -> Function:
        return self.wrapped.get(method, method.function)

    def invoke(self, method: Method, flat: Flat, *leading: object, **extra: object) -> Any:
        """Call a method that takes `forward`'s parameters, and give what it returns."""
        signature = self.signature
        if method.takes_needs and signature.needs is not None:
            extra["needs"] = signature.read_needs(flat[signature.needs])
        if signature.in_modules:
            from . import module_calls

            call = functools.partial(self.call_method, self.function_of(method), flat, *leading, **extra)
            options = self.definition.options
            recomputes = options.recompute and not (options.random or options.effects)
            return module_calls.run(signature, method.name, flat, call, recomputes)
        args, kwargs = signature.rebuild(flat)
        return self.call_method(self.function_of(method), flat, *leading, *args, **kwargs, **extra)

    def call_method(self, function: Callable[..., Any], flat: Flat, /, *args: object, **kwargs: object) -> Any:
        """Every rule calls the author's code through here, with the instance whose fields are in `flat`."""
        if not tracing.is_faking():
            return function(self.instance(flat), *args, **kwargs)
        from . import traced_methods

        with traced_methods.traced(self.title, function, flat):
            return function(self.instance(flat), *args, **kwargs)

    def run(self, method: Method, flat: Flat, **extra: object) -> Flat:
        """`invoke` on the device of the call, with the result checked and flattened."""
        return self.signature.pack(current_device.call(flat, self.invoke, method, flat, **extra), flat, method.name)

    def call(self, flat: Flat) -> Flat:
        """Call the op from the top of the dispatcher."""
        args, kwargs = self.signature.unbind(flat)
        return self.signature.from_dispatcher(self.overload(*args, **kwargs))

    def redispatch(self, key_set: keys.KeySet, flat: Flat) -> Flat:
        return self.call_handler(self.overload.redispatch, key_set, flat)

    def call_handler(self, handler: library.Handler, key_set: keys.KeySet, flat: Flat) -> Flat:
        """Call a kernel that takes its arguments as the dispatcher passes them."""
        args, kwargs = self.signature.unbind(flat)
        return self.signature.from_dispatcher(handler(key_set, *args, **kwargs))

    def is_foreign(self, *dispatch_keys: str) -> bool:
        """Whether one of these keys has a kernel that was registered through `torch.library`, and not by declop."""
        if self.existing_keys is not None:
            return not self.existing_keys.isdisjoint(dispatch_keys)
        return any(library.foreign_name(self.qualname, key) in library.FOREIGN for key in dispatch_keys)

    def has_foreign_kernel(self) -> bool:
        prefix = library.foreign_name(self.qualname, "")
        return any(name.startswith(prefix) for name in list(library.FOREIGN))

    def missing(self, what: str, reason: str, remedy: str) -> MissingRuleError:
        return MissingRuleError(f"{self.title} ({self.qualname}, {self.definition.place}) {what}: {reason}.\n{remedy}.")


def cached_per_operator(function: _Function) -> _Function:
    """Like `functools.cache`, for a function of an operator. The results go when that changes, or is freed."""

    @functools.wraps(function)
    def cached(operator: Operator, *args: Hashable) -> Any:
        known, key = operator._cached, (function, *args)
        if key not in known:
            known[key] = function(operator, *args)
        return known[key]

    return cast(_Function, cached)
