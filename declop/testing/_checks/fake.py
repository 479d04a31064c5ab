"""The fake gives the structure, shapes, strides, dtypes and devices that each kernel gives."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..._compare import named
from ..._compare.forms import differs_from_fake
from ..._compare.named import Inputs, Outputs
from ..._compare.tensors import is_dense
from ..._dispatch import check_outputs
from ..._functions import use
from ..._torch import checking
from .._errors import first_line, lacks_rule, raised
from .._report import Failed, Finding, Passed, Skipped
from .._trial import Impl, Trial
from .._variants import laid_out, mapped, other_values, with_sizes
from . import check
from .determinism import determinism
from .kernels import kernels
from .layouts import empty_inputs, shown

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
            fake_outputs(trial, trial.inputs, symbolic)
        except Exception as error:
            if symbolic and not trial.definition.fake:  # some of torch's own functions take no symbolic size
                is_dynamic = False
                yield Skipped(f"forward cannot be traced with them: {first_line(error)}", "dynamic shapes")
                break
            reason = None if trial.definition.fake else lacks_rule(error)
            cause = "it reads data, which a fake tensor lacks, or treats a symbolic size as a Python int"
            problem = f"With dynamic shapes: {raised(error)}" if symbolic else raised(error)
            yield Skipped(reason) if reason else Failed(method, problem, cause)
            return
    # A kernel that disagrees with forward is at fault itself.
    blamed = trial.blamed(kernels)
    impls = [impl for impl in trial.runnable() if impl.name not in blamed]
    failures = (_compare(trial, impl, *case) for case in _cases(trial, is_dynamic) for impl in impls)
    failure = next(filter(None, failures), None)
    if failure is None and trial.definition.fake and impls:
        failure = _forgets_device(trial) or _pins_size(trial, impls[-1])
    if failure is not None:
        yield Failed(method, *failure)
    else:
        yield Passed() if impls else Skipped("no kernel passes the check kernels")


def fake_outputs(trial: Trial, inputs: Inputs, symbolic: bool = False, needs: Sequence[bool] | None = None) -> Outputs:
    with checking.fakes(symbolic) as to_fake, torch.no_grad():
        fakes = {name: to_fake(tensor) for name, tensor in inputs.items()}
        flat = trial.flat_of(fakes, needs or trial.needs_patterns[0])
        return named.returned(trial.signature, trial.operator.call(flat))


def _real(trial: Trial, impl: Impl, inputs: Inputs, needs: Sequence[bool]) -> Outputs:
    """The results as a graph gets them, which is with the strides of a derived fake."""

    def run(own: Inputs) -> Outputs:
        trial.seed()
        with torch.no_grad(), contextlib.nullcontext() if impl.method is None else use(trial.op, impl.name):
            flat = trial.flat_of(own, needs)
            returns = trial.operator.call(flat)
        return named.returned(trial.signature, check_outputs.with_derived_strides(trial.operator, flat, returns))

    return trial.guarded(run, inputs)


def _sizes(inputs: Inputs) -> list[int]:
    return list(dict.fromkeys(size for tensor in inputs.values() if is_dense(tensor) for size in tensor.shape if size))


def _cases(trial: Trial, is_dynamic: bool) -> Iterator[tuple[str, Inputs, Sequence[bool], bool]]:
    inputs, every = trial.inputs, trial.needs_patterns[0]
    for needs in trial.needs_patterns:
        yield trial.needs_label(needs), inputs, needs, False
    if is_dynamic:
        yield "With dynamic shapes: ", inputs, every, True
    others = [(f"{layout} arguments", laid_out(inputs, layout)) for layout in ("transposed", "strided")]
    if trial.definition.fake or not trial.definition.has_body:
        others += other_values(inputs)
        changes = [(size, new) for size in _sizes(inputs)[:4] for new in (size + 1, 2 * size)]
        others += [(f"size {size} changed to {new}", with_sizes(inputs, {size: new})) for size, new in changes]
        others += [("empty arguments", empty) for empty in filter(None, [empty_inputs(trial)])]
    for label, other in others:
        yield shown(label, other), other, every, False


def _compare(
    trial: Trial, impl: Impl, label: str, inputs: Inputs, needs: Sequence[bool], symbolic: bool
) -> tuple[str, str] | None:
    try:
        if inputs is not trial.inputs:
            if impl not in trial.impls_for(inputs):
                return None
            trial.runner(trial.reference)(inputs)  # if the reference refuses these inputs, they are invalid
        expected = fake_outputs(trial, inputs, symbolic, needs)
        actual = _real(trial, impl, inputs, needs)
    except Exception as error:
        if inputs is trial.inputs and impl.name not in trial.blamed(determinism):
            return label + raised(error), "it cannot run as the kernel does"
        return None
    problem = differs_from_fake(actual, expected)
    if problem is None:
        return None
    cause = next((cause for word, cause in _CAUSES.items() if f"has the {word}" in problem), "")
    return f"{label}from {impl.name}, {problem}", cause or f"fake does not describe what {impl.name} returns"


def _forgets_device(trial: Trial) -> tuple[str, str] | None:
    """On the CPU, a tensor that is made without a device looks right. Meta tensors stand in for any other device."""
    if not (trial.inputs and all(map(is_dense, trial.inputs.values()))):
        return None
    with contextlib.suppress(Exception), torch.no_grad():
        assert trial.definition.fake is not None
        flat = trial.flat_of(mapped(trial.inputs, lambda tensor: tensor.to("meta")), trial.needs_patterns[0])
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


def _pins_size(trial: Trial, impl: Impl) -> tuple[str, str] | None:
    """A size that passes from an argument to a result must stay a symbol on the way."""
    if trial.definition.fake and getattr(trial.definition.fake.function, "may_fix_sizes", False):
        return None
    symbolic = fake_outputs(trial, trial.inputs, symbolic=True)
    tensors = {name: value for name, value in symbolic.items() if isinstance(value, Tensor)}
    sized = {name: t for name, t in tensors.items() if t.layout is torch.strided and not t.is_nested}
    pinned = [(name, dim) for name in sized for dim, size in enumerate(sized[name].shape) if checking.is_pinned(size)]
    for size in _sizes(trial.inputs):
        suspects = [(name, dim) for name, dim in pinned if size > 1 and sized[name].shape[dim] == size]
        with contextlib.suppress(Exception):
            larger = with_sizes(trial.inputs, {size: size + 1})
            pair = (trial.runner(impl)(larger), fake_outputs(trial, larger)) if suspects else ({}, {})
            for name, dim in suspects:
                if list(pair[1]) == list(symbolic) and all(found[name].shape[dim] == size + 1 for found in pair):
                    problem = f"With dynamic shapes: the fake fixes dimension {dim} of {name} at {size}"
                    return problem, "int(), len() or range() of a size, so each new size compiles anew. Use x.shape"
    return None
