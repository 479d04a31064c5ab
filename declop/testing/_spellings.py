"""Part of the check `kernels`: each `@declop.spelling` has the values and the gradients of the op."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from .._compare.named import Inputs, Outputs
from .._fuser import spellings
from .._read.definition import Method
from ._derivatives import vjp_of
from ._errors import raised
from ._report import Failed, Finding, Passed
from ._trial import Trial

_Call = Callable[[Inputs], Outputs]
_CAUSE = "a Fuser puts the op in the place of code like this, so the two must agree"


def compare_spellings(trial: Trial) -> Iterator[Finding]:
    for method in spellings.marked(trial.operator):
        try:
            problem = _difference(trial, method)
        except Exception as error:
            problem = raised(error)
        yield Failed(method.name, problem, _CAUSE) if problem else Passed(method.name)


def _difference(trial: Trial, method: Method) -> str | None:
    def spelled(inputs: Inputs) -> Outputs:
        flat = trial.flat_of(inputs, trial.needs_patterns[0])
        return trial.outputs_of(trial.signature.unpack(spellings.run(trial.operator, method, flat), flat), flat)

    pairs: list[tuple[_Call, _Call]] = [(trial.caller(trial.reference), spelled)]
    if trial.differentiable:
        chosen = trial.with_gradients.__contains__
        pairs.append((vjp_of(pairs[0][0], trial.differentiable, chosen), vjp_of(spelled, trial.differentiable, chosen)))
    for expected, actual in pairs:
        reference = trial.against(trial.reference.name, trial.on_copies(expected), slack=4)
        if difference := reference.difference(trial.on_copies(actual)(trial.inputs)):
            return difference.text
    return None
