"""The mistakes that people bring from `torch.autograd.Function`. Each error says what to write instead."""

import attrs
import pytest
import torch
from torch import Tensor
from torch.amp import custom_bwd, custom_fwd
from torch.fx.experimental.proxy_tensor import make_fx

from declop import ArgumentError, DeclopWarning, DefinitionError, MissingRuleError, Mut, Op, WithResiduals
from declop.testing import CheckError, check

X = torch.ones(2)


def test_a_static_forward_with_ctx():
    with pytest.raises(DefinitionError, match=r"Remove @staticmethod, and write `def forward\(self, x: Tensor\)"):

        class Scale(Op):
            @staticmethod
            @custom_fwd(device_type="cpu")
            def forward(ctx, x):
                return x * 2


@pytest.mark.parametrize(
    ("rule", "remedy"),
    [
        (lambda self, ctx, grad: grad, r"Write `def backward\(self, grad, x\)`"),
        (staticmethod(lambda ctx, dy: dy), r"Remove @staticmethod, and write `def backward\(self, dy, x\)`"),
    ],
)
def test_a_backward_with_ctx(rule, remedy):
    with pytest.raises(DefinitionError, match=remedy):

        class Scale(Op):
            def forward(self, x: Tensor) -> Tensor:
                return x * 2

            backward = rule


def test_a_backward_kernel_with_ctx():
    with pytest.raises(DefinitionError, match=r"Write `def backward_cuda\(self, grad, x\)`"):

        class Scale(Op):
            def forward(self, x: Tensor) -> Tensor: ...

            def backward_cuda(self, ctx, grad): ...


def test_an_argument_may_be_called_ctx():
    with pytest.raises(DefinitionError, match=r"^Attend.cpu does not take the parameters[^@]*order.$"):

        class Attend(Op):
            def forward(self, ctx: Tensor) -> Tensor: ...

            def cpu(self, context): ...


def test_a_leftover_setup_context():
    with pytest.raises(DefinitionError, match=r"Remove it: .*`def backward\(self, grad, x\)`"):

        class Scale(Op):
            def forward(self, x: Tensor) -> Tensor: ...

            @staticmethod
            def setup_context(ctx, inputs, output): ...


def test_a_gradient_parameter_for_each_result():
    with pytest.raises(DefinitionError, match=r"(?s)names 'second'.*together in the first parameter"):

        class Split(Op):
            def forward(self, x: Tensor) -> tuple[Tensor, Tensor]: ...

            def backward(self, first, second): ...

    with pytest.raises(DefinitionError, match=r"(?s)names 'second'.*attributes of self.$"):

        class Scale(Op):
            def forward(self, x: Tensor) -> Tensor: ...

            def backward(self, first, second): ...


def test_residuals_listed_as_for_save_for_backward():
    with pytest.raises(DefinitionError, match=r"WithResiduals\[Tensor, tuple\[Tensor, Tensor\]\]"):

        class Norm(Op):
            def forward(self, x: Tensor) -> WithResiduals[Tensor, Tensor, Tensor]: ...


@pytest.mark.parametrize("ask", [lambda needs: needs[0], lambda needs: needs["value"], any])
def test_needs_taken_for_needs_input_grad(ask):
    class Scale(Op):
        def forward(self, value: Tensor) -> Tensor:
            return value * 2

        def backward(self, grad, needs):
            return grad * 2 if ask(needs) else None

    with pytest.raises(TypeError, match=r"as in needs\.value"):
        Scale.apply(leaf()).sum().backward()


def test_storing_on_self():
    class Scale(Op):
        by: float = 2.0

        def forward(self, x: Tensor) -> Tensor:
            self.x = x
            return x * 2

    with pytest.raises(attrs.exceptions.FrozenInstanceError, match=r"(?s)self\.x.*def backward\(self, grad, x\)"):
        Scale.apply(X)
    with pytest.raises(attrs.exceptions.FrozenInstanceError, match=r"declop\.replace\(op, by="):
        Scale().by = 3


def test_custom_fwd_and_custom_bwd():
    with pytest.warns(DeclopWarning, match=r"(?s)Scale\.backward is decorated with @custom_bwd.*autocast="):

        class Scale(Op):
            @custom_fwd(device_type="cpu", cast_inputs=torch.float32)
            def forward(self, x: Tensor) -> Tensor:
                return x * 2

            @custom_bwd(device_type="cpu")
            def backward(self, grad):
                return grad * 2

    with pytest.raises(attrs.exceptions.FrozenInstanceError, match=r'(?s)forward .*@custom_fwd.*autocast="float32"'):
        Scale.apply(X)


def test_self_taken_for_ctx():
    with pytest.warns(DeclopWarning, match=r"(?s)uses ctx\.save_for_backward.*def backward\(self, grad, x\)"):

        class Scale(Op):
            def forward(ctx, x: Tensor) -> Tensor:
                ctx.save_for_backward(x)
                return x * 2


def test_saved_tensors_on_self():
    with pytest.warns(DeclopWarning, match=r"(?s)uses self\.saved_tensors.*def backward\(self, grad, x\)"):

        class Scale(Op):
            def forward(self, x: Tensor) -> Tensor: ...

            def backward(self, grad):
                return grad * self.saved_tensors[0]


@pytest.mark.parametrize("method", [staticmethod(lambda g, x: None), lambda self, g, x: None])
def test_a_leftover_symbolic(method):
    with pytest.warns(DeclopWarning, match=r"(?s)Scale\.symbolic is ignored.*decompositions") as caught:

        class Scale(Op):
            def forward(self, x: Tensor) -> Tensor:
                return x * 2

            symbolic = method

    assert caught[0].filename == __file__ and Scale.apply(X).tolist() == [2, 2]


@pytest.fixture
def scale():
    class Scale(Op):
        by: float = 2.0

        def forward(self, x: Tensor) -> Tensor:
            return x * self.by

    return Scale


def test_calling_the_class(scale):
    class Required(scale):
        by: float

    for _ in range(2):  # before and after the code is generated
        with pytest.raises(TypeError, match=r"write Scale\.apply\(x\) or Scale\(by=\.\.\.\)\(x\)"):
            scale(X)
        with pytest.raises(TypeError, match=r"write Required\(by=\.\.\.\)\(x\)"):
            Required(X)
        with pytest.raises(TypeError, match="missing the field by"):
            Required()
        assert scale()(X).tolist() == Required(by=2)(X).tolist() == [2, 2]


def test_a_field_passed_to_apply(scale):
    for _ in range(2):
        for args, kwargs in [((X, 3.0), {}), ((X,), {"by": 3.0}), ((X,), {"by": None})]:
            with pytest.raises(TypeError, match=r"call that: Scale\(by=\.\.\.\)\(x\)"):
                scale.apply(*args, **kwargs)
        assert scale.apply(X).tolist() == [2, 2]
    for graph in (make_fx(scale.apply)(X), torch.fx.symbolic_trace(scale.apply)):
        assert len(graph.graph.find_nodes(op="placeholder")) == 1 and graph(X).tolist() == [2, 2]


def test_check_called_like_gradcheck(scale):
    class Old(torch.autograd.Function): ...

    with pytest.raises(ArgumentError, match=r"without \.apply"):
        check(scale.apply, X)
    with pytest.raises(ArgumentError, match=r"declop\.from_function\(Old, "):
        check(Old, X)
    with pytest.raises(CheckError, match=r"check\(Scale, \*args\)"):
        check(scale, (X,))


WRITES = r"(?s)Shift.* writes to its argument x, which is not marked Mut.*`x = x \+ 1`.*Mut\[\.\.\.\]"


def leaf():
    return torch.ones(2, requires_grad=True)


def compiled(function):
    return torch.compile(lambda x: function(x), backend="aot_eager", fullgraph=True)


@pytest.fixture
def shift():
    class Shift(Op):
        def forward(self, x: Tensor) -> Tensor:
            x += 1
            return x.sin().sum()

    return Shift


@pytest.mark.parametrize(
    "differentiate",
    [
        lambda call: call(leaf()).backward(),
        lambda call: call(leaf() * 1).backward(),
        lambda call: torch.func.grad(lambda x: call(x * 1))(X),
        lambda call: torch.func.jvp(call, (X.clone(),), (X.clone(),)),
    ],
    ids=["leaf", "intermediate", "grad", "jvp"],
)
def test_an_undeclared_write_has_no_derived_gradient(shift, differentiate):
    with pytest.warns(DeclopWarning, match=WRITES), pytest.raises(MissingRuleError, match=WRITES):
        differentiate(shift.apply)


def test_an_undeclared_write_beside_a_written_backward(shift):
    shift.backward = lambda self, grad, x: grad * x.cos()
    with pytest.warns(DeclopWarning, match=WRITES) as caught:
        for _ in range(3):
            shift.apply(leaf() * 1).backward()
    assert [warning.filename for warning in caught] == [__file__]


def test_an_undeclared_write_in_compiled_code(shift):
    with pytest.warns(DeclopWarning, match=WRITES):
        compiled(shift.apply)(X.clone())


@pytest.mark.parametrize("wrap", [lambda call: call, compiled], ids=["eager", "compiled"])
def test_an_argument_may_share_its_version_with_a_written_one(wrap):
    class Add(Op):
        def forward(self, total: Mut[Tensor], step: Tensor, weight: Tensor) -> None:
            total += step * weight

    def halves(weight):
        both = torch.ones(4)
        Add.apply(both[:2], both[2:], weight)
        return both

    assert wrap(halves)(leaf()).tolist() == [2, 2, 1, 1]
