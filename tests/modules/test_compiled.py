"""`nn.Module` arguments under `torch.compile`."""

import pytest
import torch
from torch import func, nn
from torch.testing import assert_close

from declop import ArgumentError

from .support import OPS, Averaging, ByAutograd, Derived, batch, mlp, models, step


def compiled(model, **options):
    model.compile(**{"backend": "aot_eager", "fullgraph": True, **options})
    return model


@pytest.mark.parametrize(("op", "backend"), [*((op, "aot_eager") for op in OPS), (ByAutograd, "inductor")])
def test_training_compiles_once(op, backend):
    ours, theirs = models(op, mlp() if op is OPS[-1] else mlp(nn.BatchNorm1d(3), Averaging()))
    compiled(ours, backend=backend)
    for index in range(3):
        x = batch()
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            assert_close(step(ours, x), step(theirs, x))
        for model in (ours, theirs):
            torch.optim.SGD(model.parameters(), 0.1).step()


@pytest.mark.parametrize("op", [Derived, ByAutograd])
def test_changes_to_the_module_are_followed(op):
    ours, theirs = models(op, mlp(nn.BatchNorm1d(3), nn.LeakyReLU(0.3)))
    compiled(ours)
    for change in [
        lambda net: None,
        lambda net: net.eval(),
        lambda net: net.train(),
        lambda net: setattr(net[2], "negative_slope", 0.7),
        lambda net: net[0].register_forward_hook(lambda module, args, result: 2 * result),
        lambda net: net.append(nn.Sigmoid()),
    ]:
        x = batch()
        change(ours.net), change(theirs.net)
        assert_close(step(ours, x), step(theirs, x))


def test_a_switch_inside_the_compiled_code_is_followed():
    def switching(model, x):
        model.net[1].eval()
        return model(x)

    ours, theirs = models(Derived, mlp(nn.BatchNorm1d(3)))
    x = batch()
    assert_close(torch.compile(switching, backend="aot_eager")(ours, x), switching(theirs, x))


@pytest.mark.parametrize("op", [Derived, ByAutograd])
def test_transforms_of_a_functional_call(op):
    def per_sample(model):
        return torch.vmap(func.grad(lambda p, x: func.functional_call(model, p, (x,)).sin().sum()), (None, 0))

    ours, theirs = models(op, mlp())
    ours = torch.compile(per_sample(ours), backend="aot_eager", fullgraph=True)
    for scale in (2, 3):
        parameters, x = {name: scale * each.detach() for name, each in theirs.named_parameters()}, batch(2)
        assert_close(ours(parameters, x), per_sample(theirs)(parameters, x))


def test_a_functional_call_of_compiled_code_compiles_once():
    ours, theirs = models(Derived, mlp())
    compiled(ours)
    for index in range(2):
        parameters, x = {name: torch.randn_like(each) for name, each in theirs.named_parameters()}, batch()
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            assert_close(*(func.functional_call(model, parameters, (x,)) for model in (ours, theirs)))


def test_export_says_why_not():
    with pytest.raises(ArgumentError, match="whose code an exported program cannot store"):
        torch.export.export(models(Derived, mlp())[0], (batch(),))
