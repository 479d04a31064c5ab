"""`from_function`. The oracle is the Function itself, called as plain PyTorch does."""

import io
import pickle
import random
import re

import pytest
import torch
from torch import Tensor, func, nn
from torch.autograd import Function, forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import declop
from declop import ArgumentError, ContractError, DefinitionError, MissingRuleError, from_function
from declop._cli.main import main
from declop._dispatch import registry
from declop.testing import CheckError, check

from . import functions
from .functions import CASES, floats


@pytest.fixture(autouse=True)
def unregistering():
    before = set(registry.operators())
    yield
    for operator in set(registry.operators()) - before:
        if operator.forward_op is None and operator.is_current:
            declop.unregister(operator.cls)


def made(name):
    function, arguments = CASES[name]
    return function, from_function(function, *arguments(3)), arguments


def test_an_annotated_function_without_examples_exports_with_dynamic_shapes():
    class Double(Function):
        @staticmethod
        def forward(ctx, x: Tensor) -> Tensor:
            return 2 * x

        @staticmethod
        def backward(ctx, grad):
            return 2 * grad

    op, sizes = from_function(Double), ({0: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(Caller(op.apply), (torch.ones(3),), dynamic_shapes=[sizes])
    assert program.module()(torch.ones(5)).tolist() == [2] * 5


def function_of(forward, backward, name="Made", **others):
    methods = {"forward": forward, "backward": backward, **others}
    return type(name, (Function,), {key: staticmethod(method) for key, method in methods.items()})


def is_tensor(value):
    return isinstance(value, Tensor)


def with_copies(apply):
    """Gives the tensors among the results, and the arguments afterwards."""

    def call(*arguments):
        copies = [value.clone() if is_tensor(value) else value for value in arguments]
        result = apply(*copies)
        return list(filter(is_tensor, [*(result if isinstance(result, tuple) else [result]), *copies]))

    return call


def loss_of(name, results):
    return sum(x.sin().sum() for at, x in enumerate(results) if (name, at) != ("Unmaterialized", 1))


def step(name, call, arguments):
    results = call(*arguments)
    inputs = [value for value in arguments if is_tensor(value) and value.requires_grad]
    return results, [x.requires_grad for x in results], torch.autograd.grad(loss_of(name, results), inputs)


class Caller(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call = call

    def forward(self, *arguments):
        return self.call(*arguments)


@pytest.mark.parametrize("name", CASES)
def test_eager(name):
    function, op, make = made(name)
    for size, frozen in [(3, None), (4, None), (5, None), (4, None), (3, 0), (3, 1)]:
        arguments = list(make(size))
        if frozen is not None and sum(is_tensor(x) and x.requires_grad for x in arguments[:2]) == 2:
            arguments[frozen] = arguments[frozen].detach()
        assert_close(step(name, with_copies(op.apply), arguments), step(name, with_copies(function.apply), arguments))
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_close(with_copies(op.apply)(*arguments), with_copies(function.apply)(*arguments))


@pytest.mark.parametrize("name", CASES)
def test_compiled(name):
    function, op, make = made(name)
    compiled = torch.compile(with_copies(op.apply), backend="aot_eager", fullgraph=True)
    for size in (4, 4, 6) if name in ("Attributes", "InNumPy", "SeveralResults") else (4, 4):
        arguments = make(size)
        assert_close(step(name, compiled, arguments), step(name, with_copies(function.apply), arguments))


@pytest.mark.parametrize("name", [name for name in CASES if name != "Recomputes"])
def test_exported(name):
    function, op, make = made(name)
    program = torch.export.export(Caller(with_copies(op.apply)), make(4))
    assert declop.info(op).overload in [node.target for node in program.graph.nodes]
    if name in ("Attributes", "InNumPy"):
        torch.export.save(program, file := io.BytesIO())
        program = torch.export.load(io.BytesIO(file.getvalue()))
    module = program.module()
    for arguments in (make(4), make(4), make(4)):  # The third call takes generated code.
        assert_close(step(name, module, arguments), step(name, with_copies(function.apply), arguments))


@pytest.mark.parametrize("name", CASES)
def test_per_sample_gradients_and_gradients_through_vmap(name):
    function, op, make = made(name)
    first = make(4)
    samples = [[new if is_tensor(old) else old for old, new in zip(first, make(4))] for _ in range(3)]
    batch = [torch.stack(column) if is_tensor(column[0]) else column[0] for column in zip(*samples)]
    dims = tuple(0 if is_tensor(value) else None for value in batch)
    wanted = tuple(index for index, value in enumerate(first) if is_tensor(value) and value.requires_grad)
    expected = [torch.stack(c) for c in zip(*(step(name, with_copies(function.apply), x)[2] for x in samples))]

    def loss(*arguments):
        return loss_of(name, with_copies(op.apply)(*arguments))

    assert_close(list(torch.vmap(func.grad(loss, wanted), dims)(*batch)), expected)
    assert_close(list(torch.autograd.grad(torch.vmap(loss, dims)(*batch).sum(), [batch[i] for i in wanted])), expected)


def second_derivatives(name, apply, arguments):
    inputs = [value for value in arguments if is_tensor(value) and value.requires_grad]
    first = torch.autograd.grad(loss_of(name, with_copies(apply)(*arguments)), inputs, create_graph=True)
    return torch.autograd.grad(sum(grad.pow(2).sum() for grad in first), inputs)


TWICE = {"SavesArguments", "SavesResult", "SavesWhatIsNeeded", "SeveralResults", "Unmaterialized", "Reverses"}
TWICE |= {"ReturnsView", "Dirty", "Branches", "Variadic", "AllRules", "TakesSettings"}


@pytest.mark.parametrize("name", CASES)
def test_a_second_derivative_is_that_of_the_function_or_raises(name):
    """The others use values that autograd does not follow, whose terms the Function leaves out in silence."""
    function, op, make = made(name)
    arguments = make(4)
    if name in TWICE:
        assert_close(second_derivatives(name, op.apply, arguments), second_derivatives(name, function.apply, arguments))
    else:
        with pytest.raises(MissingRuleError):
            second_derivatives(name, op.apply, arguments)


@pytest.mark.parametrize("name", ["Once", "Overwrites", "KeepsClosure", "KeepsGraph", "NumberFromData"])
@pytest.mark.parametrize("outer", [func.jacrev, func.jacfwd])
def test_no_hessian_is_zero_in_silence(name, outer):
    op = made(name)[1]
    with pytest.raises(MissingRuleError):
        outer(func.grad(lambda x: op.apply(x).sum()))(floats(3))


@pytest.mark.parametrize("name", ["SavesResult", "Overwrites", "Branches", "Once", "KeepsGraph", "NumberFromData"])
def test_jacobians(name):
    function, op, _ = made(name)
    x = floats(3)
    expected = torch.stack([torch.autograd.grad(function.apply(x)[row], x)[0] for row in range(3)])
    assert_close(func.jacrev(op.apply)(x), expected)
    if name in ("Once", "KeepsGraph", "NumberFromData"):
        with pytest.raises(MissingRuleError):
            func.jacfwd(op.apply)(x)
    else:
        assert_close(func.jacfwd(op.apply)(x), expected)


def test_no_tangent_is_zero_in_silence():
    def backward(ctx, grad):
        with torch.no_grad():
            return 2 * grad

    hidden, recomputes = from_function(function_of(lambda ctx, x: 2 * x, backward), floats(3)), made("Recomputes")[1]
    for call in (hidden.apply, made("Once")[1].apply, lambda x: recomputes.apply(torch.sin, x)):
        with forward_ad.dual_level(), pytest.raises(MissingRuleError):
            call(forward_ad.make_dual(torch.ones(3), torch.ones(3)))


def test_jvp_and_vmap_are_the_functions_own():
    function, op, _ = made("AllRules")
    x = floats(4, 3).detach()
    for transform in (func.jacfwd, func.jacrev, torch.vmap):
        assert_close(*(transform(lambda t, f=f: f.apply(t, 2.0))(x) for f in (op, function)))
    torch.vmap(op.apply, (1, None))(x, 2.0)
    assert list(functions.batch_sizes) == [3]


def test_a_jvp_that_updates_a_dirty_tangent():
    def forward(ctx, x):
        ctx.mark_dirty(x.mul_(2))
        return x

    function = function_of(forward, lambda ctx, grad: 2 * grad, jvp=lambda ctx, tangent: tangent.mul_(3))
    with forward_ad.dual_level():
        duals = [forward_ad.make_dual(torch.ones(2), torch.ones(2)) for _ in range(2)]
        found = [f.apply(x) for f, x in zip((from_function(function, floats(2)), function), duals)]
        assert_close(*(list(map(forward_ad.unpack_dual, pair)) for pair in zip(found, duals)))


def test_it_saves_and_shares_what_the_function_does():
    def saved_by(apply, arguments):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()), lambda _: None):
            apply(*arguments)
        return sorted(saved)

    for name in ("SavesArguments", "SavesResult", "Overwrites", "Reverses"):
        function, op, make = made(name)
        assert saved_by(op.apply, make(5)) == saved_by(function.apply, make(5))
    x = floats(3)
    assert op.apply(x, 1.0).data_ptr() == x.data_ptr()


def test_annotations_need_no_examples():
    function, make = CASES["Annotated"]
    op = from_function(function, namespace="annotated")
    assert declop.info(op).schema.startswith(
        "annotated::annotated(Tensor x, Tensor? bias, Tensor[] masks, float scale=2"
    )
    for arguments in (make(3), make(4)):
        assert_close(step("", with_copies(op.apply), arguments), step("", with_copies(function.apply), arguments))
    assert type(pickle.loads(pickle.dumps(op()))) is op


def test_apply_takes_what_the_function_did():
    function, op, _ = made("SavesArguments")
    x, y = functions.two(3)
    for arguments in [(x, y), (x, y, 3), (x, x, 0.25)]:
        assert_close(step("", with_copies(op.apply), arguments), step("", with_copies(function.apply), arguments))
    assert_close(*(torch.autograd.grad(f.apply(x, x).sum(), x) for f in (op, function)))


@pytest.mark.parametrize("decorate", ["no", "plainly", "with a cast"])
def test_autocast_acts_as_in_the_function(decorate):
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight

    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        grad = grad.float() if decorate == "no" else grad
        return grad @ weight.mT, x.mT @ grad

    if decorate != "no":
        cast = torch.float32 if decorate == "with a cast" else None
        forward = torch.amp.custom_fwd(forward, device_type="cpu", cast_inputs=cast)
        backward = torch.amp.custom_bwd(backward, device_type="cpu")
    function, arguments = function_of(forward, backward), [torch.randn(3, 3, requires_grad=True) for _ in range(2)]
    op = from_function(function, *arguments)

    def casting(apply):
        def call(x, weight):
            with torch.autocast("cpu", torch.bfloat16):
                return [apply(x.bfloat16() if decorate == "with a cast" else x, weight)]

        return call

    expected, call = step("", casting(function.apply), arguments), casting(op.apply)
    compiled = torch.compile(call, backend="aot_eager", fullgraph=True)
    batched = casting(lambda x, weight: torch.vmap(op.apply, (0, None))(x[None], weight)[0])
    for each in (call, call, call, compiled, torch.export.export(Caller(call), tuple(arguments)).module(), batched):
        assert_close(step("", each, arguments), expected, rtol=0, atol=0)
    assert_close(func.grad(lambda *x: loss_of("", call(*x)), (0, 1))(*arguments), expected[2], rtol=0, atol=0)
    assert_close(*(step("", with_copies(f.apply), arguments) for f in (op, function)), rtol=0, atol=0)


def dropout():
    def forward(ctx, x, p):
        ctx.mask = torch.rand_like(x) > p if p else torch.ones_like(x)
        return x * ctx.mask

    return function_of(forward, lambda ctx, grad: (grad * ctx.mask, None))


def test_a_random_function_draws_as_often_as_it_did():
    function, x = dropout(), floats(64)
    state = torch.get_rng_state()
    op = from_function(function, x, 0.5)
    assert torch.equal(state, torch.get_rng_state())

    def twice(apply):
        return lambda x: [apply(x, 0.5), apply(x, 0.5)]

    found = []
    for call in (twice(function.apply), twice(op.apply), torch.compile(twice(op.apply), backend="aot_eager")):
        torch.manual_seed(1)
        found.append(step("", call, [x]))
    assert_close(found[1:], found[:1] * 2)


def test_a_draw_that_the_examples_did_not_show_is_not_compiled():
    op = from_function(dropout(), floats(3), 0.0)
    with pytest.raises(Exception, match="Pass random=True to from_function"):
        torch.compile(lambda x: op.apply(x, 0.5), backend="aot_eager", fullgraph=True)(floats(3))


def test_a_draw_from_python_is_no_constant_of_the_graph():
    def forward(ctx, x):
        ctx.factor = x.new_tensor(random.random())
        return x * ctx.factor

    op, x = from_function(function_of(forward, lambda ctx, grad: grad * ctx.factor), floats(3)), floats(3)
    compiled = torch.compile(lambda x: (op.apply(x), op.apply(x)), backend="aot_eager", fullgraph=True)
    results = [*compiled(x), *compiled(x)]
    assert len({result[0].item() for result in results}) == 4
    assert_close(torch.autograd.grad(results[3].sum(), x)[0], results[3] / x)


def test_state_outside_ctx_needs_a_decision():
    stack = []

    def forward(ctx, x):
        stack.append(x.cos())
        return x.sin()

    function = function_of(forward, lambda ctx, grad: grad * stack.pop())
    with pytest.raises(DefinitionError, match="Pass effects=True"):
        from_function(function, floats(3))
    op = from_function(function, floats(3), effects=True)
    compiled = torch.compile(lambda x: [op.apply(op.apply(x))], backend="aot_eager", fullgraph=True)
    for x in (floats(3), floats(3)):
        assert stack == []
        assert_close(step("", compiled, [x]), step("", lambda x: [x.sin().sin()], [x]))


def test_without_examples_state_is_found_before_it_is_compiled():
    def forward(ctx, x: Tensor) -> Tensor:
        kept["cosine"] = x.cos()
        return x.sin()

    kept = {}
    op = from_function(function_of(forward, lambda ctx, grad: grad * kept["cosine"]))
    with pytest.raises(Exception, match="Pass effects=True"):
        torch.compile(op(), backend="aot_eager", fullgraph=True)(floats(3))


def test_inductor_overwrites_nothing_that_the_function_keeps():
    names = "SavesCachedTensor", "KeepsClosure", "InNumPy", "Dirty"

    def chained(cached, closure, in_numpy, dirty):
        return lambda x: [dirty(in_numpy(closure(cached(x + 1) * 2).cos() * 3, x), x) + 1]

    plain = chained(*(CASES[name][0].apply for name in names))
    compiled = torch.compile(chained(*(made(name)[1].apply for name in names)), fullgraph=True)
    for x in (floats(4), floats(4)):
        expected = step("", plain, [x])
        assert_close(step("", compiled, [x]), expected)
    assert functions.table(4).tolist() == [0, 1, 2, 3]


def test_a_module_as_an_argument_gets_its_gradients_from_backward():
    def forward(ctx, x, module):
        ctx.module = module
        ctx.save_for_backward(x)
        return module(x)

    def backward(ctx, grad):
        with torch.enable_grad():
            x = ctx.saved_tensors[0].detach().requires_grad_()
            ctx.module(x).backward(grad)
        return x.grad, None

    function, linear, x = function_of(forward, backward), nn.Linear(3, 3).double(), floats(3)
    op, found = from_function(function, x, linear), []
    assert linear.weight.grad is None
    for apply in (function.apply, op.apply, torch.compile(op(), backend="aot_eager", fullgraph=True)):
        apply(x, linear).sin().sum().backward()
        found.append([x.grad, linear.weight.grad])
        x.grad = linear.weight.grad = None
    assert_close(found[1:], found[:1] * 2)


def marks_dirty(ctx, x):
    ctx.mark_dirty(x)
    return x


def marks_result(ctx, x):
    ctx.mark_non_differentiable(result := x * 2)
    return result


def keeps_object(ctx, x):
    ctx.thing = object()
    return x * 2


@pytest.mark.parametrize(
    ("unusual", "message"),
    [
        (marks_dirty, "marks x as dirty, but the op was made for nothing"),
        (marks_result, r"marks the results \[0\] as not differentiable"),
        (keeps_object, "keeps an object of the type object in ctx.thing"),
        (lambda ctx, x: x.mul_(2) + 1, "writes to x, which the op only reads"),
    ],
)
def test_what_the_examples_did_not_show_raises(unusual, message):
    function = function_of(lambda ctx, x, flag: unusual(ctx, x) if flag else x * 2, lambda ctx, grad: (grad, None))
    op = from_function(function, floats(3), False)
    with pytest.raises(ContractError, match=message):
        op.apply(floats(3).clone(), True)


def test_a_tensor_in_the_place_of_an_object_does_not_lose_its_gradient():
    function = function_of(lambda ctx, x, k: k(x) if callable(k) else x + k, lambda ctx, grad: (grad, grad))
    with pytest.raises(ContractError, match="gets a tensor as k"):
        from_function(function, floats(3), torch.clone).apply(floats(3), floats(3))


@pytest.mark.parametrize("method", ["forward", "backward"])
@pytest.mark.parametrize("make", [lambda: [1], lambda: {"calls": 1}])
def test_a_write_to_a_container_arrives_or_raises(make, method):
    def count(caller, x, counts):
        if caller == method and len(x) > 3:
            counts[0 if isinstance(counts, list) else "calls"] += 1
        return x * 2

    def forward(ctx, x, counts):
        ctx.counts = counts
        return count("forward", x, counts)

    function = function_of(forward, lambda ctx, grad: (count("backward", grad, ctx.counts), None))
    with pytest.raises(ContractError, match=rf"{method} changes .*counts, of which the op gives it only a copy"):
        from_function(function, floats(3), make()).apply(floats(4), make()).sum().backward()
    found, expected = make(), make()
    op = from_function(function, floats(4), found, name="counting", effects=method == "forward")
    op.apply(floats(4), found).sum().backward()
    function.apply(floats(4), expected).sum().backward()
    assert found == expected != make()


def counts_passes(ctx, grad):
    ctx.passes = getattr(ctx, "passes", 0) + 1
    return grad * ctx.passes, None


@pytest.mark.parametrize(
    ("backward", "message"),
    [
        (lambda ctx, grad: grad, "returned 1 gradients, but forward has 2 arguments"),
        (lambda ctx, grad: (grad, None, grad), "returned 3 gradients"),
        (lambda ctx, grad: (grad, grad), "a gradient for k, which is no tensor"),
        (lambda ctx, grad: (grad.mul_(2) if len(grad) > 3 else grad, None), "writes to a gradient"),
        (counts_passes, "assigns to ctx.passes"),
    ],
)
def test_a_backward_that_cannot_be_carried_raises(backward, message):
    op = from_function(function_of(lambda ctx, x, k: x * k, backward), floats(3), 2)
    with pytest.raises(ContractError, match=message):
        op.apply(floats(4), 2).sin().sum().backward()


def keeps_buffer(ctx, x, running):
    ctx.running = running.add_(1)
    return x * running


def accumulates(ctx, grad):
    ctx.saved_tensors[0].grad = grad
    return grad, None


def saves_weight(ctx, x, weight):
    ctx.save_for_backward(weight)
    return x + weight


def test_what_cannot_be_an_op_is_refused():
    def passes_on(ctx, grad):
        return grad, None

    x = floats(3)
    for function, examples, message in [
        (function_of(lambda ctx, x, y: x.data.mul_(2) + y, passes_on), (x, x), "does not call ctx.mark_dirty"),
        (function_of(saves_weight, accumulates), (x, x), "sets `grad` of an argument"),
        (function_of(keeps_buffer, passes_on), (x, torch.ones(3)), "keeps it in ctx.running"),
        (function_of(lambda ctx, x, y: x * x.requires_grad, passes_on), (x, x), "depends on `requires_grad`"),
        (function_of(lambda ctx, x, y: x @ y, passes_on), (x, floats(2)), "fails on the example arguments"),
        (function_of(lambda ctx, x, y: (x, object()), passes_on), (x, x), "returns an object"),
        (function_of(lambda ctx, x, y: x, passes_on), (x,), "do not fit"),
        (function_of(lambda ctx, x, y: x, passes_on), (), "no annotation that declop can use, and no example"),
        (function_of(lambda ctx, x, y: x, passes_on, apply=lambda x: x), (x, x), "an `apply` of its own"),
    ]:
        with pytest.raises(DefinitionError, match=message):
            from_function(function, *examples)
    with pytest.raises(ArgumentError, match=r"subclass of torch\.autograd\.Function"):
        from_function(functions.Once.apply, x)
    with pytest.raises(ArgumentError, match="has no keyword dim"):
        from_function(functions.Once, x, dim=0)


def test_two_functions_of_one_name_do_not_replace_each_other():
    from_function(functions.Once, floats(3))
    with pytest.raises(DefinitionError, match="is defined twice"):
        from_function(function_of(lambda ctx, x: -x, lambda ctx, grad: -grad, "Once"), floats(3))


def test_it_takes_kernels_in_the_functions_style():
    function, op, make = made("Overwrites")
    ran, arguments = [], make(4)

    @declop.kernel("cpu", of=op)
    @op.as_kernel
    def fast(ctx, x):
        ran.append("forward")
        ctx.save_for_backward(x.cos())
        return x.sin()

    @declop.kernel("cpu", of=op, backward=True)
    @op.as_backward_kernel
    def fast_backward(ctx, grad):
        ran.append("backward")
        return grad * ctx.saved_tensors[0]

    assert_close(step("", with_copies(op.apply), arguments), step("", with_copies(function.apply), arguments))
    assert ran == ["forward", "backward"] and "fast" in declop.info(op).kernels


@pytest.mark.parametrize("name", ["Dirty", "InNumPy"])
def test_check_passes_a_correct_function(name):
    assert "backward" in check(made(name)[1], only=["backward", "fake", "mutation"]).passed


def test_check_finds_a_wrong_gradient():
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    op = from_function(function_of(forward, lambda ctx, grad: 2 * grad * ctx.saved_tensors[0] ** 2), floats(3))
    with pytest.raises(CheckError, match="backward is not the derivative of forward"):
        check(op, only="backward")


def test_the_command_finds_faults_in_a_library_that_is_not_ported(tmp_path, monkeypatch, capsys):
    (tmp_path / "unported_checks.py").write_text(
        "from declop import from_function\n"
        "from tests.adapting.functions import Reverses, SavesResult, floats\n"
        "from_function(SavesResult, floats(3))\n"
        "from_function(Reverses, floats(3), 0.5)\n"
        "from_function(Reverses, floats(3), 0.5, name='meant', surrogate=True)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert main(["check", "unported_checks", "--only", "backward", "--device", "cpu", "-q"]) == 1
    output = capsys.readouterr().out
    assert "backward is not the derivative of forward" in output and "3 ops checked, 1 failed" in output
    assert f"Reverses.backward (functions.py:{functions.Reverses.backward.__code__.co_firstlineno})" in output
    assert re.search(r"SavesResult\) +ok", output) and re.search(r"\.reverses\] +FAIL", output)


def twice_and_compiled(op, function):
    """Two equal calls, which get equal gradients, so that a compiler might merge both passes."""
    compiled = torch.compile(lambda x: op.apply(x) + op.apply(x), backend="aot_eager", fullgraph=True)
    return compiled, lambda x: function.apply(x) + function.apply(x)


@pytest.mark.parametrize("noise", [lambda: random.random(), lambda: torch.rand(()).item()], ids=["python", "torch"])
@pytest.mark.parametrize("kept", [1, object()], ids=["backward", "backward kernel"])
def test_each_compiled_backward_pass_draws_and_changes_state(noise, kept):
    log = []

    def forward(ctx, x):
        ctx.kept = kept
        return 2 * x

    def backward(ctx, grad):
        log.append(noise())
        return grad * log[-1]

    function, x, found = function_of(forward, backward), floats(3), []
    compiled, plain = twice_and_compiled(from_function(function, x), function)
    compiled(x).sum().backward()
    for call in (compiled, plain):
        log.clear(), random.seed(0), torch.manual_seed(0)
        found.append((torch.autograd.grad(call(x).sum(), x), list(log)))
    assert_close(*found)


def test_a_number_that_python_draws_reaches_a_compiled_backward_pass():
    def forward(ctx, x):
        ctx.gain = random.random()
        return x * ctx.gain

    function, x, found = function_of(forward, lambda ctx, grad: grad * ctx.gain), floats(3), []
    compiled, plain = twice_and_compiled(from_function(function, x), function)
    compiled(x)
    for call in (compiled, plain):
        random.seed(0)
        found.append(step("", with_copies(call), [x]))
    assert_close(*found)


def test_a_draw_that_a_checkpoint_cannot_repeat_is_refused():
    def forward(ctx, x):
        ctx.gain = torch.full_like(x, random.random())
        return x * ctx.gain

    x = floats(3)
    op = from_function(function_of(forward, lambda ctx, grad: grad * ctx.gain), x)
    with torch.autograd.graph.save_on_cpu():
        result = op.apply(x)
    assert_close(torch.autograd.grad(result.sum(), x)[0], result / x)
    with pytest.raises(ContractError, match="a checkpoint does not rewind"):
        checkpoint(op.apply, x, use_reentrant=False).sum().backward()


@pytest.mark.parametrize("returns", [lambda x, y: (y, y), lambda x, y: (x, x), lambda x, y: (y, y.contiguous())])
def test_a_tensor_that_is_returned_twice(returns):
    function = function_of(lambda ctx, x: returns(x, 2 * x), lambda ctx, first, second: first + 3 * second)
    op = from_function(function, floats(2, 3))
    for call in (op.apply, torch.compile(op.apply, backend="aot_eager", fullgraph=True)):
        for x in (floats(2, 3), floats(3, 2).T):
            assert_close(step("", call, [x]), step("", function.apply, [x]))


@pytest.mark.parametrize("where", ["its argument 1", "a tensor that outlives the call"])
def test_state_that_backward_updates_through_ctx_is_refused(where):
    outside = torch.zeros(3)

    def forward(ctx, x, history):
        ctx.history = history[:] if "argument" in where else outside
        return 2 * x

    function = function_of(forward, lambda ctx, grad: (ctx.history.copy_(grad) * 2, None))
    x, history = floats(3), torch.zeros(3)
    with pytest.raises(DefinitionError, match=f"backward writes to {where}.*\n.*effects=False"):
        from_function(function, x, history)
    op = from_function(function, x, history, effects=False)
    assert_close(torch.autograd.grad(op.apply(x, history).sum(), x)[0], torch.full_like(x, 2))


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_backward_may_update_the_buffer_of_an_argument(backend):
    def forward(ctx, x, owner):
        ctx.owner = owner
        return 2 * x

    function = function_of(forward, lambda ctx, grad: (ctx.owner.total.add_(grad) * 2, None))
    x, owner = floats(3), nn.Module()
    owner.total = nn.Buffer(torch.zeros_like(x))
    op = from_function(function, x, owner)
    call = torch.compile(lambda x: op.apply(x, owner), backend=backend, fullgraph=True, disable=backend is None)
    for count in (1, 2, 3):
        assert_close(torch.autograd.grad(call(x).sum(), x)[0], torch.full_like(x, 2 * count))


@pytest.mark.parametrize("reader", ["backward", "setup_context"])
def test_compiled_code_follows_a_closure_variable(reader):
    def setup_context(ctx, inputs, output):
        ctx.slope = slope

    slope, x = 1.0, floats(3)
    if reader == "backward":
        function = function_of(lambda ctx, x: 2 * x, lambda ctx, grad: slope * grad)
    else:
        function = function_of(lambda x: 2 * x, lambda ctx, grad: ctx.slope * grad, setup_context=setup_context)
    compiled = torch.compile(from_function(function, x).apply, backend="aot_eager", fullgraph=True)
    for slope in (2.0, 3.0):
        assert_close(torch.autograd.grad(compiled(x).sum(), x)[0], torch.full_like(x, slope))


def test_a_backward_in_numpy_with_batched_or_functional_gradients():
    function = function_of(lambda ctx, x: 2 * x, lambda ctx, grad: torch.from_numpy(2 * grad.detach().numpy()))
    x = floats(3)
    op = from_function(function, x)
    grads = floats(4, 3).detach()
    assert_close(torch.autograd.grad(op.apply(x), x, grads, is_grads_batched=True)[0], 2 * grads)
    with pytest.raises(MissingRuleError, match=r"Made\.backward fails under torch\.func\.functionalize"):
        func.functionalize(func.grad(lambda x: op.apply(x).sum()))(x)


def test_a_subclass_with_a_spelling_can_be_fused():
    function = function_of(lambda ctx, x: 2 * x, lambda ctx, grad: 2 * grad)

    class Spelled(from_function(function, floats(3))):
        @declop.spelling
        def plain(self, x, *, autocast):
            return 2 * x

    fuser, x = declop.Fuser(Spelled, backend="aot_eager"), floats(3)
    assert_close(step("", torch.compile(lambda x: [x * 2], backend=fuser), [x]), step("", lambda x: [x * 2], [x]))
    assert list(fuser.counts.values()) == [1]
