"""Runs ops with deliberate faults through the comparison, and prints what it says of each, for test_fuzz.py."""

import json
import os
import signal
import time
import warnings

import torch
from torch import Tensor

import declop
from declop import Op

from .case import Case
from .kinds import KINDS, Kind
from .search import Search
from .workers import outcome_of, run_jobs


class DeclopWarning(UserWarning):
    """The comparison knows the library's warnings by this name."""


def _raise(error):
    raise error


def _after_ten_calls(x, y, g, calls=[]):  # noqa: B006
    calls.append(None)
    return 2 * g * (x * y).conj() * (2 if len(calls) > 10 else 1)


def _also(action):
    def gradient(x, y, g):
        action()
        return 2 * g * (x * y).conj()

    return gradient


# Each is a gradient for x in `x * x * y`.
GRADIENTS = {
    "crashes": _also(lambda: os.kill(os.getpid(), signal.SIGKILL)),
    "hangs": _also(lambda: (signal.alarm(1), time.sleep(60))),  # the worker's alarm, brought forward
    "correct": _also(lambda: None),
    "no_conjugate": lambda x, y, g: 2 * g * x * y,
    "dropped_term": lambda x, y, g: g * (x * y).conj(),
    "single_precision": lambda x, y, g: (2 * g * (x * y).conj()).cfloat().cdouble(),
    "wrong_later": _after_ten_calls,
    "draws": _also(lambda: torch.rand(1)),
    "raises": _also(lambda: _raise(IndexError("oops"))),
    "refuses": _also(lambda: _raise(declop.MissingRuleError("no"))),
    "warns": _also(lambda: warnings.warn("careful", DeclopWarning, stacklevel=1)),
}


def with_gradient(gradient):
    def make(body, name):
        class Faulty(Op, name=name):
            def forward(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
                return body.fn(x, y)

            def backward(self, grad, x, y):
                return gradient(x, y, grad[0]), grad[0] * (x * x).conj()

        return Faulty

    return Kind(make)


def job(found):
    simple = Case(uses=("backward",), body="integer_result", dtype="complex128", warm_up=12)
    for name in GRADIENTS:
        outcome = yield from outcome_of(simple.changed([f"kind={name}"]))
        found[name] = f"{outcome.status} {outcome.reason}".strip()
    padded = simple.changed(["kind=no_conjugate", "uses=function_mode,backward:x,checkpoint", "view=offset"])
    shrunk, _ = yield from Search([], False, "cpu", float("inf")).shrink(padded, (yield from outcome_of(padded)))
    found["shrunk"] = str(shrunk)


if __name__ == "__main__":
    KINDS.update({name: with_gradient(gradient) for name, gradient in GRADIENTS.items()})
    found = {}
    run_jobs([job(found)], timeout=300)
    print(json.dumps(found))
