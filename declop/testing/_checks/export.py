"""An exported program equals the eager op, also once it has been saved and loaded."""

from __future__ import annotations

import functools
import io
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..._compare.named import Inputs, Outputs, after_call
from ..._types.handles import holds_opaque
from .._errors import first_line, raised, succeeds
from .._report import Failed, Finding, Passed, Skipped
from .._trial import Trial
from . import check
from .compile import clones, from_eager, obstacle


class _Wrapper(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *tensors: Tensor) -> Any:
        return self.function(*tensors)


def _export(trial: Trial, function: Callable[..., Any]) -> torch.export.ExportedProgram:
    return torch.export.export(_Wrapper(function), tuple(tensor.clone() for tensor in trial.inputs.values()))


def _reloaded(program: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    buffer = io.BytesIO()
    program.example_inputs = None  # they would be pickled, and are no part of the op
    torch.export.save(program, buffer)
    buffer.seek(0)
    return torch.export.load(buffer)


def _run_clones(trial: Trial, saved: bool) -> None:
    program = _export(trial, lambda *tensors: [*clones(*tensors), torch.ones(())])
    (_reloaded(program) if saved else program).module()(*trial.copied(trial.inputs).values())


def _by_identity(trial: Trial) -> list[str]:
    parameters = trial.definition.parameters + trial.definition.fields
    given = [parameter for parameter, value in zip(parameters, trial.values) if value is not None]
    return [p.name for p in given if p.kind.holds_modules or holds_opaque(p.kind)]


@check(rank=100)
def export(trial: Trial) -> Iterator[Finding]:
    if skipped := obstacle(trial):
        yield skipped
        return
    if names := _by_identity(trial):
        yield Skipped(f"{' and '.join(names)} is passed by identity, so an exported program cannot store it")
        return
    written, constants, order = [after_call(name) for name in trial.updated], dict[str, Any](), list[str]()

    def traced(*tensors: Tensor) -> list[Any]:
        outputs = trial.call(dict(zip(trial.inputs, tensors)))
        order[:] = outputs
        computed = Tensor | torch.SymInt | torch.SymFloat | torch.SymBool
        constants.update((name, value) for name, value in outputs.items() if not isinstance(value, computed))
        # A program with no output cannot be loaded.
        return [*(value for name, value in outputs.items() if name not in (*written, *constants)), torch.ones(())]

    def run(program: torch.export.ExportedProgram, inputs: Inputs) -> Outputs:
        module = program.module()
        trial.seed()
        results = iter(module(*inputs.values()))
        known = constants | {after_call(name): inputs[name] for name in trial.updated}
        return {name: known[name] if name in known else next(results) for name in order}

    program = None
    for part, label in (("", "exported"), ("save and load", "saved and loaded")):
        try:
            program = _export(trial, traced) if program is None else _reloaded(program)
            actual = run(program, trial.copied(trial.inputs, aliased=False))
        except Exception as error:
            if not succeeds(functools.partial(_run_clones, trial, saved=bool(part))):
                yield Skipped(f"torch.export fails on any program with such tensors: {first_line(error)}", part)
            else:
                cause = "an argument, a field or a result is of a type that an exported program cannot hold"
                yield Failed("", f"When it is {label}, it {raised(error)}", cause)
            return
        if difference := from_eager(trial, trial.caller(trial.impls[0]), actual):
            cause = "the result depends on something that the program does not record"
            yield Failed(trial.impls[0].name, f"Once it is {label}, {difference.text}", cause)
            return
        yield Passed(part)
