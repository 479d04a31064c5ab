"""The fake gives the structure, shapes, strides, dtypes and devices that each kernel gives."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..._compare import named
from ..._compare.forms import differs_from_fake
from ..._compare.named import Outputs, Point
from ..._compare.tensors import is_dense, show
from ..._functions import use
from ..._torch import checking
from .._errors import first_line, lacks_rule, raised
from .._report import Failed, Finding, Passed, Skipped
from .._trial import Trial, Way
from .._variants import laid_out, mapped, other_values, with_sizes
from . import check
from ._support import runnable
from .determinism import determinism
from .kernels import kernels
from .layouts import empty_point

_CAUSES = {
    "strides": "compiled code indexes the result by the fake's strides. empty_like keeps those of its argument, while "
    "new_empty and .contiguous() do not: use in fake what the kernel uses",
    "shape": "a size in fake is wrong or fixed. One that depends on data needs declop.dynamic_size()",
    "dtype": "fake leaves out a dtype, or a promotion",
}


@check(rank=30)
def fake(trial: Trial) -> Iterator[Finding]:
    method = "fake" if trial.definition.fake else "forward"
    is_dynamic = True
    for symbolic in (False, True):
        try:
            promised(trial, trial.point, symbolic)
        except Exception as error:
            if symbolic and not trial.definition.fake:  # some of torch's own functions take no symbolic size
                is_dynamic = False
                yield Skipped(f"forward cannot be traced with them: {first_line(error)}", "dynamic shapes")
                break
            reason = None if trial.definition.fake else lacks_rule(error)
            cause = "it reads data, which a fake tensor lacks, or treats a symbolic size as a Python int"
            yield (
                Skipped(reason) if reason else Failed(method, "With dynamic shapes: " * symbolic + raised(error), cause)
            )
            return
    # A kernel that disagrees with forward is at fault itself.
    blamed = trial.blamed(kernels)
    ways = [way for way in runnable(trial) if way.name not in blamed]
    failures = (_compare(trial, way, *case) for case in _cases(trial, is_dynamic) for way in ways)
    failure = next(filter(None, failures), None)
    if failure is None and trial.definition.fake and ways:
        failure = _forgets_device(trial) or _pins_size(trial, ways[-1])
    if failure is not None:
        yield Failed(method, *failure)
    else:
        yield Passed() if ways else Skipped("no kernel passes the check kernels")


def promised(trial: Trial, point: Point, symbolic: bool = False, needs: Sequence[bool] | None = None) -> Outputs:
    with checking.fakes(symbolic) as to_fake, torch.no_grad():
        flat = trial.flat_of(
            {name: to_fake(tensor) for name, tensor in point.items()}, needs or trial.needs_patterns[0]
        )
        return named.returned(trial.signature, trial.operator.call(flat))


def _real(trial: Trial, way: Way, point: Point, needs: Sequence[bool]) -> Outputs:
    """Through the dispatcher, which may yet lay the results out as a derived fake does."""

    def run(own: Point) -> Outputs:
        trial.seed()
        with torch.no_grad(), contextlib.nullcontext() if way.method is None else use(trial.op, way.name):
            return named.returned(trial.signature, trial.operator.call(trial.flat_of(own, needs)))

    return trial.guarded(run, point)


def _sizes(point: Point) -> list[int]:
    return list(dict.fromkeys(size for tensor in point.values() if is_dense(tensor) for size in tensor.shape if size))


def _cases(trial: Trial, is_dynamic: bool) -> Iterator[tuple[str, Point, Sequence[bool], bool]]:
    point, every = trial.point, trial.needs_patterns[0]
    for needs in trial.needs_patterns:
        yield trial.under(needs), point, needs, False
    if is_dynamic:
        yield "With dynamic shapes: ", point, every, True
    others = [(f"{layout} arguments", laid_out(point, layout)) for layout in ("transposed", "strided")]
    if trial.definition.fake or not trial.definition.has_body:
        others += other_values(point)
        for size in _sizes(point)[:4]:
            others += [
                (f"size {size} changed to {new}", with_sizes(point, {size: new})) for new in (size + 1, 2 * size)
            ]
        others += [("empty arguments", empty) for empty in filter(None, [empty_point(trial)])]
    for label, other in others:
        shown = ", ".join(f"{name}={show(tensor)}" for name, tensor in other.items())
        yield f"With {label} ({shown}): ", other, every, False


def _compare(
    trial: Trial, way: Way, label: str, point: Point, needs: Sequence[bool], symbolic: bool
) -> tuple[str, str] | None:
    try:
        if point is not trial.point:
            if way not in trial.ways_at(point):
                return None
            trial.runner(trial.reference)(point)  # it knows best which arguments are valid
        expected = promised(trial, point, symbolic, needs)
        actual = _real(trial, way, point, needs)
    except Exception as error:
        if point is trial.point and way.name not in trial.blamed(determinism):
            return label + raised(error), "it cannot run as the kernel does"
        return None
    problem = differs_from_fake(actual, expected)
    if problem is None:
        return None
    cause = next((cause for word, cause in _CAUSES.items() if f"has the {word}" in problem), "")
    return f"{label}from {way.name}, {problem}", cause or f"fake does not describe what {way.name} returns"


def _forgets_device(trial: Trial) -> tuple[str, str] | None:
    """On the CPU, a tensor that is made without a device looks right. Meta tensors stand in for any other device."""
    if not (trial.point and all(map(is_dense, trial.point.values()))):
        return None
    with contextlib.suppress(Exception), torch.no_grad():
        assert trial.definition.fake is not None
        flat = trial.flat_of(mapped(trial.point, lambda tensor: tensor.to("meta")), trial.needs_patterns[0])
        found = []
        for default in ("cpu", "meta"):
            with torch.device(default):
                returns = trial.signature.pack(trial.operator.invoke(trial.definition.fake, flat), None, "fake")
            found.append(named.returned(trial.signature, returns))
        for name, value in found[0].items():
            if isinstance(value, Tensor) and value.device != found[1][name].device:
                problem = f"for arguments on the meta device, the fake puts {name} on the default device"
                return problem, "torch.empty without device=. Use x.new_empty(...) or torch.empty_like(x)"
    return None


def _pins_size(trial: Trial, way: Way) -> tuple[str, str] | None:
    """A size that passes from an argument to a result must stay a symbol on the way."""
    symbolic = promised(trial, trial.point, symbolic=True)
    for size in _sizes(trial.point):
        suspects = [
            (name, dim)
            for name, value in symbolic.items()
            for dim, found in enumerate(value.shape if isinstance(value, Tensor) and _has_sizes(value) else ())
            if size > 1 and checking.is_pinned(found) and found == size
        ]
        with contextlib.suppress(Exception):
            larger = with_sizes(trial.point, {size: size + 1})
            pair = (trial.runner(way)(larger), promised(trial, larger)) if suspects else ({}, {})
            for name, dim in suspects:
                if list(pair[1]) == list(symbolic) and all(found[name].shape[dim] == size + 1 for found in pair):
                    problem = f"With dynamic shapes: the fake fixes dimension {dim} of {name} at {size}"
                    return problem, "int(), len() or range() of a size, so each new size compiles anew. Use x.shape"
    return None


def _has_sizes(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested
