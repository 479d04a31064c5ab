"""`as_module`. The oracle is torch's own layer with the same parameters."""

import copy
import io
import pickle

import attrs
import pytest
import torch
from torch import Tensor, func, nn
from torch.testing import assert_close

import declop
from declop import ArgumentError, DefinitionError, HigherOrderOp, Mut, NoGrad, Op, Opaque, Scratch, as_module


class Norm(Op, namespace="as_module_tests"):
    eps: float = 1e-6

    def forward(self, x: Tensor, weight: Tensor) -> Tensor:
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps) * weight


class Counted(Op, namespace="as_module_tests"):
    def forward(self, x: Tensor, count: Mut[NoGrad[Tensor]], work: Scratch[Tensor], training: bool) -> Tensor:
        count.add_(int(training))
        return x + 1


def models():
    reference = nn.Sequential(nn.Linear(4, 4), nn.RMSNorm(4, eps=0.5))
    nn.init.normal_(reference[1].weight)
    model = copy.deepcopy(reference)
    model[1] = as_module(Norm(eps=0.5), weight=model[1].weight)
    return model, reference


def step(model, x):
    result = model(x)
    return result, torch.autograd.grad(result.sin().sum(), list(model.parameters()))


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def exported(model):
    program = torch.export.export(model, (torch.randn(3, 4),))
    assert "as_module_tests.norm" in program.graph_module.code
    return program.module()


@pytest.mark.parametrize(
    "convert",
    [
        lambda model: model,
        copy.copy,
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        saved_and_loaded,
        lambda model: torch.compile(model, backend="aot_eager", fullgraph=True),
        exported,
        torch.fx.symbolic_trace,
    ],
    ids=["eager", "copy", "deepcopy", "pickle", "save", "compile", "export", "fx"],
)
def test_it_trains_as_the_layer_of_torch(convert):
    (model, reference), x = models(), torch.randn(3, 4)
    assert_close(step(convert(model), x), step(reference, x))


def test_the_layer_alone_compiles_and_exports():
    (model, reference), x = models(), torch.randn(3, 4)
    assert_close(step(torch.compile(model[1], backend="aot_eager", fullgraph=True), x), step(reference[1], x))
    assert_close(step(exported(model[1]), x), step(reference[1], x))


def test_its_state_is_that_of_the_layer_of_torch():
    (model, _), (_, other), x = models(), models(), torch.randn(3, 4, dtype=torch.float64)
    assert copy.deepcopy(model)[1].weight is not model[1].weight
    assert_close(func.functional_call(model, dict(other.named_parameters()), x.float()), other(x.float()))
    model.to("meta").load_state_dict(other.state_dict(), assign=True)
    assert_close(step(model.to(torch.float64), x), step(other.double(), x))
    assert repr(model[1]) == "OpModule(Norm(eps=0.5), weight=[4])"


def test_buffers_and_the_training_flag():
    layer = as_module(Counted(), count=torch.zeros(()), work=torch.empty(8), training=True)
    layer.double()(torch.ones(2))
    layer.eval()(torch.ones(2))
    assert_close(dict(layer.state_dict()), {"count": torch.tensor(1.0, dtype=torch.float64)})
    assert layer.work.dtype is torch.float64
    assert not as_module(Norm(), weight=nn.Buffer(torch.ones(4), persistent=False)).state_dict()


def test_given_arguments_fill_the_places_that_are_left():
    class Digits(Op):
        def forward(self, a: Tensor, /, b: int, c: int = 3, d: int = 4, *rest: int, e: int = 5) -> Tensor:
            return a.new_tensor([a.item(), b, c, d, *rest, e])

    one = torch.tensor(1)
    assert as_module(Digits(), a=one)(2).tolist() == [1, 2, 3, 4, 5]
    assert as_module(Digits(), d=8, b=7, e=9)(one, 6, 0).tolist() == [1, 7, 6, 8, 0, 9]
    assert as_module(Digits(), d=8)(one, b=7).tolist() == [1, 7, 3, 8, 5]
    with pytest.raises(TypeError, match="multiple values"):
        as_module(Digits(), b=7)(one, b=2)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_lists_and_dicts_of_parameters(backend):
    class Mix(Op):
        def forward(self, x: Tensor, scales: list[Tensor], shifts: dict[str, Tensor]) -> Tensor:
            return x * scales[0] * scales[1] + shifts["a"]

    scales = nn.ParameterList([torch.tensor(2.0), torch.tensor(3.0)])
    layer = as_module(Mix(), scales=scales, shifts=nn.ParameterDict({"a": torch.tensor(1.0)}))
    (torch.compile(layer, backend=backend, fullgraph=True) if backend else layer)(torch.tensor(5.0)).backward()
    assert {name: p.grad for name, p in layer.named_parameters()} == {"scales.0": 15, "scales.1": 10, "shifts.a": 1}


def test_a_module_becomes_a_submodule():
    class Twice(HigherOrderOp):
        def forward(self, fn, x: Tensor) -> Tensor:
            return fn(fn(x))

    linear, x = nn.Linear(4, 4), torch.randn(4)
    assert_close(step(as_module(Twice(), fn=linear), x), step(nn.Sequential(linear, linear), x))


def test_what_it_cannot_hold_is_refused():
    class Odd(Op):
        def forward(self, x: Tensor, parts: list[Tensor], type: Opaque[object]) -> Tensor: ...

    for op, arguments, message in [
        (Norm, {}, r"Pass Norm\(\)"),
        (Norm(), {"weigth": torch.ones(4)}, "Did you mean weight"),
        (Norm(), {"eps": 0.1}, r"write Norm\(eps=\.\.\.\)"),
        (Norm(), {"weight": 2.0}, "weight"),
        (Norm(), {"weight": torch.ones(4, requires_grad=True)}, r"nn\.Parameter\(weight\)"),
        (Odd(), {"parts": [torch.ones(4)]}, "ParameterList"),
        (Odd(), {"type": 1}, "has an attribute of that name"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            as_module(op, **arguments)


@pytest.mark.parametrize("bases", [(Op, nn.Module), (nn.Linear, declop.Op)])
def test_a_class_cannot_be_both(bases):
    with pytest.raises(DefinitionError, match=r"declop\.as_module\(Both\(\), weight="):

        class Both(*bases):
            def forward(self, x: Tensor) -> Tensor:
                return x


def test_an_assignment_takes_effect_or_raises():
    layer, x = as_module(Norm(), weight=torch.ones(4)), torch.randn(4)
    with pytest.raises(ArgumentError, match=r"attrs\.evolve\(module\.op, eps="):
        layer.eps = 0.5
    with pytest.raises(ArgumentError, match="Pass weight= to as_module"):
        as_module(Norm()).weight = nn.Parameter(torch.ones(4))
    layer.op, layer.weight, layer.note = attrs.evolve(layer.op, eps=0.5), 2 * layer.weight, "any other name"
    assert_close(layer(x), 2 * torch.rms_norm(x, [4], eps=0.5))
