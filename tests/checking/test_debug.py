"""`DECLOP_DEBUG=1` finds the faulty kernel in a real call, and lets correct ones run."""

import json

import pytest

from ..support import run_python

PROGRAM = """
    import json, torch, declop
    from declop.testing._checking import Examination
    from tests.checking import sound, zoo

    def train(op):
        samples = op.samples(None, "cpu")
        for args in samples:
            op.apply(*[x.clone().requires_grad_() for x in args]).square().sum().backward()

    found = {"faults": {}, "alarms": {}}
    for name in %r:
        try:
            train(getattr(zoo, name))
        except declop.ContractError as error:
            found["faults"][name] = str(error)
    for op in sound.OPS:
        try:
            for trial in Examination(op, device="cpu").trials.values():
                trial.call(trial.copied(trial.inputs))
        except Exception as error:
            found["alarms"][op.__name__] = str(error)
    for op in (sound.RMSNorm, sound.FusedLoss, sound.Saves):
        train(op)
    x = torch.randn(2, 3, 4)
    torch.vmap(torch.func.grad(lambda x: sound.ChosenByWhen.apply(x).sum()))(x)
    torch.compile(sound.OnlyFloat32(), backend="aot_eager", fullgraph=True)(x.requires_grad_()).sum().backward()
    print(json.dumps(found))
"""

FAULTS = {
    "BiasedVariance": "BiasedVariance.cpu (zoo.py:",
    "UnstableSoftmax": "disagrees with forward",
    "OtherResidual": "residuals differs",
    "WritesThroughNumPy": "writes to x, unseen by torch",
    "FakeStrides": "disagrees with fake: result has the strides",
    "UndeclaredRandom": "draws random numbers",
    "OverwritesGradient": "writes to its gradient",
    "OverwritesSaved": "writes to residuals",
}


@pytest.fixture(scope="module")
def found():
    return json.loads(run_python(source=PROGRAM % list(FAULTS), env={"DECLOP_DEBUG": "1"}).stdout)


@pytest.mark.parametrize("name", FAULTS)
def test_a_faulty_method_is_named_at_the_call(found, name):
    assert FAULTS[name] in found["faults"][name] and "with " in found["faults"][name]


def test_correct_ops_run(found):
    assert found["alarms"] == {}


def test_with_debugging_off_no_check_is_loaded():
    source = """
        import sys, torch, declop
        class Twice(declop.Op):
            def forward(self, x: torch.Tensor) -> torch.Tensor: return 2 * x
            def backward(self, grad): return 2 * grad
        torch.func.grad(Twice.apply)(torch.ones(()))
        print("declop._dispatch.debug_checks" in sys.modules)
    """
    assert [run_python(source=source, env={"DECLOP_DEBUG": flag}).stdout.strip() for flag in "01"] == ["False", "True"]


def test_a_backward_is_still_transposed_under_a_tracer():
    source = """if True:
        import torch, declop

        class Round(declop.Op, surrogate=True):
            def forward(self, x: torch.Tensor) -> torch.Tensor:
                return x.round()

            def backward(self, grad):
                return grad

        print(torch.func.linearize(Round.apply, torch.zeros(2))[1](torch.ones(2)).tolist())
    """
    assert run_python(source=source, env={"DECLOP_DEBUG": "1"}).stdout.strip() == "[1.0, 1.0]"
