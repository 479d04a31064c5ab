"""A sample with other values in its tensors: other signs and magnitudes, zeros, ties, other masks and indices.

- Floating tensors change together and one at a time. They get magnitudes from 1e-12 to 1e6, a large mean, rows of
  zeros, halves, the op's own thresholds, the values of another argument, and large values in float16.
- Incoming gradients are made large, as under a loss scale.
- Masks get other patterns, whole rows, all and none.
- Indices get another order, repeats, the op's `ignore_index`, and negative values where `forward` takes those.
- Integers that are data get both signs, zeros and large values.
- With `nonfinite=True`, NaN and both infinities must come out where they do from `forward`.
"""

from __future__ import annotations

import contextlib
import functools
import math
import re
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._compare.closeness import eps_of
from ..._compare.named import Inputs
from .._differences import typical
from .._trial import Trial
from .._variants import FLOATS
from .case import Case
from .contract import Contract
from .domains import Content, Domain, domains_of


class Draw:
    """The values of one tensor, and what a change needs to make others from them."""

    def __init__(self, values: Tensor, tensor: Tensor, constants: Sequence[float], seed: int) -> None:
        self.values, self.constants = values, constants
        self.generator = torch.Generator().manual_seed(seed)
        self.eps = eps_of([tensor])
        self.is_half = tensor.dtype is torch.float16

    def normal(self) -> Tensor:
        return torch.randn(self.values.shape, generator=self.generator, dtype=self.values.dtype)

    def uniform(self) -> Tensor:
        return torch.rand(self.values.shape, generator=self.generator, dtype=torch.float64)

    def unit(self) -> Tensor:
        """The values with their own signs, at a size of about 1."""
        values = self.values if self.values.any() else self.normal()
        return values / typical(values) * (0.45 + 0.45 * self.uniform())

    def choice(self, options: Sequence[float]) -> Tensor:
        chosen = torch.tensor(options, dtype=torch.float64)[(self.uniform() * len(options)).long()]
        return chosen.to(self.values.dtype)

    def some(self) -> Tensor:
        """True for every third element, from the first."""
        return (torch.arange(self.values.numel()) % 3 == 0).view(self.values.shape)

    def rows(self, dim: int) -> Tensor:
        """True for every other line along a dimension, from the first."""
        shape = list(self.values.shape)
        if shape:
            shape[dim] = 1
        return (torch.arange(math.prod(shape)) % 2 == 0).view(shape)

    def ramp(self) -> Tensor:
        """From 0 to 1 along the last dimension."""
        return torch.linspace(0, 1, self.values.shape[-1], dtype=torch.float64) if self.values.dim() else self.uniform()

    @property
    def large(self) -> float:
        """Enough for `exp` to overflow, and in float16 a square."""
        return 1000.0 if self.eps < 1e-10 else 200.0

    @property
    def offset(self) -> float:
        """So large that its square swallows 1, and small enough that it does not itself."""
        return 128.0 if self.eps > 1e-4 else float(round(0.35 / self.eps**0.5))


class Change(NamedTuple):
    label: str
    make: Callable[[Draw], Tensor]
    cause: str
    flags: Mapping[str, Any] = types.MappingProxyType({})
    """Attributes of the `Case`."""
    one_by_one: bool = False
    """Also change each argument alone. Otherwise that is done only if `forward` refuses the change of all."""


_SIGNS = "it relies on the signs or the range of the sample's values"
_OVERFLOW = "an overflow, as in exp() without the maximum subtracted, a fixed bound, or a narrower dtype on the way"
_CANCELS = "a cancellation, as in mean(x * x) - mean(x) ** 2, or a maximum that starts at 0 or at a fixed number"
_EPSILON = "an epsilon that is missing, has another value or stands in another place, or an underflow"
_ZEROS = "a division by zero, 0 * inf, or a test that takes 0 for a missing or negative value"
_TIES = "equal elements are all counted, or > and >= are mixed up, or it rounds halves another way"
_MILD, _GRID, _TINY = {"is_mild": True}, {"is_on_grid": True}, {"is_tiny": True}


def _grid(draw: Draw, signed: bool = True) -> Tensor:
    constants = [value for value in draw.constants if abs(value) < 64 and (value * 64).is_integer()]
    steps = [0.5, 1, 1, 1.5, 2.5, 2.5, *map(abs, constants * 2)]
    return draw.choice([0, *steps, *(-step for step in steps)] if signed else [step for step in steps if step])


def _tiny(draw: Draw, size: float) -> Tensor:
    return draw.unit() * (max(size, 2e-3) if draw.is_half else size)


MIXED = Change("values of both signs", lambda d: d.normal() * 1.5 * typical(d.values), _SIGNS, _MILD, True)
NEGATIVE = Change("negative values", lambda d: -d.unit().abs() - 0.5, _SIGNS, _MILD)
POSITIVE = Change("positive values", lambda d: d.unit().abs() + 0.5, _SIGNS, _MILD)
LARGE = Change("large values", lambda d: d.unit() * d.large, _OVERFLOW, {}, True)
TIES = Change("ties and round numbers", _grid, _TIES, _GRID)
CHANGES = (
    MIXED,
    NEGATIVE,
    POSITIVE,
    Change("values between 0 and 1", lambda d: d.uniform(), _SIGNS),
    Change("values up to about 30", lambda d: d.normal() * 10, _SIGNS),
    Change("values up to about 30", lambda d: d.unit().abs() * 10, _SIGNS),
    LARGE,
    Change("large values of the other sign", lambda d: d.unit() * -d.large, _OVERFLOW),
    Change("very large values", lambda d: d.unit() * 1e6, _OVERFLOW, {"has_gradients": False}),
    Change("a large mean", lambda d: d.normal() + d.offset, _CANCELS),
    Change("a large negative mean", lambda d: d.normal() - d.offset, _CANCELS),
    Change("very negative values", lambda d: (d.uniform() + 1) * -1e10, _CANCELS, {"has_gradients": False}),
    Change("values of many magnitudes", lambda d: d.unit() * 10 ** (6 * d.uniform() - 4), _OVERFLOW),
    Change("rows of different magnitudes", lambda d: d.unit() + d.rows(-1) * d.large, _CANCELS),
    Change("small values", lambda d: _tiny(d, 2e-3), _EPSILON, _TINY, True),
    Change("tiny values", lambda d: _tiny(d, 1e-6), _EPSILON, _TINY),
    Change("very tiny values", lambda d: _tiny(d, 1e-12), _EPSILON, _TINY),
    Change("values near 1", lambda d: 1 - 10 ** (-1 - 4 * d.uniform()), _EPSILON),
    Change("some zeros", lambda d: d.values.masked_fill(d.some(), 0), _ZEROS, _GRID),
    Change("rows of zeros", lambda d: d.values.masked_fill(d.rows(-1), 0), _ZEROS, _GRID),
    Change("only zeros", lambda d: torch.zeros_like(d.values), _ZEROS, _GRID, True),
    TIES,
    Change("positive ties and round numbers", lambda d: _grid(d, signed=False), _TIES, _GRID),
    Change("equal values", lambda d: torch.ones_like(d.values), _TIES, _GRID),
)
_NONFINITE = "it drops or spreads what is not finite, as fmax(), a comparison or a multiplication by a mask does"


def _constants(trial: Trial) -> list[float]:
    return [float(value) for value in trial.flat if type(value) in (int, float)]


def changed(sample: Trial, base: Trial, change: Change, names: Sequence[str], prefix: str = "") -> Case | None:
    """`base`, which is the sample or is derived from it, with a change to some tensors. None if they cannot take it."""
    domains, inputs, gains = sample.kept(domains_of), {}, []
    for name in names:
        domain, tensor = domains[name], base.inputs[name]
        draw = Draw(domain.load(tensor), tensor, _constants(base), list(domains).index(name))
        with contextlib.suppress(ValueError):
            values = domain.project(change.make(draw).to(draw.values.dtype))
            if (new := values.to(tensor.dtype).to(tensor.device)).isfinite().all() and new.numel():
                inputs[name] = new
                gains.append(max(1.0, float(values.abs().max()) / max(float(domain.values.abs().max()), 1.0)))
    if not inputs:
        return None
    label, gain = f"{prefix}{change.label} in {', '.join(inputs)}", math.prod(sorted(gains)[-3:])
    return Case(label, base.derive(inputs), change.cause, gain=gain, keeps_range=False, **change.flags)


def names_with(sample: Trial, content: Content) -> list[str]:
    unread = sample.kept(Contract).unread
    if unread and content is not Content.NUMBERS:
        return []
    return [name for name, domain in sample.kept(domains_of).items() if domain.content is content]


def changed_numbers(sample: Trial, base: Trial, change: Change, prefix: str = "") -> Iterator[Case]:
    names, contract = names_with(sample, Content.NUMBERS), sample.kept(Contract)
    together = changed(sample, base, change, names, prefix)
    is_valid = together is not None and contract.expected(together.trial) is not None
    if together is not None and is_valid:
        yield together
    if len(names) > 1 and (not is_valid or (change.one_by_one and base is sample)):
        yield from filter(None, (changed(sample, base, change, [name], prefix) for name in names[:5]))


def in_dtype(trial: Trial, dtype: torch.dtype) -> Trial | None:
    """With the sample's main floating dtype replaced by a short one. None if it is short itself."""
    own = next((tensor.dtype for tensor in trial.inputs.values() if tensor.dtype in FLOATS), None)
    if own is None or own.itemsize == 2:
        return None
    return trial.derive({name: tensor.to(dtype) for name, tensor in trial.inputs.items() if tensor.dtype is own})


def _equal_arguments(sample: Trial) -> Iterator[Case]:
    domains, names = sample.kept(domains_of), names_with(sample, Content.NUMBERS)
    for index, first in enumerate(names[:3]):
        for second in names[index + 1 : 4]:
            one, other = domains[first], domains[second]
            is_alike = one.values.shape == other.values.shape and one.values.dtype is other.values.dtype
            if is_alike and set(other.properties) <= set(one.properties):
                trial = sample.derive({second: other.restore(one.values)})
                yield Case(f"the values of {first} in {second} too", trial, _ZEROS, is_on_grid=True)


def _halves(sample: Trial) -> Iterator[Case]:
    """Values that land halfway between two integers once they are divided or multiplied by a number of the op."""
    factors = [value for value in sample.flat if type(value) is float and 2**-8 <= abs(value) <= 2**8 and value != 1]
    for factor in factors[:2] if "round" in sample.kept(Contract).called else ():
        for step in (factor, 1 / factor):
            halves = [step * half for half in (-2.5, -1.5, -0.5, 0.5, 1.5, 2.5)]
            make = functools.partial(Draw.choice, options=halves)
            yield from changed_numbers(sample, sample, Change(f"odd multiples of {step / 2:g}", make, _TIES, _GRID))


def other_masks(sample: Trial, base: Trial, prefix: str = "") -> Iterator[Case]:
    cause = "it assumes where the masked elements are, or that every row or block has some that are not"
    for name in names_with(sample, Content.MASK)[:3]:
        domain, tensor = sample.kept(domains_of)[name], base.inputs[name]
        draw = Draw(tensor.cpu(), tensor, (), 0)
        low = float(domain.values.min()) if domain.values.numel() and domain.values.dtype is not torch.bool else 0
        low, high = (low, 0) if low < 0 else (0, 1)
        shuffled = draw.uniform() < 0.5
        patterns = {
            "only the end of each row set": draw.ramp() > 0.6,
            "only the end of each row clear": draw.ramp() <= 0.6,
        }
        if base is sample:
            patterns |= {"another pattern": shuffled, "all set": shuffled | True, "all clear": shuffled & False}
            patterns |= {"whole rows set": shuffled | draw.rows(-1), "whole rows clear": shuffled & ~draw.rows(-1)}
        for label, pattern in patterns.items():
            values = torch.where(pattern.expand(tensor.shape), high, low)
            yield Case(f"{prefix}{label} in {name}", base.derive({name: domain.restore(values)}), cause, is_mild=True)


def _markers(trial: Trial) -> Iterator[tuple[str, int]]:
    """Arguments and fields such as `ignore_index`, whose value stands for something special among the indices."""
    for parameter, value in zip(trial.definition.parameters + trial.definition.fields, trial.values):
        if type(value) is int and re.search(r"ignore|pad.*(idx|index|id)$|blank", parameter.name):
            yield parameter.name, value


def _other_indices(sample: Trial, domain: Domain) -> Iterator[Case]:
    values, name = domain.values, domain.name
    draw = Draw(values, domain.tensor, (), 0)
    cause = "it assumes that indices are distinct, in order or above zero, or that no segment is empty"

    def case(label: str, new: Tensor, is_unusual: bool = False) -> Case:
        if "sorted" in domain.properties and values.dim() == 1 and values[0] == 0:  # offsets keep their ends
            new = new.sort().values
            new[0], new[-1] = values[0], values[-1]
        trial = sample.derive({name: domain.restore(domain.project(new))})
        return Case(f"{label} in {name}", trial, cause, is_unusual, is_unusual, is_mild=True)

    if values.dim():
        yield case("the reverse order", values.flip(-1))
    for label, marker in _markers(sample):
        yield case(f"some entries equal to {label}", values.masked_fill(draw.some(), marker))
    if "nll_loss_forward" in sample.kept(Contract).called and not any(_markers(sample)):
        yield case("torch's default ignore_index", values.masked_fill(draw.some(), -100), is_unusual=True)
    if "distinct" not in domain.properties:
        yield case("repeated entries", values.flatten()[(draw.uniform() * (values.numel() + 1) // 2).long()])
        yield case("only the largest entry", torch.full_like(values, int(values.max())))
        yield case("zeros", values * draw.rows(0) * (draw.uniform() < 0.5), is_unusual=not domain.checks_indices)
        if domain.checks_indices and "sorted" not in domain.properties and domain.tensor.dtype.is_signed:
            yield case("negative entries", torch.where(values >= 0, -1 - values, values), is_unusual=True)


def _other_integers(sample: Trial, domain: Domain) -> Iterator[Case]:
    draw, limits = Draw(domain.values, domain.tensor, (), 0), torch.iinfo(domain.tensor.dtype)
    options = {"both signs": domain.values * draw.choice([-1, 1]), "some zeros": domain.values * draw.choice([0, 1])}
    if not limits.min:
        del options["both signs"]
    if limits.bits > 16:  # More digits than the next shorter integer or the float of that width has.
        options["large values"] = domain.values + (2**24 if limits.bits == 32 else 2**53) + 1
    elif domain.values.abs().max() >= 16:
        options["the extremes of its dtype"] = draw.choice([limits.min, limits.max, limits.max])
    cause = "an overflow, a conversion to floating point, or a division that rounds negative numbers the other way"
    for label, values in options.items():
        yield Case(f"{label} in {domain.name}", sample.derive({domain.name: domain.restore(values)}), cause)


def _nonfinite(sample: Trial) -> Iterator[Case]:
    for name in names_with(sample, Content.NUMBERS)[:4]:
        tensor = sample.inputs[name]
        for value in (-math.inf, math.inf, math.nan):
            for where, places in (("first", [0]), ("last", [-1]), ("first half of the", slice(tensor.numel() // 2))):
                new: Inputs = {name: tensor.clone(memory_format=torch.contiguous_format)}
                new[name].view(-1)[places] = value
                label = f"{value} as the {where} {'elements' if 'half' in where else 'element'} of {name}"
                yield Case(label, sample.derive(new), _NONFINITE, has_gradients=False, is_finite=False)


def other_values(sample: Trial) -> Iterator[Case]:
    domains = sample.kept(domains_of)
    for change in CHANGES:
        yield from changed_numbers(sample, sample, change)
    yield from _equal_arguments(sample)
    yield from _halves(sample)
    if not sample.definition.options.surrogate and all(t.dtype is not torch.float16 for t in sample.inputs.values()):
        cause = "it is not linear in its gradient: it clips it, or passes it through float16"
        yield Case("large incoming gradients", sample, cause, gain=2.0**20, loss_scale=2.0**20)
    if (half := in_dtype(sample, torch.float16)) is not None:
        cause = "an intermediate value overflows. Compute in float32, or leave float16 out of the kernel's `dtypes`"
        change = LARGE._replace(cause=cause, flags={"has_gradients": False})
        yield from changed_numbers(sample, half, change, "float16 and ")
    yield from other_masks(sample, sample)
    for name in names_with(sample, Content.INDICES)[:4]:
        yield from _other_indices(sample, domains[name])
    for name in names_with(sample, Content.INTEGERS)[:4]:
        yield from _other_integers(sample, domains[name])
    if sample.settings.nonfinite:
        yield from _nonfinite(sample)
