"""The promise of `gufunc=`: a call with more leading dimensions equals a loop over them, forward and backward."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..._compare.named import Inputs, Outputs, Run
from ..._gufunc import shapes, signature
from .._derivatives import vjp_of
from .._errors import first_line, raised
from .._report import Failed, Finding, Passed, Skipped
from .._trial import Impl, Trial
from ._support import written_gradients
from .determinism import can_compare

_CAUSE = (
    "gufunc= promises that every argument may have leading dimensions of its own, which broadcast: look for a dim that "
    "is counted from the front, a reduction over all dimensions, or a shape that is taken from one argument alone"
)


class _Broadcast:
    """The samples, stacked along new leading dimensions. Each argument has its own, as `added` gives them."""

    def __init__(self, trial: Trial, samples: Sequence[Inputs], added: dict[str, tuple[int, ...]]) -> None:
        self.whole = tuple(torch.broadcast_shapes(*added.values()))
        self.added = added | dict.fromkeys(trial.mutable, self.whole)
        self.shapes = {name: tensor.shape for name, tensor in samples[0].items()}
        rank = len(shapes.check(trial.operator, trial.flat).leading)
        operands = [each for each in signature.of(trial.operator).arguments if trial.flat[each.position] is not None]
        core_ranks = {name: len(operand.dims or ()) for name, operand in zip(_names(trial, operands), operands)}
        self.inputs = dict(samples[0])
        for name, sizes in self.added.items():
            if sizes:
                rows = [samples[sum(index) % len(samples)][name] for index in _indices(sizes)]
                ones = [1 for _ in range(rank + core_ranks[name] - len(self.shapes[name]))]
                self.inputs[name] = torch.stack(rows).reshape(*sizes, *ones, *self.shapes[name])

    def __str__(self) -> str:
        return " and ".join(f"{name} of shape {tuple(tensor.shape)}" for name, tensor in self.inputs.items())

    def looped(self, call: Run) -> Run:
        def sample(name: str, tensor: Tensor, index: tuple[int, ...]) -> Tensor:
            sizes = self.added.get(name, ())
            own = tuple(i % size for i, size in zip(index[len(index) - len(sizes) :], sizes))
            return tensor[own].reshape(self.shapes[name]).clone()

        def loop(inputs: Inputs) -> Outputs:
            rows = [
                call({name: sample(name, t, index) for name, t in inputs.items()}) for index in _indices(self.whole)
            ]
            names = [name for name, value in rows[0].items() if isinstance(value, Tensor)]
            return rows[0] | {name: torch.stack([row[name] for row in rows]).unflatten(0, self.whole) for name in names}

        return loop


def _indices(sizes: Sequence[int]) -> Iterator[tuple[int, ...]]:
    return itertools.product(*map(range, sizes))


def _names(trial: Trial, operands: Sequence[signature.Operand]) -> list[str]:
    """The inputs are in the order of their slots, which a written schema may change."""
    by_slot = dict(zip(sorted(operand.position for operand in operands), trial.inputs))
    return [by_slot[operand.position] for operand in operands]


def broadcasting(trial: Trial, impls: list[Impl], samples: Sequence[Inputs]) -> Iterator[Finding]:
    count, (first, *others) = len(samples), trial.inputs
    patterns: list[dict[str, tuple[int, ...]]] = [dict.fromkeys(trial.inputs, (count,))]
    patterns.append({name: (count, 1) if name == first else (2,) for name in trial.inputs})
    patterns += [{name: (count,)} for name in list(trial.inputs)[:6] if others]
    cases = [_Broadcast(trial, samples, added) for added in patterns]
    for impl in impls:
        call = trial.caller(impl)
        yield from (_compare(trial, impl, impl.name, case, call, case.looped(call)) for case in cases)
    for path, gradient in written_gradients(trial, impls):
        for case in cases:
            runs = (vjp_of(run, gradient.names, gradient.chosen) for run in (gradient.call, case.looped(gradient.call)))
            yield _compare(trial, path.impl, path.name, case, *runs)


def _compare(trial: Trial, impl: Impl, method: str, case: _Broadcast, at_once: Run, loop: Run) -> Finding:
    try:
        expected = trial.against("a loop over the leading dimensions", loop, case.inputs, slack=2, lenient=True)
    except Exception as error:
        return Skipped(f"a loop over the op fails: {first_line(error)}", "gufunc=")
    try:
        actual = trial.guarded(at_once, case.inputs, aliased=False)
    except Exception as error:
        return Failed(method, f"With {case}, it {raised(error)}", _CAUSE)
    difference = expected.difference(actual, values=not trial.definition.is_random and can_compare(trial, impl))
    return Passed() if difference is None else Failed(method, f"With {case}, {difference.text}", _CAUSE)
