"""A sample with another value for one field, or for one argument that is no tensor or is optional.

This finds a kernel that ignores such a value, or has the sample's built in. A change counts only if it changes what
`forward` gives: a block size that `forward` ignores may have limits that only the kernel knows.

An integer also takes 0, and a dimension -1. For another value of an integer a kernel may raise any error, but must not
give a wrong result. The exception is `dim=-1`, which it must take or refuse on purpose.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

import torch
from torch import Tensor

from ..._compare.named import Outputs
from ..._compare.tensors import is_dense, is_inexact, same_outputs, show
from ..._read.definition import Parameter
from ..._types.leaves import Choice
from .._trial import Trial
from .._variants import noise_for
from .case import Case
from .contract import Contract


def _is_dimension(name: str, value: object) -> bool:
    return type(value) is int and abs(value) < 5 and re.search("dim|axis|axes", name) is not None


def _numbers(name: str, value: object, indices: list[int]) -> list[object]:
    if type(value) is bool:
        return [not value]
    if type(value) is float:
        return [0.25, 1e-3] if abs(value) < 1e-3 else [value / 2, value * 3]
    if type(value) is not int:
        return []
    if _is_dimension(name, value):
        return [dim for dim in (0, 1, -1, -2) if dim != value]
    if re.search("ignore|pad.*(idx|index)", name):
        return [*indices[:1], 0]
    others = dict.fromkeys((value + 1, value - 1, 2 * value, 1, 0))
    return [other for other in others if other != value and (other >= 0 or value < 0)]


def _alternatives(parameter: Parameter, value: object, indices: list[int]) -> Iterator[object]:
    """Some are of the wrong type, and the op's signature turns those down."""
    choices = [kind for kind in parameter.kind.walk() if isinstance(kind, Choice)]
    for kind in choices:
        yield from (other for other in kind.values[:8] if other != value)
    if value is None:
        yield from (0.5, 1, 0, True)
    else:
        yield None
    if not choices:
        yield from _numbers(parameter.name, value, indices)
    if isinstance(value, tuple | list) and type(value) in (tuple, list) and len(value) <= 4:
        for index, item in enumerate(value):
            for other in [1] if item is None else _numbers(parameter.name, item, indices)[:2]:
                yield type(value)([*value[:index], other, *value[index + 1 :]])


def _guessed_tensors(sample: Trial, outputs: Outputs) -> Iterator[Tensor]:
    """For an optional tensor that the sample leaves out: a bias, a residual or a mask."""
    known = [t for t in (*outputs.values(), *sample.inputs.values()) if is_inexact(t) and is_dense(t) and t.dim()][:3]
    shapes = [shape for tensor in known for shape in (tensor.shape[-1:], tensor.shape, tensor.shape[1:2])]
    for shape in dict.fromkeys(shapes):
        noise = noise_for(known[0].new_empty(shape).zero_(), 0)
        yield from (noise, torch.arange(noise.numel(), device=noise.device).view(shape) % 3 != 1, noise.abs())


def other_arguments(sample: Trial) -> Iterator[Case]:
    contract = sample.kept(Contract)
    if not contract.validates:
        return
    whole = [tensor for tensor in sample.inputs.values() if is_dense(tensor) and tensor.dtype is torch.int64]
    indices = [int(tensor.max()) for tensor in whole if tensor.numel()]

    def derived(position: int, value: object, must_differ: bool = True) -> Trial | None:
        try:
            trial = sample.derive_with(position, value)
        except Exception:
            return None
        expected = contract.expected(trial)
        return None if expected is None or (must_differ and same_outputs(expected, contract.outputs)) else trial

    for position, parameter in enumerate(sample.definition.parameters + sample.definition.fields):
        name, value = parameter.name, sample.values[position]
        cause = f"it ignores {name}, or is written for one value of it"
        for other in _alternatives(parameter, value, indices):
            if (trial := derived(position, other)) is not None:
                yield Case(
                    f"{name}={other!r}",
                    trial,
                    cause,
                    may_raise=type(other) in (int, tuple, list),
                    needs_bounds_checks=type(other) is int and other == 0 and type(value) is int and abs(value) > 1,
                    is_mild=True,
                    tests_distribution=type(other) is float,
                )
        # Every caller expects -1 to name the last dimension, even where that is the sample's, so an error is a fault.
        if _is_dimension(name, value) and value != -1 and (trial := derived(position, -1, must_differ=False)):
            yield Case(f"{name}=-1", trial, "it does not count a negative dimension from the end", False, True, True)
        for tensor in _guessed_tensors(sample, contract.outputs) if value is None else ():
            if (trial := derived(position, tensor)) is not None:
                is_usual = name in ("bias", "weight") and tensor.dim() == 1 and is_inexact(tensor)
                yield Case(f"{name}={show(tensor)}", trial, cause, True, True, added_to=None if is_usual else sample)
                break
