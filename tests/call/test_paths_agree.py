"""The direct path, the bypass, the entrance and the general rules give one result, gradient and error."""

import contextlib
import dataclasses
import enum
import functools
from typing import NamedTuple

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

import declop
from declop import Mut, Needs, NoGrad, Op, WithResiduals
from declop._autograd import autograd_kernel

from ..support import Passing, generally, through_dispatcher

SEEN = []


class Mode(enum.Enum):
    UP = 1
    DOWN = -1


@dataclasses.dataclass
class Config:
    scale: float
    sizes: list[int]


class Pair(NamedTuple):
    value: Tensor
    mask: NoGrad[Tensor]


def note(*values):
    SEEN.append(repr((torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), tree_map(describe, values))))


class Base(Op, namespace="paths"):
    pass


class Derived(Base):
    gain: float = 2.0

    def forward(self, x: Tensor, y: Tensor, k: float) -> Tensor:
        note(self, x, y, k)
        return x * y * k * self.gain


class Written(Base):
    def forward(self, x: Tensor, y: Tensor, k: int) -> Tensor:
        note(x, y, k)
        return (x * y * k).view(-1).view(x.shape)

    def backward(self, grad, x, y, k, needs):
        note(grad, x, y, k, needs)
        return grad * y.conj() * k if needs.x else None, grad * x.conj() * k


class ByName(Written):
    def backward(self, grad, y, k):
        return {"x": grad * y.conj() * k}


class Misshapen(Written):
    def backward(self, grad):
        return grad[0], None


class Kernel(Written):
    def backward_cpu(self, grad, x, y, k):
        note(grad)
        return grad * y.conj() * k, grad * x.conj() * k


class Cast(Written, autocast="lower"):
    pass


class Chosen(Written):
    @declop.kernel("cpu", when=lambda op, x, y, k: k > 1)
    def many(self, x, y, k):
        note("many")
        return x * y * k


class Declared(Written):
    @declop.kernel("cpu", priority=1, dtypes=torch.float32, contiguous=True, when=lambda op, x, y, k: k != 1)
    def flat(self, x, y, k):
        note("flat", x, y)
        return x * y * k

    @declop.kernel("cpu", backward=True, priority=1, dtypes=torch.float32, contiguous=True)
    def flat_backward(self, grad, x, y, k):
        note("flat", grad, x, y)
        return grad * y * k, grad * x * k

    @declop.kernel("cpu", backward=True, when=lambda op, grad, k, y: k > 1 or declop.Unsupported("k is small"))
    def misshapen_backward(self, grad, k, y):
        return grad[0], None


class Fills(Base):
    def forward(self, x: Tensor, y: Tensor, k: int) -> Tensor:
        return x * y * k

    def cpu(self, x, y, k, *, out):
        note(out.stride(), out.dtype)
        out.copy_(x * y * k)


def preferring(x, y, k):
    with declop.prefer("flat", strict=True):
        return Declared.apply(x, y, k)


class Hidden(Base):
    def forward(self, x: Tensor, y: Tensor | None, k: bool) -> WithResiduals[Tensor, tuple[Tensor, Tensor]]:
        return WithResiduals(x * x if y is None else x * x + y, (2 * x, x))

    def backward(self, grad, residuals):
        return grad * residuals[0].conj(), grad


class Revealed(Hidden):
    def backward(self, grad, x, y, residuals, result):
        note(residuals, result)
        return grad * residuals[0].conj(), None if y is None else grad


class Several(Base):
    def forward(self, x: Tensor, y: NoGrad[Tensor], k: torch.types.Number) -> tuple[Tensor, Tensor, NoGrad[Tensor]]:
        note(k)
        return x * y, x, y + k

    def backward(self, grad, y):
        note(grad, y)
        return grad[0] * y.conj() + grad[1]


class Named(Base):
    def forward(self, x: Tensor, *, y: Tensor, k: int) -> Pair:
        return Pair(x + y, x == k)

    def backward(self, grad):
        note(grad)
        return grad.value, grad.value


class Listed(Base):
    def forward(self, xs: list[Tensor], k: list[float]) -> list[Tensor]:
        note(xs, k)
        k.append(1.0)
        return [xs[0] * xs[1] * k[0], xs.pop()]


class Writes(Base):
    def forward(self, x: Mut[Tensor], y: Tensor, k: float) -> tuple[Mut[Tensor], Tensor]:
        return x.mul_(k), y + 1


class Accumulates(Base):
    def forward(self, x: Mut[Tensor], y: Tensor, k: int) -> WithResiduals[tuple[Tensor, Tensor | None], Tensor]:
        x.add_(y)
        return WithResiduals((x * x, y + 1 if k == 1 else None), 2 * x)

    def backward(self, grad, grad_x, new_x, residuals):
        note(grad, grad_x, new_x, residuals)
        both = grad[0] * residuals.conj() + grad_x
        return both, both if grad[1] is None else both + grad[1]


class Scales(Base):
    def forward(self, x: Mut[Tensor], y: Tensor, k: int) -> None:
        x.mul_(y)

    def backward_cpu(self, grad_x, x, y):
        note(grad_x, x, y)
        return grad_x * y.conj(), grad_x * x.conj()


class Forgets(Base):
    def forward(self, x: Mut[Tensor], y: Tensor, k: int) -> Tensor:
        return x.add_(y) + 1

    def backward(self, grad):
        return grad, grad


class Noisy(Base, random=True):
    def forward(self, x: Tensor, y: Tensor, k: int) -> WithResiduals[Tensor, Tensor]:
        noise = torch.rand(x.shape)
        return WithResiduals(x * noise + y, noise)

    def backward(self, grad, residuals):
        return grad * residuals, grad


def writing(op):
    def call(x, y, k):
        x, y = (x.clone(),) * 2 if x is y and k == 1 else (x.clone(), y)
        return op(x, y, k), x

    return call


class Rich(Base):
    def forward(self, pair: tuple[Tensor, Tensor], mode: Mode, config: Config, *, needs: Needs = Needs()) -> Tensor:
        note(mode, config, needs)
        config.sizes.append(0)
        return pair[0] * pair[1] * mode.value * config.scale


class Complex(Written):
    def backward(self, grad):
        return grad * 1j, grad


class Gradients(NamedTuple):
    y: Tensor
    x: Tensor


class Reordered(Written):
    def backward(self, grad, x, y, k):
        return Gradients(y=grad * x.conj() * k, x=grad * y.conj() * k)


class Unused(Base):
    def forward(self, x: Tensor, y: Tensor, k: int) -> tuple[Tensor, Tensor]:
        note()
        return x * x, torch.ones(2)


class Opaque(Base):
    def forward(self, x: Tensor, y: Tensor, k: int) -> Tensor:
        return x * torch.from_numpy(y.detach().resolve_conj().resolve_neg().numpy().copy())


class Draws(Base):
    def forward(self, x: Tensor, y: Tensor, k: int) -> Tensor:
        return x * y * torch.rand(())


class Lists(Base):
    def forward(self, xs: list[Tensor], y: Tensor, ws: list[Tensor | None], k: list[int]) -> tuple[list[Tensor], int]:
        k.append(1)
        return [x * y for x in xs] + [w * k[0] for w in ws if w is not None], len(xs)

    def backward(self, grad, xs, y, k, result, needs):
        note(grad, xs, y, k, result, needs)
        own, last = grad[0][: len(xs)], grad[0][-1]
        for_y = sum(g * x.conj() for g, x in zip(own, xs))
        return [g * y.conj() for g in own] if needs.xs else None, for_y, (None, last * k[0])


class ListsByKernel(Lists):
    backward_cpu = Lists.backward


class ListsDerived(Lists):
    backward = None


@dataclasses.dataclass
class Layer:
    weight: Tensor
    bias: Tensor | None
    mask: NoGrad[Tensor]
    mode: Mode


@dataclasses.dataclass
class Output:
    value: Tensor
    sign: NoGrad[Tensor]
    mode: Mode


class Structured(Base):
    def forward(self, x: Tensor, layer: Layer, extra: list[Tensor] | None) -> Output:
        note(layer.mode, extra)
        value = x * layer.weight * layer.mask + (0 if layer.bias is None else layer.bias)
        return Output((value + sum(extra or ())).flatten().view(x.shape), value * 2, layer.mode)

    def backward(self, grad, x, layer, result):
        note(vars(grad), vars(layer), vars(result))
        inner = grad.value * layer.mask.conj()
        return inner * layer.weight.conj(), Layer(inner * x.conj(), grad.value, None, None), None


def structured(x, y, k):
    found = Structured.apply(x, Layer(y, x if k == 1 else None, y, Mode.UP), None if k == 2 else [y.detach()])
    return found.value, found.sign


class Signed(Base):
    def forward(self, x: Tensor, y: Tensor, k: int) -> tuple[Tensor, NoGrad[Tensor]]:
        return x * x + y, 2 * x

    def backward(self, grad, result):
        return grad * result[1].conj(), grad


class Saves(Base):
    gain: float = 1.5

    def forward(self, x: Tensor, y: Tensor, k: int) -> WithResiduals[Tensor, Tensor]:
        return WithResiduals(x * y, x + 0)

    def save(self, x, y, k, result, residuals, needs):
        note(x, y, result, residuals, needs)
        return [
            (x, y, self.gain),
            {"x": residuals, "y": y, "result": result},
            (x + 0, y, x.abs().sum().item()),
        ][int(k)]

    def backward(self, grad, saved):
        note(saved)
        x, y, _ = saved.values() if isinstance(saved, dict) else saved
        return grad * y.conj(), grad * x.conj()


class SavesAndNames(Saves):
    def backward(self, grad, saved, x):
        return super().backward(grad, saved)


class SavesForKernel(Written):
    def save(self, x, y, k) -> tuple[Tensor, Tensor, float]:
        return (x, y, k) if k < 2 else (x, y)

    def backward_cpu(self, grad, saved):
        note(saved)
        return grad * saved[1].conj() * saved[2], grad * saved[0].conj() * saved[2]


class Skips(Base):
    def forward(
        self, x: Tensor, y: NoGrad[Tensor], z: Tensor, *, needs: Needs = Needs()
    ) -> WithResiduals[Tensor, Tensor | None]:
        note(needs)
        return WithResiduals(x * y + z, y + 0 if needs.x else None)

    def backward(self, grad, residuals):
        return None if residuals is None else grad * residuals.conj(), grad


class Counts(Base):
    def forward(self, count: Mut[NoGrad[Tensor]], y: Tensor, k: int) -> Tensor:
        return count.add_(k) * y

    def backward(self, grad, count, k):
        note(count)
        return grad * (count + k).conj()


class CountsDerived(Counts):
    backward = None


class Keyed(Base):
    def forward(self, parts: dict[str, Tensor], k: int) -> dict[str, Tensor]:
        note(parts)
        return {"product": parts["x"] * parts.pop("y"), "same": parts["x"]}

    def backward(self, grad, parts, k):
        note(grad, parts)
        found = {"y": grad["product"] * parts["x"].conj(), "x": grad["product"] * parts["y"].conj() + grad["same"]}
        return [found, {"parts": found}, {"x": found["x"]}][int(k)]


class KeyedDerived(Keyed):
    backward = None


class Consumes(Base):
    def forward(self, x: Tensor, y: Tensor, k: int) -> WithResiduals[Tensor, Tensor]:
        return WithResiduals(x * x + y, (2 * x).conj().resolve_conj())

    def backward(self, grad, residuals: Mut[Tensor]):
        return residuals.mul_(grad), grad


class ScalesEach(Base):
    def forward(self, xs: Mut[list[Tensor | None]], y: Tensor, k: int) -> None:
        for x in xs:
            if x is not None:
                x.mul_(y)

    def backward(self, grad_xs, xs, y):
        note(grad_xs, xs, y)
        pairs = [(grad, x) for grad, x in zip(grad_xs, xs) if x is not None]
        return [None if grad is None else grad * y.conj() for grad in grad_xs], sum(g * x.conj() for g, x in pairs)


class ScalesEachDerived(ScalesEach):
    backward = None


class ShiftsEach(Base):
    def forward(self, xs: Mut[list[Tensor]], y: Tensor, k: int) -> Tensor:
        torch._foreach_add_(xs, [y] * len(xs))
        return xs[0] * xs[0]

    def backward(self, grad, grad_xs, new_xs):
        note(grad, grad_xs, new_xs)
        found = [grad_xs[0] + 2 * grad * new_xs[0].conj(), *grad_xs[1:]]
        return found, sum(found)


def writing_each(op, x, y, k):
    xs = [x.clone(), (x * 2)[:], *([None] if k == 1 and op is not ShiftsEach else [])]
    return op.apply(xs, y, k), *xs


class Measures(Base):
    def forward(self, x: Tensor, ys: list[Tensor], layer: Layer, z: Tensor | None, k: int) -> Tensor:
        return x * x + ys[0].sum() + layer.weight.sum()

    def save(self, shapes):
        note(shapes)

    def backward(self, grad, x, shapes, saved):
        note(shapes)
        total = grad.sum()
        return 2 * grad * x.conj(), [total.expand(shapes.ys[0])], {"weight": total.expand(shapes.layer.weight)}, None


class MeasuresInKernel(Measures):
    save = backward = None

    def backward_cpu(self, grad, x, shapes):
        return Measures.backward(self, grad, x, shapes, None)


def measuring(op, x, y, k):
    return op.apply(x, [y[None]], Layer(y, None, y[None, None], Mode.UP), None if k == 1 else x[None], k)


class Logs(Written, effects=True):
    pass


PLAIN = Written, ByName, Misshapen, Complex, Reordered, Kernel, Cast, Chosen, Hidden, Revealed, Unused, Opaque, Draws
CALLS = {
    **{cls.__name__: cls.apply for cls in (*PLAIN, Signed, Saves, SavesAndNames, SavesForKernel, Consumes, Logs)},
    **{
        cls.__name__: lambda x, y, k, cls=cls: cls.apply([x, y, x][: 1 + (k == 1)], y, [None, x if k else x * 1], [k])[
            0
        ]
        for cls in (Lists, ListsByKernel, ListsDerived)
    },
    **{cls.__name__: lambda x, y, k, cls=cls: cls.apply({"x": x, "y": y}, k) for cls in (Keyed, KeyedDerived)},
    "Declared": Declared.apply,
    "Declared, preferred": preferring,
    "Fills": Fills.apply,
    **{cls.__name__: functools.partial(writing_each, cls) for cls in (ScalesEach, ScalesEachDerived, ShiftsEach)},
    "Structured": structured,
    **{cls.__name__: functools.partial(measuring, cls) for cls in (Measures, MeasuresInKernel)},
    "Skips": lambda x, y, k: Skips.apply(x, y, x.detach() if k == 1 else y),
    "Derived": lambda x, y, k: Derived(gain=3)(x, y, k),
    "Hidden, with None": lambda x, y, k: Hidden.apply(x, None, k),
    "Revealed, with None": lambda x, y, k: Revealed.apply(x, None, k),
    "Several": Several(),
    "Named": lambda x, y, k: Named.apply(x, y=y, k=k),
    "Listed": lambda x, y, k: Listed.apply((x, y), [k]),
    **{cls.__name__: writing(cls()) for cls in (Writes, Accumulates, Scales, Forgets, Counts, CountsDerived)},
    "Noisy": Noisy(),
    "Rich": lambda x, y, k: Rich.apply((x, y), Mode.DOWN, Config(k, [1, 2])),
}

BY_SLOTS = {
    **{
        cls: lambda op, x, y, k: op(x, y, k)
        for cls in (Written, Cast, Declared, Chosen, Hidden, Several, Signed, Saves)
    },
    Derived: lambda op, x, y, k: op(x, y=y, k=k, gain=3.0),
    Named: lambda op, x, y, k: op(x, y, k) if k == 2 else op(x, y=y, k=k),
    Listed: lambda op, x, y, k: op((x, y), [k]),
    Lists: lambda op, x, y, k: op([x, y], y, [None, x], [k]),
    Structured: lambda op, x, y, k: op(x, y, None, y, "UP" if k != 2 else "SIDEWAYS", [x], 1),
    Skips: lambda op, x, y, k: op(x, y, y, needs=[True, False, False] if k == 1 else []),
    Rich: lambda op, x, y, k: op(x, y, "DOWN", k, [1, 2]),
    **{cls: lambda op, x, y, k: writing(op)(x, y, k) for cls in (Writes, Accumulates, Scales, Counts)},
}
for cls, call in BY_SLOTS.items():
    packet = getattr(torch.ops.paths, declop.info(cls).qualname.partition("::")[2])
    CALLS[f"{cls.__name__}, by overload"] = functools.partial(call, packet.default)
    if cls in (Written, Named):
        CALLS[f"{cls.__name__}, by packet"] = functools.partial(call, packet)

FORMS = {
    "dense": lambda t: t,
    "transposed": lambda t: t.t().contiguous().t(),
    "expanded": lambda t: t[:1].expand(t.shape),
    "conjugate": lambda t: t.conj(),
    "negative": torch._neg_view,
    "parameter": lambda t: torch.nn.Parameter(t, t.is_floating_point()),
    "tracked": lambda t: t.requires_grad_(t.is_floating_point() or t.is_complex()),
}


@contextlib.contextmanager
def inside(*contexts):
    with contextlib.ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context())
        yield


AUTOCAST = functools.partial(torch.autocast, "cpu")
MODES = [
    *[contextlib.nullcontext] * 4,
    torch.no_grad,
    torch.inference_mode,
    AUTOCAST,
    Passing,
    torch._C._AutoDispatchBelowAutograd,
    functools.partial(inside, torch.inference_mode, Passing),
    functools.partial(inside, torch.inference_mode, torch.enable_grad),
]


def describe(value):
    if not isinstance(value, Tensor):
        return repr(value)
    return value.dtype, value.shape, value.stride(), value.is_conj(), value.detach().tolist()


def observe(call, dtype, forms, same, k, mode, order):
    """Everything that a caller could notice."""
    torch.manual_seed(0)
    SEEN.clear()
    x, y = (FORMS[form](torch.randint(1, 5, (2, 3)).to(dtype)) for form in forms)
    y = x if same else y
    found = []
    try:
        with mode():
            value = call(x, y, k)
        results = [tensor for tensor in tree_leaves(value) if isinstance(tensor, Tensor)]
        found += [[repr(leaf) for leaf in tree_leaves(value) if not isinstance(leaf, Tensor)]]
        found += [type(value), [(describe(t), t.requires_grad, t._is_view(), t.is_inference()) for t in results]]
        inputs = [tensor for tensor in (x, y) if tensor.requires_grad]
        results = [tensor for tensor in results if tensor.requires_grad][-1 if same else 0 :]
        found.append([tensor.grad_fn.name() for tensor in results])
        for step in range(order):
            if results:
                weights = [torch.ones_like(tensor) for tensor in results]
                with mode() if mode is AUTOCAST else contextlib.nullcontext():
                    grads = torch.autograd.grad(results, inputs, weights, None, step < order - 1, allow_unused=True)
                found.append([None if grad is None else grad.tolist() for grad in grads])
                results = [grad for grad in grads if grad is not None and grad.requires_grad]
    except Exception as error:
        found.append((type(error), str(error)))
    return found, describe(x), describe(y), x._version, list(SEEN)


# This warning is true of some cases, but it comes once for each op, so only the first path would get it.
@pytest.mark.filterwarnings("ignore:.* is NoGrad but has a history")
@pytest.mark.parametrize("name", CALLS)
@settings(max_examples=50)
@given(
    dtype=st.sampled_from([torch.float32, torch.float32, torch.float64, torch.complex64, torch.int64]),
    forms=st.tuples(*[st.sampled_from([*FORMS, "tracked", "tracked"])] * 2),
    same=st.sampled_from([False, False, True]),
    k=st.sampled_from([0, 1, 1, 2, 2, 2.0, True, True, 2**70, None, "2"]),
    mode=st.sampled_from(MODES),
    order=st.sampled_from([1, 2]),
)
def test_paths_agree(name, **case):
    with generally():
        expected = observe(CALLS[name], **case)
    with through_dispatcher():
        assert observe(CALLS[name], **case) == expected
    for _ in range(2):  # the first call may only learn its route
        assert observe(CALLS[name], **case) == expected


REFUSED = ("ByName", "Misshapen", "Complex", "Opaque", "Draws", "Forgets")


@pytest.mark.parametrize("name", CALLS)
def test_each_call_has_a_case_that_generated_code_takes(name, monkeypatch):
    """Paths would also agree if every call failed, or if the general rules took them all."""
    k = {"Hidden": True, "Revealed": True, "Derived": 2.0, "Writes": 2.0, "Rich": 2.0, "Listed": 2.0}.get(
        name.partition(",")[0], 1 if name in ("Saves", "SavesAndNames", "SavesForKernel") else 0
    )
    forms = "dense" if name.startswith("Counts") else "tracked", "tracked"
    monkeypatch.setattr(autograd_kernel, "_record", None)
    found = observe(CALLS[name], torch.float32, forms, False, k, contextlib.nullcontext, 1)[0]
    if name in REFUSED:
        assert issubclass(found[-1][0], declop.DeclopError)
    else:
        assert isinstance(found[-1], list) and any(isinstance(grad, list) for grad in found[-1]), found
