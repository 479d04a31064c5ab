"""Forms of signature beyond one plain value for each parameter. All annotations here are postponed."""

from __future__ import annotations

import dataclasses
import fractions
import math
import sys
from typing import TYPE_CHECKING, Generic, NamedTuple, TypeVar

import attrs
import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import Tensor
from torch._dynamo.testing import CompileCounter
from typing_extensions import NotRequired, TypedDict, Unpack

import declop
from declop import Mut, Op, Opaque
from tests.support import every_path

from .kinds import Level, Meta, Mode, Scaled, assert_same, compiled, define, t, with_gradients

if TYPE_CHECKING:
    from collections.abc import Sequence

    from somewhere import Router

T = TypeVar("T")


class Extras(TypedDict):
    scale: Tensor
    shift: NotRequired[float]


def agree(op, call, *arguments):
    """`call(function, *arguments)` gives the same with the op as with its `forward`, eager and compiled."""
    expected = with_gradients(lambda *values: call(op().forward, *values), *arguments)
    assert_same(with_gradients(lambda *values: call(op.apply, *values), *arguments), expected)
    assert_same(with_gradients(compiled(lambda *values: call(op.apply, *values)), *arguments), expected)


def test_stars_and_keyword_only_tensors():
    class Mix(Op, namespace="signatures"):
        def forward(self, first: Tensor, /, *rest: Tensor, bias: Tensor = None, **more: Unpack[Extras]) -> Tensor:
            return (first + sum(rest)) * more["scale"] + more.get("shift", 0) + (0 if bias is None else bias.sin())

    agree(Mix, lambda f, a, b, c: [f(a, b, c, bias=b, scale=c, shift=2.0), f(a, scale=b)], t(), t(), t())
    with pytest.raises(declop.ArgumentError, match="more must be a dict with the keys scale"):
        Mix.apply(t(), shift=1.0)


def test_names_that_exist_only_locally_or_for_type_checkers():
    class Local(NamedTuple):
        x: Tensor
        sizes: Sequence[int]

    class Route(Op, namespace="signatures"):
        def forward(self, local: Local, router: Opaque[Router.Inner[int]], w: torch.FloatTensor) -> (Tensor, Tensor):
            return router(local.x) * sum(local.sizes), w.cos()

    agree(Route, lambda f, x, w: f(Local(x, [2, 3]), torch.sin, w), t(), t())


def test_generic_bases_give_their_arguments():
    @dataclasses.dataclass
    class Base(Generic[T]):
        items: list[T]

    @dataclasses.dataclass
    class Pairs(Base[tuple[T, int]]):
        last: T

    class Total(Op, namespace="signatures"):
        def forward(self, pairs: Pairs[Tensor]) -> Tensor:
            return sum(x * n for x, n in pairs.items) + pairs.last

    assert "(Tensor[] pairs_items_0, SymInt[] pairs_items_1, Tensor pairs_last)" in declop.info(Total).schema
    agree(Total, lambda f, a, b: f(Pairs([(a, 2), (b, 3)], a)), t(), t())


@pytest.mark.skipif(sys.version_info < (3, 12), reason="needs the `type` statement")
def test_the_type_statement_and_type_parameters():
    source = """if True:
        type Pair[T] = tuple[T, T]
        type Window = Pair[int] | None
        type Tree = Tensor | list[Tree]

        @dataclasses.dataclass
        class Tagged[T]:
            value: T

        class Modern(Op, namespace="signatures"):
            def forward[T: Tensor](self, x: T, pair: Tagged[Pair[T]], window: Window = None) -> T:
                return x * pair.value[0] + pair.value[1] * window[1]
    """
    exec(source, scope := dict(globals()))
    modern, tagged = scope["Modern"], scope["Tagged"]
    assert "(Tensor x, Tensor pair_value_0, Tensor pair_value_1, SymInt? window_0=None," in declop.info(modern).schema
    agree(modern, lambda f, a, b: f(a, tagged((b, a)), (0, 3)), t(), t())
    declop.unregister(modern)
    with pytest.raises(declop.DefinitionError, match="Tree is recursive"):
        define("tree", lambda self, tree: None, "signatures", {"tree": scope["Tree"], "return": Tensor})


def test_integers_inside_structures_stay_symbolic():
    class Pad(Op, namespace="signatures"):
        def forward(self, meta: Meta, window: tuple[int, int] | None, more: dict[str, list[int]]) -> Scaled:
            size = meta.longest + window[1] + more["n"][0]
            return Scaled(meta.lengths.new_ones(size), None, size)

    def function(x):
        n = x.shape[0]
        data, _, size = Pad.apply(Meta(x, n), (0, 2 * n), {"n": [n + 1]})
        return data * size

    counter = CompileCounter()
    fast = compiled(function, counter, dynamic=True)
    for n in (3, 5, 8):
        assert_same(fast(t(n)), torch.full([4 * n + 1], 4 * n + 1, dtype=torch.float64))
    assert counter.frame_count == 1


@dataclasses.dataclass
class State:
    keys: list[Tensor]
    total: Tensor | None


@dataclasses.dataclass
class Half:
    written: Mut[Tensor]
    read: Tensor


class Advance(Op, namespace="signatures"):
    def forward(self, x: Tensor, state: Mut[State], half: Half, out: Mut[Tensor | list[Tensor] | None] = None) -> None:
        outs = [] if out is None else [out] if isinstance(out, Tensor) else out
        for tensor in [*state.keys, half.written, *outs] + ([] if state.total is None else [state.total]):
            tensor.mul_(x * half.read)


def test_a_structure_is_written_in_place():
    def call(function, x, a):
        state, half, out = State([a + 1, a + 2], a + 3), Half(a + 4, a), [a + 5]
        function(x, state, half, out)
        function(x, State([], None), half, out[0])
        return state.keys, state.total, half.written, out

    agree(Advance, call, t(), t())


@every_path
def test_only_written_tensors_get_a_new_version(path):
    state, half = State([t()], None), Half(t(), t())
    with path():
        Advance.apply(t(), state, half)
    assert (state.keys[0]._version > 0, half.written._version > 0, half.read._version) == (True, True, 0)


@every_path
def test_awkward_defaults(path):
    class Defaults(Op, namespace="signatures"):
        def forward(
            self,
            x: Tensor,
            low: float = -math.inf,
            gap: float = math.nan,
            tiny: float = 5e-324,
            seed: int = 2**70,
            text: str = "a \"b\" 'c' \\ \n",
            accent: str = "é",
            names: tuple[str, ...] = ("a",),
            mode: Mode = Mode.CEIL,
        ) -> str:
            return repr((low, gap, tiny, seed, text, accent, names, mode))

    expected = Defaults().forward(None)
    with path():
        assert Defaults.apply(t()) == expected
    assert Defaults._declop.signature.result.unpack([torch.ops.signatures.defaults(t())]) == expected
    assert compiled(Defaults.apply, "eager")(t()) == expected


@every_path
def test_a_kernel_gets_the_declared_types(path):
    got = []

    class Convert(Op, namespace="signatures"):
        def forward(
            self, x: Tensor, a: float, b: int, c: list[int], d: tuple[float, bool], e: torch.device, f: Tensor | float
        ) -> Tensor:
            got.append((a, b, c, d, e, f))
            return x + 1

    with path():
        Convert.apply(t(), 2, Level.HIGH, torch.Size([1]), [np.float32(0.5), np.True_], "cpu", np.int64(3))
    assert_same(got[0], (2.0, 7, [1], (0.5, True), torch.device("cpu"), 3.0))


@every_path
def test_a_kernel_cannot_change_the_callers_containers(path):
    class Spoil(Op, namespace="signatures"):
        def forward(self, state: State, table: dict[str, list[int]]) -> Tensor:
            table["a"].clear()
            state.total = None
            return state.keys.pop() + 1

    state, table = State([t()], t()), {"a": [1]}
    with path():
        Spoil.apply(state, table)
    assert (len(state.keys), state.total is None, table) == (1, False, {"a": [1]})


@every_path
def test_converters_run_once_and_derived_attributes_arrive(path):
    @attrs.frozen(slots=False)
    class Heads:
        width: int = attrs.field(converter=lambda width: 2 * width)

        def __attrs_post_init__(self):
            object.__setattr__(self, "scale", self.width**-0.5)

    class Scale(Op, namespace="signatures"):
        def forward(self, x: Tensor, heads: Heads) -> Tensor:
            return x * heads.scale + heads.width

    x = t()
    with path():
        assert_same(Scale.apply(x, Heads(2)), x / 2 + 4)


class Ragged:
    def __init__(self, values, rows):
        self.values, self.rows = values, rows


def test_a_type_of_ones_own():
    declop.register_type(Ragged, tuple[Tensor, int], lower=lambda r: (r.values, r.rows), rebuild=lambda p: Ragged(*p))
    pair = {"lower": fractions.Fraction.as_integer_ratio, "rebuild": lambda parts: fractions.Fraction(*parts)}
    declop.register_type(fractions.Fraction, tuple[int, int], **pair)

    class Grow(Op, namespace="signatures"):
        def forward(self, batch: list[Ragged]) -> Ragged:
            return Ragged(batch[0].values * batch[1].values, batch[0].rows + batch[1].rows)

    class Shrink(Op, namespace="signatures"):
        by: fractions.Fraction = fractions.Fraction(1, 4)

        def forward(self, x: Tensor) -> Tensor:
            return x * float(self.by)

    def call(function, a, b):
        result = function([Ragged(a, 2), Ragged(b, 3)])
        return result.values, result.rows

    agree(Grow, call, t(), t())
    assert "SymInt by_0=1, SymInt by_1=4" in declop.info(Shrink).schema
    assert Shrink(by=fractions.Fraction(1, 2))(torch.ones(())).item() == 0.5


@pytest.mark.skipif(not dist.is_available(), reason="needs torch.distributed")
def test_a_process_group_travels_under_its_name():
    class Sizes(Op, namespace="signatures"):
        def forward(self, x: Tensor, group: dist.ProcessGroup | None) -> Tensor:
            return x * (5 if group is None else 2 * group.size())

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        group = dist.group.WORLD
        agree(Sizes, lambda f, x: [f(x, group), f(x, None)], t())
        assert torch.ops.signatures.sizes(torch.ones(()), group.group_name).item() == 2
        with pytest.raises(declop.ArgumentError, match="group names the process group 'gone'"):
            torch.ops.signatures.sizes(t(), "gone")
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("rule", ["backward", "backward_cpu"])
def test_structured_residuals_in_compiled_code(rule):
    def forward(self, x):
        return declop.WithResiduals({"y": x.sin()}, [Meta(x.cos(), x.shape[0], Mode.CEIL)])

    def backward(self, grad, residuals):
        (meta,) = residuals
        return grad["y"] * meta.lengths * meta.longest * len(meta.mode.name)

    annotations = {"x": Tensor, "return": declop.WithResiduals[dict[str, Tensor], list[Meta]]}
    op = define("kept", forward, "signatures", annotations, **{rule: backward})
    fast = compiled(op.apply, dynamic=True)
    for x in (t(3), t(5)):
        assert_same(with_gradients(fast, x)[1][0], x.cos() * len(x) * 4 + 2)


def test_vmap_over_a_result_with_an_outline():
    class Named(Op, namespace="signatures"):
        def forward(self, x: Tensor) -> dict[str, Tensor]:
            return {"a rather long key, in many sizes": torch.from_numpy(x.numpy() * 2)}

    x = t(4, 3)
    assert_same(torch.vmap(Named.apply)(x), {"a rather long key, in many sizes": x * 2})


def test_an_op_that_writes_and_returns_a_structure():
    class Append(Op, namespace="signatures"):
        def forward(self, cache: Mut[Tensor], x: Tensor, keep: bool) -> Scaled | None:
            cache.add_(x)
            return Scaled(cache * 2, None, x.shape[0]) if keep else None

    def call(function, cache, x):
        cache = cache + 1
        return function(cache, x, True), function(cache, x, False), cache

    agree(Append, call, t(), t())
