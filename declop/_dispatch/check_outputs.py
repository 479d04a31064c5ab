"""Checking that a kernel gives a graph what its fake promised.

A graph is built on the fake's results. Their numbers and the lengths of their lists are constants in it, and Inductor
reads their memory by the fake's dtypes, sizes and strides. So when a graph calls the op, a result with other strides is
copied, an unfinished collective is waited for, and any other difference is an error. Eager callers get what the kernel
returned.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._errors import ContractError
from .._lower.signature import Flat, map_slots, pick, tensors_in
from .._torch import callers, guards, memory, tracing
from .._types.results import ENCODED_VALUES, encode_in_sizes
from .expected_outputs import ANY, MAX_FORMS, ExpectedOutputs, OutputMetadata, describe, describe_returns
from .operator import Operator

_GUARDS_PER_KEY = 8


class OutputChecks:
    """What is known about the graphs that hold one op."""

    def __init__(self) -> None:
        self.is_traced = False
        self.expected = ExpectedOutputs()
        self.passed: dict[Hashable, list[Callable[..., bool]]] = {}
        """For generated code: guards on the tensors of calls that needed nothing done, by a key that it makes."""

    @property
    def is_active(self) -> bool:
        """A program that is loaded from a file was traced in another process."""
        return self.is_traced or tracing.may_have_loaded_programs()


_checks: weakref.WeakKeyDictionary[Operator, OutputChecks] = weakref.WeakKeyDictionary()


def of(operator: Operator) -> OutputChecks:
    return _checks.get(operator) or _checks.setdefault(operator, OutputChecks())


def note_traced(operator: Operator, flat: Flat, returns: Flat) -> None:
    """Say that a tracer has got these returns from the fake."""
    checks = of(operator)
    checks.passed.clear()
    checks.expected.note(operator, flat, returns)


def placement(written: Sequence[Tensor]) -> list[tuple[Any, ...]]:
    """The shape, strides and memory of each `Mut` tensor, which a graph takes to be the same after the call."""
    return [
        (tensor.shape, tensor.stride(), tensor.storage_offset(), memory.storage_identity(tensor))
        if tensor.layout is torch.strided and not tensor.is_nested
        else ()
        for tensor in written
    ]


def checked(operator: Operator, flat: Flat, returns: Flat, before: Any = None, key: Hashable = None) -> Flat:
    """The returns as their caller needs them. `before` is the `placement` from before the kernel ran.

    With a `key`, a call that needs nothing done leaves a guard in `OutputChecks.passed`.
    """
    checks = of(operator)
    if not (checks.is_active and callers.is_called_by_graph()):
        return returns
    if before:
        _check_written(operator, flat, before)
    finished = map_slots(tracing.wait_for_collective, returns)
    actual = describe_returns(operator, flat, finished)
    expected = checks.expected.find(operator, flat, lambda told: _fits(told, actual)) if returns else []
    if expected is None:
        expected = actual
    elif expected != actual:
        if _fits(expected, actual):
            finished = _with_strides(finished, expected)
        elif operator.forward_op is None:  # Gradients have a check of their own, which lets sparse ones pass.
            raise _differs(operator, expected, actual)
    results = tensors_in(returns)
    if (
        key is not None
        and not operator.signature.views
        and all(new is old for new, old in zip(tensors_in(finished), results))
    ):
        _remember(checks, key, tensors_in(flat) + results, tensors_in(expected, OutputMetadata))
    return finished


def checked_for_any_caller(operator: Operator, flat: Flat, returns: Flat) -> Flat:
    """For an existing op's own kernel, which graphs may call from C++. Any call gets the strides of a derived fake."""
    checks = of(operator)
    if not checks.is_traced or operator.definition.fake is not None or callers.is_called_by_graph():
        return checked(operator, flat, returns)
    return with_derived_strides(operator, flat, returns)


def with_derived_strides(operator: Operator, flat: Flat, returns: Flat) -> Flat:
    if operator.definition.fake is not None or not returns or operator.signature.views:
        return returns
    actual = describe(returns)
    expected = of(operator).expected.find(operator, flat, lambda told: True)
    return _with_strides(returns, expected) if expected != actual and _fits(expected, actual) else returns


def _remember(checks: OutputChecks, key: Hashable, tensors: list[Tensor], results: list[OutputMetadata]) -> None:
    if not tensors or not guards.can_guard(tensors) or any(result.offset for result in results):
        return
    arguments = tensors[: len(tensors) - len(results)]
    sizes: list[list[int | None]] = [[*tensor.shape] for tensor in arguments]
    strides: list[list[int | None]] = [[*tensor.stride()] for tensor in arguments]
    for tensor, result in zip(tensors[len(arguments) :], results):
        sizes.append([None if told is ANY else size for told, size in zip(result.shape, tensor.shape)])
        strides.append([None if told is ANY else step for told, step in zip(result.strides, tensor.stride())])
    if len(checks.passed) > MAX_FORMS:
        checks.passed.clear()
    others = checks.passed.get(key, [])[: _GUARDS_PER_KEY - 1]
    checks.passed[key] = [guards.layout_guard(tensors, sizes, strides), *others]


def _fits(expected: Any, actual: Any) -> bool:
    """Whether two descriptions agree in all but strides and offsets."""
    if isinstance(expected, OutputMetadata) and isinstance(actual, OutputMetadata):
        if (expected.places or actual.places) and not _is_same_view(expected, actual):
            return False
        return expected[:4] == actual[:4] and _fits((expected.shape, expected.inner), (actual.shape, actual.inner))
    if type(expected) in (list, tuple) and type(actual) in (list, tuple):
        return len(expected) == len(actual) and all(map(_fits, expected, actual))
    return expected is ANY or expected == actual or repr(expected) == repr(actual)  # the last is for NaN


def _is_same_view(expected: OutputMetadata, actual: OutputMetadata) -> bool:
    steps = zip(actual.shape, expected.strides, actual.strides)
    is_alike = 0 in actual.shape or all(size == 1 or told in (ANY, step) for size, told, step in steps)
    return is_alike and any(_fits(told, place) for told in expected.places for place in actual.places)


def _with_strides(value: Any, expected: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_with_strides, value, expected))
    if not isinstance(value, Tensor) or expected.places:
        return value
    if expected.inner:
        inner = tracing.inner_tensors(value)
        copies = dict(zip(map(id, inner), _with_strides(inner, expected.inner)))
        return tracing.map_inner(lambda tensor: copies[id(tensor)], value)
    if value.layout is not torch.strided or value.is_nested or expected.subclass or not value.numel():
        return value
    shape, strides = value.shape, _filled_in(expected.strides, value.shape)
    offset = 0 if expected.offset is ANY else expected.offset
    has_strides = all(size == 1 or told == step for size, told, step in zip(shape, strides, value.stride()))
    if has_strides and value.storage_offset() == offset:
        return value
    # Where a fake has promised a broadcast result, the kernel's values can be kept only if they repeat.
    compact = value[tuple(slice(None) if step else slice(1) for step in strides)]
    if compact.shape != shape and not torch.equal(compact.expand(shape), value):
        return value
    span = offset + 1 + sum((size - 1) * step for size, step in zip(shape, strides))
    return value.new_empty(span).as_strided(compact.shape, strides, offset).copy_(compact).expand(shape)


def _filled_in(strides: Sequence[Any], shape: Sequence[int]) -> list[int]:
    """Strides that depend on data are those of a dense tensor, whose last such dimension is the innermost."""
    filled = list(strides)
    for dim in reversed(range(len(filled))):
        if filled[dim] is ANY:
            filled[dim] = max((size * step for size, step in zip(shape, filled) if step is not ANY), default=1)
    return filled


def _check_written(operator: Operator, flat: Flat, before: Sequence[tuple[Any, ...]]) -> None:
    signature = operator.signature
    after = placement(pick(flat, signature.mutable))
    if after == before:
        return
    names = [signature.slots[slot].name for slot in signature.mutable for _ in pick(flat, [slot])]
    name, old, new = next(found for found in zip(names, before, after) if found[1] != found[2])
    if old[:2] == new[:2]:
        change = f"gave its argument {name} other memory, as `set_` or an assignment to `.data` does"
    else:
        change = (
            f"changed its argument {name} from the shape {list(old[0])} and strides {list(old[1])} "
            f"to {list(new[0])} and {list(new[1])}"
        )
    raise ContractError(
        f"{operator.title} ({operator.definition.place}) {change}.\n"
        "In traced code, a kernel may change only the values of a Mut tensor. Pass one of the final shape and write "
        "into it, or return a new tensor."
    )


class _Shown(str):
    def __repr__(self) -> str:
        return str(self)


def _show_tensor(metadata: OutputMetadata) -> _Shown:
    text = f"{metadata.dtype}{list(metadata.shape)} on {metadata.device}"
    if metadata.layout is not torch.strided:
        text += f" in {metadata.layout}"
    if metadata.places:
        index, distance = metadata.places[0]
        text += f", a view of tensor argument {index} with strides {list(metadata.strides)}, {distance} bytes into it"
    if metadata.subclass is not None:
        text = f"{metadata.subclass.__name__}({', '.join(map(_show_tensor, metadata.inner)) or text})"
    return _Shown(text)


def _show(operator: Operator, described: Flat) -> str:
    signature, shown = operator.signature, map_slots(_show_tensor, described, kind=OutputMetadata)
    for index, column in enumerate(signature.returns):
        if column is ENCODED_VALUES:
            shown[index] = encode_in_sizes([0 if size is ANY else size for size in described[index].shape])
    count, values = len(signature.result.columns), []
    for packing, part in ((signature.result, shown[:count]), (signature.residuals, shown[count:])):
        values += packing.slots(part) if packing else []
    return repr(values[0] if len(values) == 1 else tuple(values))


def _differs(operator: Operator, expected: Flat, actual: Flat) -> ContractError:
    definition = operator.definition
    if definition.fake is not None:
        source, remedy = "its fake", "Correct the kernel or `fake`"
    elif definition.options.gufunc is not None:
        source, remedy = "gufunc=", "Make the kernel return the broadcast shape and the promoted dtype, or write `fake`"
    elif any(column.shape is not None for column in operator.signature.returns):
        source = "its annotations"
        remedy = "Correct the shapes, and name an exact dtype such as Float32; or write `fake`"
    elif operator.signature.views and (definition.is_random or definition.options.effects):
        source, remedy = "forward, when traced", "Write a `fake` that takes the same views as the kernel"
    else:
        source, remedy = "forward, when traced", "Make the kernel return what forward does, or write `fake`"
    return ContractError(
        f"{operator.title} ({definition.place}) returned something other than what traced code assumes.\n"
        f"  from {source}: {_show(operator, expected)}\n  from the kernel: {_show(operator, actual)}\n{remedy}. "
        "In `fake`, give a size or an int that depends on data as declop.dynamic_size(); return other such values in "
        "tensors."
    )
