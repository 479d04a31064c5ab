"""The samples again, in other layouts, empty, and in other dtypes. An op may refuse those, but not get them wrong."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

import torch

from ..._compare.closeness import Difference, roughly_equal
from ..._compare.named import Inputs, Outputs, Run
from ..._compare.tensors import is_dense, is_inexact, show
from ..._dispatch import escape_detection
from .._errors import first_line, is_refusal, raised
from .._report import Failed, Finding, Passed, Skipped, until_failed
from .._trial import Impl, Trial
from .._variants import LAYOUTS, contiguous, differs, emptied, in_other_dtypes, laid_out
from . import check
from ._sound import sound_impls, unsound
from ._support import Gradient, GradPath, written_gradients
from .determinism import can_compare, determinism
from .mutation import mutation

_STRIDES = (
    "it assumes contiguous memory. Call .contiguous() on what it reads, allocate what it writes with new_empty, "
    "and use reshape for view; or raise an error for such arguments"
)
_DTYPE = "it assumes one dtype. Handle the others, raise an error for them, or leave them to forward with `when`"


@check(rank=70)
def layouts(trial: Trial) -> Iterator[Finding]:
    if not any(map(is_dense, trial.inputs.values())):
        yield Skipped("no argument is a dense tensor")
        return
    blamed, sound, clean = trial.blamed(determinism), sound_impls(trial), []
    for impl in trial.runnable():
        if impl.name in blamed:
            yield unsound(trial, impl.name, impl.name)
        elif not can_compare(trial, impl):
            yield Skipped("its effects change its results from call to call", impl.name)
        else:
            found = list(until_failed(_of_kernel(trial, impl, impl in sound)))
            yield from found
            if impl in sound and not any(isinstance(finding, Failed) for finding in found):
                clean.append(impl)
    for path, gradient in written_gradients(trial, clean):
        if path.name in trial.blamed(mutation, determinism):
            yield unsound(trial, path.name, path.name)
        else:
            yield from until_failed(_of_gradient(trial, path, gradient))


def shown(label: str, inputs: Inputs, base: Inputs | None = None) -> str:
    changed = [f"{name}={show(t)}" for name, t in inputs.items() if base is None or t is not base[name]]
    return f"With {label} ({', '.join(changed)}): "


def _of_kernel(trial: Trial, impl: Impl, is_sound: bool) -> Iterator[Finding]:
    yield from _in_layouts(trial, impl, impl.name, trial.runner(impl), contiguous(trial.inputs))
    if is_sound:
        yield from _when_empty(trial, impl)
        yield from _in_dtypes(trial, impl)


def _in_layouts(trial: Trial, impl: Impl, method: str, run: Run, base: Inputs) -> Iterator[Finding]:
    """Each layout is compared with the same code on contiguous copies, so that no other fault shows here."""
    for layout in LAYOUTS:
        # Where all have one layout, an elementwise kernel that ignores strides is right by luck.
        pending: list[str | None] = [None]  # the one input to lay out, or None for all
        if len(base) > 1 and layout == "transposed":
            pending += [name for name in base if is_dense(base[name])][:6]
        for only in pending:
            inputs = laid_out(base, layout, trial.mutable, only)
            if not (differs(inputs, base) and impl in trial.impls_for(inputs)):
                continue
            finding = _in_layout(trial, method, run, inputs, shown(f"{layout} tensors", inputs, base), layout)
            if isinstance(finding, Skipped) and pending == [None] and len(base) > 1:
                pending += list(base)[:6]  # it may refuse one argument and misread another
            yield finding


def _in_layout(trial: Trial, method: str, run: Run, inputs: Inputs, label: str, layout: str) -> Finding:
    part = f"{method}, {layout}"
    try:
        expected = trial.against("the contiguous case", lambda at: run(contiguous(at)), inputs, slack=4, lenient=True)
    except Exception as error:
        return Skipped(f"it does not take such values: {first_line(error)}", part)
    # Which element gets which random number may follow the layout.
    values = not trial.definition.is_random
    return _outcome(lambda: expected.difference(run(inputs), values=values), method, part, label, _STRIDES)


def _outcome(compare: Callable[[], Difference | None], method: str, part: str, label: str, cause: str) -> Finding:
    """An op may refuse unusual inputs on purpose. Any other error is a failure, as is a difference."""
    try:
        difference = compare()
    except Exception as error:
        if is_refusal(error):
            return Skipped(f"refused: {first_line(error)}", part)
        return Failed(method, label + raised(error), cause)
    return Passed(part) if difference is None else Failed(method, label + difference.text, cause)


def _leaves_torch(trial: Trial, impl: Impl) -> bool:
    with contextlib.suppress(Exception), escape_detection.watching() as watcher:
        trial.run_on(impl, trial.copied(trial.inputs))
    return impl.name != "forward" or watcher.value_escape is not None


def empty_inputs(trial: Trial) -> Inputs | None:
    """Empty inputs that the reference takes. Code outside torch could crash on invalid ones, so it gets no guesses."""
    is_checked = not _leaves_torch(trial, trial.reference)
    for inputs in emptied(trial.inputs):
        first = next(tensor for name, tensor in inputs.items() if tensor is not trial.inputs[name])
        has_indices = any(tensor.numel() and not is_inexact(tensor) for tensor in inputs.values())
        has_sizes = any(type(value) is int and value > 1 for value in trial.flat)
        may_be_weight = first.dim() < 2 and any(tensor.numel() for tensor in inputs.values())
        if not is_checked and (has_indices or has_sizes or may_be_weight):
            return None
        if trial.error_from(trial.reference, inputs) is None:
            return inputs
    return None


def _when_empty(trial: Trial, impl: Impl) -> Iterator[Finding]:
    inputs, part = empty_inputs(trial), f"{impl.name}, empty"
    if inputs is None:
        yield Skipped(f"{trial.reference.name} takes no empty form of the sample", "empty")
    elif impl != trial.reference and impl in trial.impls_for(inputs):
        cause = "it does not expect a tensor with no elements. Return early for those"
        label, run = shown("no elements", inputs), trial.runner(impl)
        yield _outcome(lambda: _against_reference(trial, run(inputs), inputs), impl.name, part, label, cause)


def _against_reference(trial: Trial, actual: Outputs, inputs: Inputs) -> Difference | None:
    expected = trial.against(trial.reference.name, trial.runner(trial.reference), inputs, slack=4, lenient=True)
    return expected.difference(actual, values=not trial.definition.is_random)


def _in_dtypes(trial: Trial, impl: Impl) -> Iterator[Finding]:
    is_opaque = _leaves_torch(trial, impl)
    for dtype, inputs, same in in_other_dtypes(trial.inputs) if is_opaque else ():
        part = f"{impl.name}, {dtype}"
        if impl not in trial.impls_for(inputs):
            continue
        if trial.unguarded and dtype != "float64":
            yield Skipped("its memory cannot be guarded against a write of the wrong width", part)
            continue
        try:
            actual = trial.runner(impl)(inputs)
        except Exception as error:
            yield Skipped(f"refused: {first_line(error)}", part)
            continue
        label = shown(f"{dtype} tensors", inputs, trial.inputs)
        if impl != trial.reference and not _leaves_torch(trial, trial.reference):
            with contextlib.suppress(Exception):  # the kernel may take more than forward does
                difference = _against_reference(trial, actual, inputs)
                if difference is None:
                    yield Passed(part)
                    continue
                yield Failed(impl.name, label + difference.text, difference.hint or _DTYPE)
        yield _roughly(trial, impl.name, trial.runner(impl), actual, same, label, part)


def _roughly(trial: Trial, method: str, run: Run, actual: Outputs, same: Inputs, label: str, part: str) -> Finding:
    """With no reference in this dtype, compare with the sample's own dtype, which shows only gross errors."""
    if trial.definition.is_random:
        return Skipped("its draws may depend on the dtype", part)
    try:
        expected = trial.against("the sample's own dtype", run, same, lenient=True)
    except Exception as error:
        return Skipped(f"it does not take the rounded values: {first_line(error)}", part)
    if roughly_equal(expected.outputs, actual, same):
        return Passed(part)
    inexact = {name: value for name, value in actual.items() if is_inexact(value)}
    overflows = any(value.dtype is torch.float16 and value.isinf().any() for value in inexact.values())
    converted = {name: inexact[name].to(value.dtype) for name, value in expected.outputs.items() if name in inexact}
    difference = expected.difference(actual | converted)
    if difference is None or overflows:
        return Skipped("the sample's values are out of this dtype's range", part)
    return Failed(method, label + difference.text, _DTYPE)


def _of_gradient(trial: Trial, path: GradPath, gradient: Gradient) -> Iterator[Finding]:
    def reaches_impl(inputs: Inputs) -> bool:
        """Whether a call on these inputs reaches the same impl. If that refuses them, `_of_kernel` has said so."""
        if trial.error_from(path.impl, inputs) is not None:
            return False
        return path.impl in trial.impls_for(inputs)[: 1 if path.impl == trial.impls[0] else None]

    run = gradient.guarded
    base = contiguous(trial.inputs)
    weights = gradient.incoming(base)
    for layout in LAYOUTS:
        # The incoming gradient is expanded whenever the loss is a sum.
        for given, label in ((base, "arguments"), (weights, "gradients")):
            inputs = base | weights | laid_out(given, layout, trial.mutable)
            if differs(inputs, base | weights) and reaches_impl(inputs):
                prefix = shown(f"{layout} {label}", inputs, base | weights)
                yield _in_layout(trial, path.name, run, inputs, prefix, f"{layout} {label}")
    if path.rule is trial.definition.backward:
        return
    kernel = trial.runner(path.impl)
    for dtype, inputs, same in in_other_dtypes(base):
        part = f"{path.name}, {dtype}"
        try:
            if not (reaches_impl(inputs) and roughly_equal(kernel(same), kernel(inputs), same)):
                continue
            actual = run(inputs)
        except Exception as error:
            yield Skipped(f"refused: {first_line(error)}", part)
        else:
            yield _roughly(trial, path.name, run, actual, same, shown(f"{dtype} tensors", inputs, base), part)
