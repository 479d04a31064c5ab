"""The samples again, in other layouts, empty, and in other dtypes. An op may refuse those, but not get them wrong."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from ..._compare.closeness import Difference, difference_in_form, roughly_equal
from ..._compare.named import Outputs, Point, Run
from ..._compare.tensors import is_dense, is_inexact, show
from ..._dispatch import escape_detection
from .._errors import first_line, is_refusal, raised
from .._report import Failed, Finding, Passed, Skipped
from .._trial import Trial, Way
from .._variants import LAYOUTS, differs, emptied, in_other_dtypes, laid_out, packed
from . import check
from ._sound import can_compare, sound_ways, unsound
from ._support import Gradient, Route, incoming, runnable, written_gradients
from .determinism import determinism
from .mutation import mutation

_STRIDES = (
    "it assumes contiguous memory. Call .contiguous() on what it reads, allocate what it writes with new_empty, "
    "and use reshape for view; or raise an error for such arguments"
)
_DTYPE = "it assumes one dtype. Handle the others, raise an error for them, or leave them to forward with `when`"


@check(rank=70)
def layouts(trial: Trial) -> Iterator[Finding]:
    if not any(map(is_dense, trial.point.values())):
        yield Skipped("no argument is a dense tensor")
        return
    blamed, sound, clean = trial.blamed(determinism), sound_ways(trial), []
    for way in runnable(trial):
        if way.name in blamed:
            yield unsound(trial, way.name, way.name)
        elif not can_compare(trial, way):
            yield Skipped("its effects change its results from call to call", way.name)
        else:
            found = _until_failed(_of_kernel(trial, way, way in sound))
            yield from found
            clean += [way] * (way in sound and not any(isinstance(finding, Failed) for finding in found))
    for route, gradient in written_gradients(trial, clean):
        if route.name in trial.blamed(mutation, determinism):
            yield unsound(trial, route.name, route.name)
        else:
            yield from _until_failed(_of_gradient(trial, route, gradient))


def _until_failed(findings: Iterator[Finding]) -> list[Finding]:
    found = []
    for finding in findings:
        found.append(finding)
        if isinstance(finding, Failed):
            break
    return found


def _shown(label: str, point: Point, base: Point | None = None) -> str:
    changed = [f"{name}={show(t)}" for name, t in point.items() if base is None or t is not base[name]]
    return f"With {label} ({', '.join(changed)}): "


def _takes(trial: Trial, way: Way, point: Point) -> bool:
    return way in trial.ways_at(point)


def _of_kernel(trial: Trial, way: Way, is_sound: bool) -> Iterator[Finding]:
    yield from _in_layouts(trial, way, way.name, trial.runner(way), packed(trial.point))
    if is_sound:
        yield from _when_empty(trial, way)
        yield from _in_dtypes(trial, way)


def _in_layouts(trial: Trial, way: Way, method: str, run: Run, base: Point) -> Iterator[Finding]:
    """Each layout is held against the same code on contiguous copies, so that no other fault shows here."""
    for layout in LAYOUTS:
        # Where all have one layout, an elementwise kernel that ignores strides is right by luck.
        singles = (
            [name for name in base if is_dense(base[name])][:6] if len(base) > 1 and layout == "transposed" else []
        )
        pending: list[str | None] = [None, *singles]
        for only in pending:
            point = laid_out(base, layout, trial.mutable, only)
            if not (differs(point, base) and _takes(trial, way, point)):
                continue
            finding = _in_layout(trial, method, run, point, _shown(f"{layout} tensors", point, base), layout)
            if isinstance(finding, Skipped) and pending == [None] and len(base) > 1:
                pending += list(base)[:6]  # it may refuse one argument and misread another
            yield finding


def _in_layout(trial: Trial, method: str, run: Run, point: Point, label: str, layout: str) -> Finding:
    part = f"{method}, {layout}"
    try:
        expected = trial.against("the contiguous case", lambda at: run(packed(at)), point, slack=4, lenient=True)
    except Exception as error:
        return Skipped(f"it does not take such values: {first_line(error)}", part)
    try:
        actual = run(point)
    except Exception as error:
        if is_refusal(error):
            return Skipped(f"refused: {first_line(error)}", part)
        return Failed(method, label + raised(error), _STRIDES)
    # Which element gets which random number may follow the layout.
    compare = difference_in_form(actual, expected.outputs, expected.whose) if trial.definition.is_random else None
    difference = compare if trial.definition.is_random else expected.difference(actual)
    return Passed(part) if difference is None else Failed(method, label + difference.text, _STRIDES)


def _leaves_torch(trial: Trial, way: Way) -> bool:
    with contextlib.suppress(Exception), escape_detection.watching() as watcher:
        trial.run_on(way, trial.fresh(trial.point))
    return way.name != "forward" or watcher.exit is not None


def empty_point(trial: Trial) -> Point | None:
    """An empty tensor has a null pointer, so code that does not check its arguments gets only the safest guess."""
    is_checked = not _leaves_torch(trial, trial.reference)
    for point in emptied(trial.point):
        first = next(tensor for name, tensor in point.items() if tensor is not trial.point[name])
        has_indices = any(tensor.numel() and not is_inexact(tensor) for tensor in point.values())
        has_sizes = any(type(value) is int and value > 1 for value in trial.flat)
        if not is_checked and (
            has_indices or has_sizes or (first.dim() < 2 and any(t.numel() for t in point.values()))
        ):
            return None
        with contextlib.suppress(Exception):
            trial.runner(trial.reference)(point)
            return point
    return None


def _when_empty(trial: Trial, way: Way) -> Iterator[Finding]:
    point, part = empty_point(trial), f"{way.name}, empty"
    if point is None:
        yield Skipped(f"{trial.reference.name} takes no empty form of the sample", "empty")
    elif way != trial.reference and _takes(trial, way, point):
        cause = "it does not expect a tensor with no elements. Return early for those"
        try:
            difference = _against_reference(trial, trial.runner(way)(point), point)
        except Exception as error:
            label = _shown("no elements", point)
            refused = Skipped(f"refused: {first_line(error)}", part)
            yield refused if is_refusal(error) else Failed(way.name, label + raised(error), cause)
        else:
            yield (
                Failed(way.name, _shown("no elements", point) + difference.text, cause) if difference else Passed(part)
            )


def _against_reference(trial: Trial, actual: Outputs, point: Point) -> Difference | None:
    expected = trial.against(trial.reference.name, trial.runner(trial.reference), point, slack=4, lenient=True)
    if trial.definition.is_random:
        return difference_in_form(actual, expected.outputs, expected.whose)
    return expected.difference(actual)


def _in_dtypes(trial: Trial, way: Way) -> Iterator[Finding]:
    is_opaque = _leaves_torch(trial, way)
    for dtype, point, same in in_other_dtypes(trial.point) if is_opaque else ():
        part = f"{way.name}, {dtype}"
        if not _takes(trial, way, point):
            continue
        if trial.unguarded and dtype != "float64":
            yield Skipped("its memory cannot be guarded against a write of the wrong width", part)
            continue
        try:
            actual = trial.runner(way)(point)
        except Exception as error:
            yield Skipped(f"refused: {first_line(error)}", part)
            continue
        label = _shown(f"{dtype} tensors", point, trial.point)
        if way != trial.reference and not _leaves_torch(trial, trial.reference):
            try:
                difference = _against_reference(trial, actual, point)
            except Exception:  # the kernel takes more than forward does
                pass
            else:
                yield (
                    Failed(way.name, label + difference.text, difference.hint or _DTYPE) if difference else Passed(part)
                )
                if difference is None:
                    continue
        yield _roughly(trial, way.name, trial.runner(way), actual, same, label, part)


def _roughly(trial: Trial, method: str, run: Run, actual: Outputs, same: Point, label: str, part: str) -> Finding:
    """With no reference in that dtype, only garbage can be told from rounding."""
    if trial.definition.is_random:
        return Skipped("its draws may depend on the dtype", part)
    try:
        expected = trial.against("the sample's own dtype", run, same, lenient=True)
    except Exception as error:
        return Skipped(f"it does not take the rounded values: {first_line(error)}", part)
    overflows = any(
        is_inexact(value) and value.dtype is torch.float16 and value.isinf().any() for value in actual.values()
    )
    if roughly_equal(expected.outputs, actual, same):
        return Passed(part)
    converted = {
        n: v.to(expected.outputs[n].dtype) if is_inexact(v) and n in expected.outputs else v for n, v in actual.items()
    }
    difference = expected.difference(converted)
    if difference is None or overflows:
        return Skipped("the sample's values are out of this dtype's range", part)
    return Failed(method, label + difference.text, _DTYPE)


def _of_gradient(trial: Trial, route: Route, gradient: Gradient) -> Iterator[Finding]:
    def run(point: Point) -> Outputs:
        return trial.guarded(gradient.run, point, together=False)

    def follows_route(point: Point) -> bool:
        """A plain call chooses its kernel anew. A refusal by the kernel has been told already."""
        try:
            trial.runner(route.way)(point)
        except Exception:
            return False
        return route.way in trial.ways_at(point)[: 1 if route.way == trial.ways[0] else None]

    base = packed(trial.point)
    weights = incoming(trial, gradient, base)
    for layout in LAYOUTS:
        # The incoming gradient is expanded whenever the loss is a sum.
        for given, label in ((base, "arguments"), (weights, "gradients")):
            point = base | weights | laid_out(given, layout, trial.mutable)
            if differs(point, base | weights) and follows_route(point):
                shown = _shown(f"{layout} {label}", point, base | weights)
                yield _in_layout(trial, route.name, run, point, shown, f"{layout} {label}")
    if route.rule is trial.definition.backward:
        return
    kernel = trial.runner(route.way)
    for dtype, point, same in in_other_dtypes(base):
        part = f"{route.name}, {dtype}"
        try:
            if not (follows_route(point) and roughly_equal(kernel(same), kernel(point), same)):
                continue
            actual = run(point)
        except Exception as error:
            yield Skipped(f"refused: {first_line(error)}", part)
        else:
            yield _roughly(trial, route.name, run, actual, same, _shown(f"{dtype} tensors", point, base), part)
