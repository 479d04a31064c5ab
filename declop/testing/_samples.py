"""Collecting the samples of an op, from the caller or its `samples` method, and binding each to the schema."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs
import torch

from .._dispatch.operator import Operator
from .._fields import required_fields
from .._lower.signature import Flat
from .._op import Op
from ._state import seed_devices


class Sample:
    """The arguments of one call, for an op's `samples` method to yield.

    >>> import declop, torch
    >>> class Scale(declop.Op):
    ...     by: float = 2.0
    ...     def forward(self, x: torch.Tensor) -> torch.Tensor:
    ...         return x * self.by
    ...     def samples(self, device):
    ...         yield declop.testing.Sample(torch.randn(3, device=device), by=0.5)
    >>> declop.testing.check(Scale, only="mutation").passed
    ['mutation']

    Args:
        *args: The positional arguments of `forward`.
        **kwargs: Its keyword arguments, and fields.
    """

    __module__ = "declop.testing"

    def __init__(self, /, *args: object, **kwargs: object) -> None:
        self.args, self.kwargs = args, kwargs
        self.rtol = self.atol = 0.0
        self.op: Op | None = None
        """For a recorded call, its instance. The fields among the keywords have been through their converters."""

    def within(self, *, rtol: float = 0.0, atol: float = 0.0) -> Sample:
        """This sample, with `rtol` and `atol` allowed beyond rounding, for a kernel that approximates on purpose."""
        sample = Sample(*self.args, **self.kwargs)
        sample.rtol, sample.atol, sample.op = rtol, atol, self.op
        return sample

    def __repr__(self) -> str:
        words = [*map(repr, self.args), *(f"{name}={value!r}" for name, value in self.kwargs.items())]
        return f"Sample({', '.join(words)})"


def devices_here() -> list[torch.device]:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return [torch.device("cpu"), *([] if accelerator is None else [accelerator])]


def _owner(subject: Op | type[Op]) -> Op:
    """The instance whose `samples` is called. It lacks the fields that have no default: the samples give those."""
    if isinstance(subject, Op):
        return subject
    if not required_fields(subject):
        return subject()
    partial = object.__new__(subject)
    for field in attrs.fields(subject):
        if field.default is not attrs.NOTHING and not isinstance(field.default, attrs.Factory):  # type: ignore[arg-type]
            vars(partial)[field.name] = field.default
    return partial


def declared(subject: Op | type[Op], operator: Operator, devices: Sequence[torch.device]) -> Iterator[Sample]:
    """What `samples` yields, the same each time."""
    function = operator.definition.samples
    if function is None:
        yield from [] if operator.definition.parameters else [Sample()]
        return
    for device in devices:
        seed_devices([device], 0)
        try:
            yield from map(_as_sample, function(_owner(subject), device) or ())
        except AttributeError as error:
            if isinstance(subject, Op) or error.name not in required_fields(subject):
                raise
            raise TypeError(f"it reads the field {error.name}, which {_lacks_default(subject, [error.name])}") from None


def _lacks_default(cls: type[Op], names: Sequence[str]) -> str:
    example = ", ".join(f"{name}=..." for name in names)
    return f"has no default. Check an instance, {cls.__name__}({example}), or yield Sample(..., {example})"


def _as_sample(value: Any) -> Sample:
    if isinstance(value, Sample):
        return value
    if isinstance(value, Mapping):
        return Sample(**value)
    return Sample(*value) if type(value) in (tuple, list) else Sample(value)


def with_fields(subject: Op | type[Op], fields: Mapping[str, object]) -> Op:
    if isinstance(subject, Op):
        return attrs.evolve(subject, **fields) if fields else subject  # type: ignore[misc]
    if missing := [name for name in required_fields(subject) if name not in fields]:
        raise TypeError(f"the field {' and the field '.join(missing)} {_lacks_default(subject, missing)}")
    return subject(**fields)


def bind(subject: Op | type[Op], operator: Operator, sample: Sample) -> tuple[Op, Flat]:
    """The instance to call, and the slots of the call."""
    aliases = {field.alias for field in attrs.fields(operator.cls) if field.init}
    fields = {name: value for name, value in sample.kwargs.items() if name in aliases}
    op = with_fields(subject, fields) if sample.op is None else sample.op
    kwargs = {name: value for name, value in sample.kwargs.items() if name not in aliases}
    return op, operator.signature.flatten(op, operator.signature.values_of(sample.args, kwargs))
