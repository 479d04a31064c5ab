"""Tracing `forward`, or another spelling, into terms.

Nothing is known of a call before it is found, so the first traces are made on made-up arguments and fields. These are
the *outlines*. There are several, since `forward` may branch on an optional argument, a flag, a rank or a size.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from .._dispatch import escape_detection
from .._dispatch.operator import Operator
from .._errors import MissingRuleError
from .._lower.signature import Binding, Flat, fill, map_slots, tensors_in
from .._op import Op, operator_of
from .._read.definition import NO_DEFAULT, Method
from .._torch import tracing
from .._types import collections, leaves, records, unions
from .._types.kind import Kind
from . import spellings, terms
from .recording import TermRecorder, Unmatchable
from .terms import Term

_SMALL, _LARGE = 24, 7680
"""Made-up sizes, with many divisors."""
_MOST_VARIANTS, _MOST_GUESSES = 32, 48


@attrs.frozen(eq=False)
class Pattern:
    """One trace of a method."""

    method: Method
    flat: Flat
    variables: list[Term]
    """One for each tensor in `flat`, in order."""
    results: list[Term]
    main: int
    """The position of the result that takes the most steps. A search starts from that one."""
    steps: int


@attrs.frozen(eq=False)
class SoughtOp:
    """An op that a Fuser looks for."""

    operator: Operator
    instance: Op | None
    """None where the fields are read from the matched code."""
    outlines: list[Pattern]


def trace(operator: Operator, method: Method, flat: Flat, fake_mode: Any, may_guard: bool = True) -> Pattern:
    recorder, tensors = TermRecorder(fake_mode, may_guard=may_guard, expands_ops=True), tensors_in(flat)
    for tensor in tensors:
        recorder.define(tensor, terms.leaf(tensor))
    variables = [recorder.term_of(tensor) for tensor in tensors]
    with recorder.recording(), escape_detection.watching():
        results = [recorder.term_of(tensor) for tensor in tensors_in(spellings.run(operator, method, flat))]
    steps = [sum(term.op not in (terms.LEAF, *terms.WRAPPERS) for term in terms.beneath([each])) for each in results]
    if not any(steps):
        raise Unmatchable("it computes nothing but casts, copies and reshapes")
    used = terms.beneath(results)
    for argument in operator.signature.arguments:
        if any(v not in used for v, t in zip(variables, tensors) if any(t is own for own in argument.tensors(flat))):
            raise Unmatchable(f"its result does not use the values of {argument.parameter.name}")
    return Pattern(method, flat, variables, results, steps.index(max(steps)), max(steps))


def target_of(op: Op | type[Op]) -> SoughtOp:
    operator = operator_of(op)
    definition, instance = operator.definition, op if isinstance(op, Op) else None
    if reason := spellings.why_never_fused(operator):
        raise operator.missing("cannot be fused", reason, "Call it in the model itself")
    others = spellings.marked(operator)
    outlines = [outline for method in others for outline in _outlines(operator, instance, method)]
    with contextlib.suppress(*[MissingRuleError] if others else []):
        outlines = _outlines(operator, instance, definition.forward) + outlines
    return SoughtOp(operator, instance, outlines)


def _outlines(operator: Operator, instance: Op | None, method: Method) -> list[Pattern]:
    remedy = "Write it in plain torch code, or add such a method and mark it with @declop.spelling"
    if method is operator.definition.forward and not operator.definition.has_body:
        raise operator.missing("cannot be fused", "forward has no body", remedy)
    tracer = _OutlineTracer(operator, method)
    for flat in _made_up_calls(operator, instance):
        tracer.guess_tensors(flat)
    if not tracer.found and tracer.refusal is None:
        for flat in _sampled_calls(operator, instance):
            tracer.attempt(flat, [(tensor.shape, tensor.dtype) for tensor in tensors_in(flat)])
    if tracer.found:
        return list(tracer.found.values())
    if tracer.refusal is not None:
        raise operator.missing("cannot be fused", f"{method.name} cannot be matched, since {tracer.refusal}", remedy)
    reason = f"no arguments were found on which {method.name} runs"
    if tracer.error is not None:
        reason += f" ({type(tracer.error).__name__}: {escape_detection.summary(tracer.error)})"
    raise operator.missing("cannot be fused", reason, "Give the class a `samples` method") from tracer.error


class _OutlineTracer:
    def __init__(self, operator: Operator, method: Method) -> None:
        self.operator, self.method, self.fake_mode = operator, method, tracing.new_fake_mode()
        self.found: dict[object, Pattern] = {}
        self.refusal: str | None = None
        self.error: Exception | None = None

    def attempt(self, flat: Flat, forms: Sequence[tuple[Sequence[int], torch.dtype]]) -> bool:
        """Whether other shapes and dtypes need not be tried."""
        with self.fake_mode:
            flat = fill(flat, [torch.empty(shape, dtype=dtype, device="cpu") for shape, dtype in forms])
        try:
            pattern = trace(self.operator, self.method, flat, self.fake_mode)
        except Exception as error:
            if isinstance(error, Unmatchable | escape_detection.LeftTorch):
                self.refusal = self.refusal or str(error)
                return True
            if escape_detection.is_untraceable(error):
                self.refusal = self.refusal or f"it needs data ({escape_detection.summary(error)})"
                return True
            self.error = self.error or error
            return False
        ops = tuple(term.op for term in terms.beneath(pattern.results) if term.op not in terms.WRAPPERS)
        self.found.setdefault((ops, repr(map_slots(lambda _: "tensor", flat))), pattern)
        return True

    def guess_tensors(self, flat: Flat) -> None:
        """For each rank of the first tensor, the first guess that works. One is repeated with other dtypes."""
        is_first = True
        for rank in (2, 3, 4, 1):
            for ranks, dtypes in itertools.islice(_guesses(len(tensors_in(flat)), rank), _MOST_GUESSES):
                if self.attempt(flat, [([_SMALL] * count, dtype) for count, dtype in zip(ranks, dtypes)]):
                    for size, other in [(_LARGE, torch.bfloat16), (_SMALL, torch.complex64)] if is_first else ():
                        others = [other if dtype is torch.float32 else dtype for dtype in dtypes]
                        self.attempt(flat, [([size] * count, dtype) for count, dtype in zip(ranks, others)])
                    is_first = False
                    break


def _guesses(count: int, rank: int) -> Iterator[tuple[Sequence[int], Sequence[torch.dtype]]]:
    """Ranks and dtypes for some tensors. At most one holds indices or a mask."""
    floats = [torch.float32] * count
    others = [[*floats[:at], dtype, *floats[at + 1 :]] for dtype in (torch.int64, torch.bool) for at in range(count)]
    for rest in itertools.product(dict.fromkeys([rank, 1, 2]), repeat=max(count - 1, 0)):
        yield from (([rank, *rest], dtypes) for dtypes in [floats, *others[::-1]])


def _made_up_calls(operator: Operator, instance: Op | None) -> Iterator[Flat]:
    """Their tensors only mark places. Floats take unusual values, by which they are recognised, and then defaults."""
    signature, seen = operator.signature, set[str]()
    bindings = signature.arguments + signature.fields
    for floats in ((0.1371 + 0.0213 * index for index in itertools.count()), None):
        options = [_options(operator, instance, binding, floats) for binding in bindings]
        for values in itertools.islice(_nearest_first(options), _MOST_VARIANTS):
            fields = dict(zip((field.parameter.name for field in signature.fields), values[len(signature.arguments) :]))
            holder = type("Fields", (), fields)
            flat = signature.flatten(holder, values[: len(signature.arguments)])
            if (text := repr(flat)) not in seen:
                seen.add(text)
                yield flat


def _nearest_first(options: list[list[Any]]) -> Iterator[Sequence[Any]]:
    """Combinations of one option each. Those that differ from the first in a single place come before the others."""
    if all(options):
        first = [choices[0] for choices in options]
        yield first
        for at, choices in enumerate(options):
            yield from ([*first[:at], choice, *first[at + 1 :]] for choice in choices[1:])
        yield from itertools.product(*options)


def _options(operator: Operator, instance: Op | None, binding: Binding, floats: Iterator[float] | None) -> list[Any]:
    parameter, is_field = binding.parameter, any(binding is field for field in operator.signature.fields)
    if is_field and instance is not None:
        return [getattr(instance, parameter.name)]
    values = _values_of(parameter.kind, parameter.default, floats)
    if is_field and not values:
        reason = f"its field {parameter.name} has no default, and {parameter.kind.label} cannot be read from code"
        raise operator.missing("cannot be fused", reason, f"Pass an instance: {operator.title}({parameter.name}=...)")
    return values


def _values_of(kind: Kind, default: Any, floats: Iterator[float] | None) -> list[Any]:
    given = [default] if default is not NO_DEFAULT and kind.accepts(default, False) else []
    if isinstance(kind, leaves.TensorKind):
        return [torch.empty(0, device="cpu"), *([None] if kind.columns[0].has_optional_items else [])]
    if isinstance(kind, unions.Union):
        return [value for member in kind.members for value in _values_of(member, default, floats)]
    if isinstance(kind, leaves.Float | leaves.Scalar):
        return [next(floats)] if floats else given or [0.5]
    if isinstance(kind, leaves.Nothing):
        return [None]
    if isinstance(kind, leaves.Int):
        return given or [1, 2]
    if isinstance(kind, leaves.Bool | leaves.Choice) or (isinstance(kind, leaves.Atom) and kind.cls is torch.dtype):
        every = kind.values if isinstance(kind, leaves.Choice) else (False, True) if kind.cls is bool else terms.FLOATS
        return given + [value for value in every if value not in given]
    if isinstance(kind, collections.Items) and isinstance(kind.item, leaves.TensorKind):
        return [kind.container([torch.empty(0, device="cpu")] * length) for length in (2, 3, 1, 4)]
    if isinstance(kind, records.Record) and not given:
        members = [_values_of(member, NO_DEFAULT, floats) for member in kind.members]
        return [kind.join(list(parts)) for parts in itertools.islice(_nearest_first(members), _MOST_VARIANTS)]
    return given


def _sampled_calls(operator: Operator, instance: Op | None) -> list[Flat]:
    from ..testing import _samples, _state

    subject, devices = instance or operator.cls, [torch.device("cpu")]
    with _state.isolated(devices, []):
        calls = [_samples.bind(subject, operator, each) for each in _samples.declared(subject, operator, devices)]
    return [flat for op, flat in calls if instance is None or op == instance]


def tensor_names(operator: Operator, flat: Flat) -> list[str]:
    """The name of each tensor's slot."""
    slots = zip(operator.signature.slots, flat)
    return [slot.name for slot, value in slots for _ in tensors_in([value], Tensor)]
