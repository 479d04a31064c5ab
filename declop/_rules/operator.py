"""One definition of an op, as its rules see it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .._errors import MissingRuleError
from .._lower.signature import Flat, Signature
from .._read.definition import Definition, Kernel, Method
from .._torch import keys, library


def declines(*args: object, **kwargs: object) -> Any:
    return NotImplemented


class Operator:
    overload: library.Overload
    """Set when the op is registered."""
    front: Callable[..., Any] | None = None
    """Takes the op and one value for each parameter, in place of the generated call to the dispatcher."""

    def __init__(self, cls: type, definition: Definition, signature: Signature) -> None:
        self.cls, self.definition, self.signature = cls, definition, signature
        self.title, self.qualname = definition.title, definition.identity.qualname
        self.kernels: tuple[Kernel, ...] = definition.kernels
        """The class's own, and those that others have added."""
        self.companion: Operator | None = None
        self.retired: str | None = None
        """Why this definition can no longer be called."""
        self.is_current = True
        self.was_traced = False
        self.was_forced = False
        self.met_tangents = False
        """Compiled code does not announce forward mode, so an op that has met it always looks for tangents."""
        self.cache: dict[object, Any] = {}
        """Whatever rules work out from the above. `changed` empties it."""
        self.traced_strides: set[bool] = set()
        """For the results of the derived fake: whether each was contiguous."""
        self.theirs: set[str] | None = None
        """With `existing=`: the keys at which the op's own kernels serve."""
        self.audit: Callable[[Operator, Flat, Flat], None] | None = None
        """Holds the returns of a kernel against what graphs assume of them. Tracing sets it."""
        self.entrance: Callable[..., Any] = declines
        """A quicker kernel for the dispatcher, made for this op. It gives NotImplemented for a call that it leaves."""
        self.bypass: Callable[..., Any] = declines
        """Likewise, but it takes a call to `torch.ops` before the dispatcher does."""
        self.listeners: list[Callable[[], None]] = []

    def changed(self) -> None:
        self.cache = {}
        for listener in self.listeners:
            listener()

    def instance(self, flat: Flat) -> Any:
        """The op that a flat call describes."""
        return self.with_fields({field.parameter.name: field.rebuild(flat) for field in self.signature.fields})

    def with_fields(self, fields: dict[str, Any]) -> Any:
        """An instance, from values that were converted and validated when the first one was made."""
        op: Any = object.__new__(self.cls)
        vars(op).update(fields)
        if hasattr(op, "__attrs_post_init__"):
            op.__attrs_post_init__()
            vars(op).update(fields)
        return op

    def invoke(self, method: Method, flat: Flat, *leading: object, **extra: object) -> Any:
        """Call a method that takes `forward`'s parameters."""
        signature = self.signature
        args, kwargs = signature.rebuild(flat)
        if method.takes_needs and signature.needs is not None:
            kwargs["needs"] = signature.read_needs(flat[signature.needs])
        return method.function(self.instance(flat), *leading, *args, **kwargs, **extra)

    def run(self, method: Method, flat: Flat, **extra: object) -> Flat:
        return self.signature.pack(self.invoke(method, flat, **extra), flat, method.name)

    def call(self, flat: Flat) -> Flat:
        """Call the op from the top of the dispatcher."""
        args, kwargs = self.signature.unbind(flat)
        return self.signature.from_dispatcher(self.overload(*args, **kwargs))

    def redispatch(self, key_set: keys.KeySet, flat: Flat) -> Flat:
        return self.signature.from_dispatcher(library.redispatch(self.overload, key_set, *self.signature.unbind(flat)))

    def is_foreign(self, *dispatch_keys: str) -> bool:
        """Whether somebody has registered a kernel for one of these keys through `torch.library`."""
        if self.theirs is not None:
            return not self.theirs.isdisjoint(dispatch_keys)
        return any(library.foreign_name(self.qualname, key) in library.FOREIGN for key in dispatch_keys)

    def missing(self, what: str, reason: str, remedy: str) -> MissingRuleError:
        return MissingRuleError(f"{self.title} ({self.qualname}, {self.definition.place}) {what}: {reason}.\n{remedy}.")
