"""The checks on an op's first calls leave a correct op as it is, and report the mistakes that people really make."""

import weakref

import pytest
import torch
from torch import nn

from declop import DeclopWarning

from .test_second_run import op_of, runner
from .tools import grad, leaf


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_torchscript_module_runs_and_its_parameters_are_reported():
    run, x = runner(), leaf(-1.0, 2.0)
    assert grad(run(x, torch.jit.script(nn.ReLU())), x).tolist() == [0, 1]
    with pytest.warns(DeclopWarning, match="not among its arguments"):
        run(x, torch.jit.script(nn.Linear(2, 1).double()))


def test_an_op_may_mention_objects_that_cannot_be_inspected():
    class Lazy(dict):
        def values(self):
            raise OSError("not loaded")

    class Slots:
        __slots__ = ()

        def __getattr__(self, name):
            raise KeyError(name)

    objects = [Lazy(), Slots(), weakref.proxy(nn.Identity())]
    assert grad(op_of(lambda x: x * len(objects))(x := leaf(1.0)), x).tolist() == [3]
