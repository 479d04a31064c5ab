"""What `custom_op` and `autograd.Function` do in the rows of the table in docs/comparison.md.

Run `python -m tests.stack.peers`. It reports on torch and not on declop, so it is no test.

The `custom_op` has a fake, a backward and, where it draws, the tag `nondeterministic_seeded`. The Function has
`forward` and `backward`, which Dynamo traces. The rows on functions, DTensors and ONNX are not measured here. declop's
own cells are tested in tests/stack, tests/higher_order, tests/distributed and tests/deployment.
"""

import tempfile
import warnings

import torch
from torch.library import custom_op
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from ..support import run_python
from .support import compiled, exported, targets

ROWS, NAMES, LOG = [], iter(range(1000)), []


def as_custom_op(forward, backward=None, *, fake=torch.empty_like, schema="(Tensor x) -> Tensor", writes=(), tags=()):
    op = custom_op(f"peers::op{next(NAMES)}", forward, mutates_args=writes, schema=schema, tags=tags)
    op.register_fake(fake)
    if backward:
        op.register_autograd(lambda ctx, grad: backward(grad))
    return op


def as_function(forward, backward=None, **_):
    body = {"forward": lambda ctx, *args: forward(*args), "backward": lambda ctx, grad: backward(grad)}
    function = type("Peer", (torch.autograd.Function,), {name: staticmethod(rule) for name, rule in body.items()})
    return lambda *args: function.apply(*args)


def row(function):
    ROWS.append(function)


@row
def gradient_after_an_edit_from_2_to_3(make):
    program = """
        import torch
        from tests.stack.peers import {make} as make
        op, x = make(lambda x: x.clone(), lambda grad: grad * {factor}), torch.ones(1, requires_grad=True)
        torch.compile(lambda x: op(x))(x).backward(torch.ones(1))
        print(x.grad.item())
    """
    with tempfile.TemporaryDirectory() as folder:
        sources = [program.format(make=make.__name__, factor=factor) for factor in (2, 3)]
        return [float(run_python(source=text, env={"TORCHINDUCTOR_CACHE_DIR": folder}).stdout) for text in sources]


@row
def compiled_graph(make):
    op, graphs = make(lambda x: x.sin()), []
    compiled(lambda x: op(x), graphs)(torch.ones(2))
    return targets(graphs[0])


@row
def exported_graph(make):
    return targets(exported(make(lambda x: x.sin()), torch.ones(2)).run_decompositions())


@row
def two_draws_differ(make):
    op = make(lambda x: torch.rand_like(x), tags=[torch.Tag.nondeterministic_seeded])
    x = torch.ones(8, requires_grad=True)
    return bool(compiled(lambda x: (op(x.detach()) - op(x.detach())) * x)(x).all())


@row
def checkpoint_replays_the_draw(make):
    op = make(lambda x: torch.rand_like(x), tags=[torch.Tag.nondeterministic_seeded])
    x = torch.ones(8, requires_grad=True)
    y = compiled(lambda x: checkpoint(lambda x: op(x.detach()) * x, x, use_reentrant=False))(x)
    return torch.equal(torch.autograd.grad(y.sum(), x)[0], y)


@row
def rows_are_equal_under_vmap_randomness_same(make):
    op = make(lambda x: torch.rand_like(x), tags=[torch.Tag.nondeterministic_seeded])
    return torch.equal(*torch.vmap(op, randomness="same")(torch.ones(2, 8)))


@row
def log_of_three_calls(make):
    op = make(lambda x: LOG.append(x.numpy().sum()), fake=lambda x: None, schema="(Tensor x) -> ()")
    LOG.clear()
    torch.compile(lambda x: (op(x + 1), op(x), op(x + 2), x * 2)[-1], fullgraph=True)(torch.zeros(1))
    return LOG


@row
def writing_op_that_returns_a_list(make):
    schema = "(Tensor(a!) x) -> Tensor[]"
    op = make(lambda x: [x.add_(1) * 2], fake=lambda x: [torch.empty_like(x)], schema=schema, writes=["x"])
    return compiled(lambda x: op(x))(torch.zeros(1))


@row
def dtype_of_a_product_under_autocast_eager_and_compiled(make):
    op = make(lambda x: x @ x)
    with torch.autocast("cpu"):
        return [function(torch.ones(2, 2)).dtype for function in (op, compiled(lambda x: op(x)))]


@row
def flops_of_a_2_by_2_product_in_torch_and_in_numpy(make):
    counts = []
    for forward in (lambda x: x @ x, lambda x: torch.from_numpy(x.numpy() @ x.numpy())):
        with FlopCounterMode(display=False) as counter:
            make(forward)(torch.ones(2, 2))
        counts.append(counter.get_total_flops())
    return counts


@row
def names_in_a_profile(make):
    op = make(lambda x: x.sin())
    with torch.profiler.profile() as profile:
        op(torch.ones(2))
    return [event.name for event in profile.events() if "peer" in event.name.lower()]


@row
def jagged_argument(make):
    x = torch.nested.nested_tensor_from_jagged(torch.ones(5, 3), torch.tensor([0, 2, 5]))
    return make(lambda x: x * 2)(x).is_nested


@row
def subclass_that_knows_only_aten(make):
    from ..wrappers import Boxed

    return make(lambda x: x * 2)(Boxed(torch.ones(1)))


@row
def conjugate_of_1j_as_argument_and_inside_compiled(make):
    raw, inside = make(lambda z: torch.from_numpy(z.numpy() * 1)), make(lambda z: z.conj() * 1)
    found = [compiled(lambda z: inside(z))(torch.tensor([1j])).item()]
    return [attempt(lambda: raw(torch.tensor([1j]).conj()).item()), *found]


@row
def channels_last_is_kept(make):
    op, x = make(lambda x: x * 2), torch.ones(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    return torch.compile(lambda x: op(x + 1), fullgraph=True)(x).stride() == x.stride()


def attempt(function):
    try:
        return function()
    except Exception as error:
        return f"{type(error).__name__}: {str(error).strip().splitlines()[0][:90]}"


def main():
    warnings.simplefilter("ignore")
    print("torch", torch.__version__)
    for measure in ROWS:
        print(measure.__name__.replace("_", " "))
        for make in (as_custom_op, as_function):
            torch.compiler.reset()
            print(f"  {make.__name__[3:]:10}", attempt(lambda measure=measure, make=make: measure(make)))


if __name__ == "__main__":
    main()
