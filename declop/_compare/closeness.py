"""Whether two computations agree, given how far rounding alone could set them apart.

An element may be off by a few units in the last place, plus what the reference itself loses against a run in float64,
plus what moves when the inputs are disturbed in their last place. The last term is what lets ill-conditioned sums,
ties and steps pass without loosening the test of every other element.

A bias over many elements is held to a tighter bound: in a layer norm, a factor of 1.03 is caught in bfloat16, and one
of 1.00002 in float32.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Collection, Iterable, Mapping

import attrs
import torch
from torch import Tensor

from .._torch import accelerators
from .named import Inputs, Outputs, Run
from .tensors import are_identical, is_dense, is_inexact, numbers, position, shape_of, short, show

EPS32 = torch.finfo(torch.float32).eps
EPS64 = torch.finfo(torch.float64).eps


@attrs.frozen
class Tolerance:
    rtol: float = 0.0
    atol: float = 0.0
    eps: float = 0.0
    """The coarsest precision that is known to take part, beyond those of the inputs and the output."""
    slack: float = 1.0
    lenient: bool = False
    """Elements for which the reference gives no finite number may be anything."""
    floors: Mapping[str, float] = attrs.Factory(dict)
    """A further absolute error for some outputs, by name."""
    disturbances: int = 8
    """How often the reference is run on disturbed inputs. With 0, steps and ties get no allowance."""
    rounded: Collection[str] = ()
    """Inputs that are disturbed even if they hold only whole numbers."""


@attrs.frozen
class Difference:
    name: str
    text: str
    hint: str = ""
    """What the pattern of the errors suggests."""
    not_finite: bool = False


def eps_of(values: Iterable[object]) -> float:
    """The coarsest precision among the tensors. Dtypes of 8 bits only store data, so they do not count."""
    dtypes = (value.dtype for value in values if isinstance(value, Tensor) and is_inexact(value))
    return max((torch.finfo(dtype).eps for dtype in dtypes if dtype.itemsize > 1), default=0.0)


def unit(eps: float) -> float:
    """The relative error to expect of correct code. Short floats accumulate in longer ones, and so round only once."""
    return eps if eps > 2 * EPS32 else 16 * eps if eps > 2 * EPS64 else 1024 * eps


def rms(values: Tensor) -> float:
    finite = values[values.isfinite()].double()
    largest = finite.abs().max().item() if finite.numel() else 0.0
    return largest * (finite / largest).square().mean().sqrt().item() if largest else 0.0


def floating(inputs: Inputs) -> list[str]:
    """The names of the dense floating and complex inputs. Those of 8 bits are left out, as in `eps_of`."""
    return [name for name, tensor in inputs.items() if is_inexact(tensor) and is_dense(tensor) and tensor.itemsize > 1]


def widened(inputs: Inputs) -> Inputs:
    wide = {name: accelerators.widest_dtype(inputs[name]) for name in floating(inputs)}
    return inputs | {name: inputs[name].to(dtype) for name, dtype in wide.items()}


def noise_like(tensor: Tensor, seed: int) -> Tensor:
    """Numbers of either sign and of a size from 1/2 to 1, which every floating dtype holds exactly."""
    generator = torch.Generator().manual_seed(seed)
    shape = (*tensor.shape, 2) if tensor.is_complex() else tuple(tensor.shape)
    steps = torch.randint(128, shape, generator=generator, device="cpu")
    noise = (0.5 + (steps // 2) / 128) * (1 - 2 * (steps % 2))
    noise = torch.view_as_complex(noise.float()) if tensor.is_complex() else noise
    return noise.to(tensor.device, tensor.dtype)


def difference_in_form(actual: Outputs, expected: Outputs, whose: str) -> Difference | None:
    if list(actual) != list(expected):
        given, wanted = (", ".join(outputs) or "nothing" for outputs in (actual, expected))
        return Difference("result", f"it gives {given}, but {whose} gives {wanted}")
    for name, value in actual.items():
        other = expected[name]
        if not (isinstance(value, Tensor) and isinstance(other, Tensor)):
            if type(value) is not type(other) and not {type(value), type(other)} <= {int, float}:
                return Difference(name, f"{name} is {show(value)}, but {whose} gives {show(other)}")
            continue
        forms = [(shape_of(t), short(t.dtype), t.device, t.layout) for t in (value, other)]
        for aspect, given_form, wanted_form in zip(("shape", "dtype", "device", "layout"), *forms):
            if given_form != wanted_form:
                return Difference(name, f"{name} has the {aspect} {given_form}, but {whose} gives {wanted_form}")
    return None


def _numbers(value: object) -> Tensor | None:
    if isinstance(value, float | complex):
        value = torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else torch.complex128, device="cpu")
    return numbers(value) if isinstance(value, Tensor) else None


def gap_between(first: Tensor, second: Tensor) -> Tensor:
    gap = (first - second).double().abs().nan_to_num(torch.inf, torch.inf)
    return gap.masked_fill((first == second) | (first.isnan() & second.isnan()), 0)


def _is_near(first: Tensor, second: Tensor, floor: float) -> bool:
    """Whether two arrays could be the same computation at different precisions, and one not garbage."""
    usable = first.isfinite()
    gap = gap_between(first, second)[usable]
    return bool(gap.isfinite().all()) and rms(gap) <= 0.25 * rms(first) + floor


def _floor(inputs: Inputs, eps: float) -> float:
    sizes = [rms(numbers(tensor)) for tensor in inputs.values() if is_inexact(tensor)]
    return 8 * eps * min(max(sizes, default=1.0), 1e3)


def roughly_equal(first: Outputs, second: Outputs, inputs: Inputs) -> bool:
    """For runs in different dtypes. Integers are left out: rounding may tip them either way."""
    if list(first) != list(second):
        return False
    floor = _floor(inputs, eps_of([*inputs.values(), *first.values(), *second.values()]))
    pairs = [(_numbers(first[name]), _numbers(second[name])) for name in first]
    alike = [(a, b) for a, b in pairs if a is not None and b is not None and a.shape == b.shape]
    return all(_is_near(one, other, floor) for one, other in alike if one.is_floating_point())


class Reference:
    """A computation that others are compared with, on one set of inputs. `run` must not write to them."""

    def __init__(
        self, whose: str, run: Run, inputs: Inputs, tolerance: Tolerance, outputs: Outputs | None = None
    ) -> None:
        self.whose, self.run, self.inputs, self.tolerance = whose, run, inputs, tolerance
        self.outputs = run(inputs) if outputs is None else outputs
        self.eps = max(tolerance.eps, eps_of(inputs.values()))

    def attempt(self, inputs: Inputs) -> dict[str, Tensor]:
        """What can be compared of another run, which may well refuse its inputs."""
        found = {}
        with contextlib.suppress(Exception):
            for name, value in self.run(inputs).items():
                other, own = _numbers(value), _numbers(self.outputs.get(name))
                if other is not None and own is not None and other.shape == own.shape:
                    found[name] = other
        return found

    @functools.cached_property
    def _exact(self) -> dict[str, Tensor]:
        wide = widened(self.inputs)
        return self.attempt(wide) if any(wide[name] is not self.inputs[name] for name in wide) else {}

    def _trusts_exact(self, name: str, expected: Tensor) -> bool:
        exact = self._exact.get(name)
        if exact is None or not expected.is_floating_point():
            return exact is not None
        return _is_near(expected, exact, _floor(self.inputs, self.eps))

    def is_reliable(self) -> bool:
        """False where the reference is far from its own run in float64, as after an overflow inside it."""
        names = [name for name in self._exact if isinstance(self.outputs[name], Tensor)]
        return all(self._trusts_exact(name, numbers(self.outputs[name])) for name in names)

    @functools.cached_property
    def _sensitivity(self) -> dict[str, Tensor]:
        own = {name: found for name, value in self.outputs.items() if (found := _numbers(value)) is not None}
        is_wide = bool(self._exact) and all(self._trusts_exact(name, own[name]) for name in self._exact)
        inputs, base = (widened(self.inputs), self._exact) if is_wide else (self.inputs, own)
        # Whole numbers are masks, counts or positions, and are not rounded.
        loose = [
            name for name in floating(inputs) if name in self.tolerance.rounded or numbers(inputs[name]).frac().any()
        ]
        size, moved = min(unit(self.eps) * self.tolerance.slack, 0.125), dict[str, Tensor]()
        for attempt in range(self.tolerance.disturbances if loose else 0):
            step = size if attempt % 2 else -size
            disturbed = {}
            for index, name in enumerate(loose):
                old, noise = inputs[name], noise_like(inputs[name], 100 * (attempt // 2) + index)
                disturbed[name] = torch.where(old.isfinite(), old + old * noise * step, old)
            for name, value in self.attempt(inputs | disturbed).items():
                if name in base:
                    gap = gap_between(value, base[name]).nan_to_num(0, 0)
                    moved[name] = torch.maximum(gap, moved.get(name, gap))
        return moved

    def difference(self, actual: Outputs, closely: bool = False, values: bool = True) -> Difference | None:
        """The first difference, in metadata or, unless `values` is false, in values.

        With `closely`, the reference is not run again, and so only the rounding of the outputs is allowed for.
        """
        found = difference_in_form(actual, self.outputs, self.whose)
        for name in actual if values else ():
            found = found or self._in_values(name, actual[name], closely)
        return found

    def _in_values(self, name: str, value: object, closely: bool) -> Difference | None:
        other, tolerance = self.outputs[name], self.tolerance
        if isinstance(value, Tensor) and are_identical(value, other):
            return None
        actual, expected = _numbers(value), _numbers(other)
        if actual is None or expected is None:
            text = f"{name} is {value!r}, but {self.whose} gives {other!r}"
            return None if value == other else Difference(name, text)
        gap = gap_between(actual, expected)
        if tolerance.lenient:
            gap = gap.masked_fill(~expected.isfinite(), 0)
        if not gap.any():
            return None

        size = expected.double().abs().nan_to_num(0, 0)
        # Fill values, such as the -1e9 of a mask, say nothing about the scale of the rest.
        ordinary = size <= 1e4 * max(size[gap > 0].max().item(), 1.0)
        scale, relative = rms(size[ordinary]), self._relative(other) if expected.is_floating_point() else 0.0
        given = tolerance.atol + tolerance.floors.get(name, 0.0) + tolerance.rtol * size
        allowed, overall = given + relative * (size + scale), rms(given) + 0.5 * relative * scale
        if (gap <= allowed).all() and rms(gap) <= overall:
            return None

        if closely:
            wrong = gap > 4 * allowed
            return self._describe(name, actual, expected, wrong, 4 * allowed) if wrong.any() else None

        if name in self._exact:
            gap = torch.minimum(gap, gap_between(actual, self._exact[name]))
        if self._trusts_exact(name, expected):
            lost = gap_between(expected, self._exact[name]).nan_to_num(0, 0)
            if expected.is_floating_point():
                allowed = allowed + tolerance.slack * (2 * lost + 4 * rms(lost[ordinary]))
                overall += tolerance.slack * 2 * rms(lost[ordinary])
            elif lost.max() == 1 and lost.mean() > 0.01:  # rounding to integers, which the reference gets wrong too
                allowed = allowed + 1
        moved = self._sensitivity.get(name, torch.zeros_like(gap))
        if expected.is_floating_point():
            allowed = allowed + 1.5 * moved + moved.median()
            wrong = gap > allowed
            # Many elements that are each barely within bounds add up to a bias.
            overall += 0.5 * rms(moved) if rms(moved) < 8 * relative * scale else rms(moved)
            if not wrong.any() and gap.numel() >= 32 and rms(gap) > overall:
                wrong, allowed = gap > overall, torch.full_like(gap, overall)
        else:
            wrong = (gap > allowed) & (moved == 0)
        return self._describe(name, actual, expected, wrong, allowed) if wrong.any() else None

    def _relative(self, output: object) -> float:
        own = torch.finfo(output.dtype).eps if isinstance(output, Tensor) and is_inexact(output) else 0.0
        if isinstance(output, Tensor) and output.is_quantized:
            own = EPS32
        eps = max(self.eps, own, EPS64)
        tensors = [tensor for tensor in self.inputs.values() if is_dense(tensor)]
        count = output.numel() if isinstance(output, Tensor) else 1
        terms = max((max(tensor.numel() // max(count, 1), *tensor.shape, 1) for tensor in tensors), default=1)
        # A sum of many terms drifts, by an amount that depends on their order.
        return self.tolerance.slack * (unit(eps) + min(eps, EPS32) * math.sqrt(terms))

    def _describe(self, name: str, actual: Tensor, expected: Tensor, wrong: Tensor, allowed: Tensor) -> Difference:
        gap = gap_between(actual, expected)
        worst = int(gap.masked_fill(~wrong, -1).argmax())
        given, wanted, error, bound = (values.flatten()[worst].item() for values in (actual, expected, gap, allowed))
        count = f"{name} differs from what {self.whose} gives, in {int(wrong.sum())} of {wrong.numel()} elements"
        largest = f"{error:.3g}, at {position(worst, actual.shape)}: {given:.8g} against {wanted:.8g}"
        text = f"{count}.\nThe largest error is {largest} ({bound:.2g} is allowed)"
        not_finite = bool((wrong & ~actual.isfinite()).any())
        return Difference(name, text, pattern(actual.double(), expected.double(), wrong, self.eps), not_finite)


def pattern(actual: Tensor, expected: Tensor, wrong: Tensor, eps: float) -> str:
    """A guess at the fault, from the look of the errors."""
    if (wrong & ~actual.isfinite()).any():
        return "an overflow, a division by zero or 0 * inf, where the reference has a finite number"
    if not actual.any():
        return "every element is zero, so a term is dropped or nothing is written"
    usable = expected.isfinite() & actual.isfinite()
    one, other = actual[usable], expected[usable]
    factor = (one @ other / (other @ other)).item()
    residue = rms(one - factor * other)
    is_multiple = residue <= 0.25 * abs(factor - 1) * rms(other) * min(1, 64 * eps)
    if one.numel() > 1 and abs(factor - 1) > 4 * eps and is_multiple:
        return f"every element is {factor:.4g} times the reference's, so a factor or a sign is wrong"
    if one.numel() > 2 and rms(one.sort().values - other.sort().values) <= 4 * unit(eps) * rms(other):
        return "the right values are in the wrong places, so strides or dimensions are mixed up"
    for dim, size in enumerate(wrong.shape):
        start = int(wrong.movedim(dim, 0).reshape(size, -1).any(1).int().argmax())
        if size >= 8 and start >= size / 2 and wrong.narrow(dim, start, size - start).double().mean() > 0.75:
            return f"only indices from {start} on in dimension {dim} are wrong, so the last block is mishandled"
    if eps < 1e-3 and rms(one - other) < 1e-2 * rms(other):
        return "the error is small: a lower precision on the way, an approximation, or another epsilon"
    return ""
