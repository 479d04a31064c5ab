"""`requires`, `dtypes`, `contiguous`, `deterministic`, and the reasons that kernels give."""

import dataclasses
import sys

import pytest
import torch
from torch import Tensor

import declop
from declop import ArgumentError, DeclopWarning, DefinitionError, MissingRuleError, Mut, Op, WithResiduals, kernel

from ..extending.support import Watching, compiled, ran, write


def declaring(body=True, **options):
    class Declared(Op):
        if body:

            def forward(self, x: Tensor) -> Tensor:
                return x * 0 + 1
        else:

            def forward(self, x: Tensor) -> Tensor: ...

        @kernel("cpu", **options)
        def fast(self, x):
            return x * 0 + 2

    return Declared


def test_required_modules_are_not_imported_to_find_out(tmp_path, monkeypatch):
    write(tmp_path / "heavy_vendor" / "__init__.py", "raise SystemExit", header="")
    write(tmp_path / "heavy_vendor" / "kernels.py", "", header="")
    monkeypatch.syspath_prepend(tmp_path)
    assert ran(declaring(requires=["heavy_vendor.kernels", "torch"])) == 2
    assert ran(declaring(requires="heavy_vendor.absent")) == 1
    lacking = declaring(requires=("torch", "absent_vendor"), when=lambda op, x: sys.exit())
    assert ran(lacking) == 1
    assert "not fast: it requires absent_vendor, which is not installed" in declop.explain(lacking, torch.ones(1))
    assert "heavy_vendor" not in sys.modules


def test_dtypes_concern_floating_and_complex_tensors_only():
    op = declaring(dtypes=(torch.float16, torch.float32))
    dtypes = [torch.float32, torch.float16, torch.int64, torch.float64, torch.complex64]
    assert [ran(op, torch.zeros(1, dtype=dtype)) for dtype in dtypes] == [2, 2, 2, 1, 1]
    assert "it takes float16 or float32, but x is float64" in declop.explain(op, torch.ones(1).double())
    assert [compiled(op.apply)(torch.zeros(1, dtype=dtype)) for dtype in dtypes[::3]] == [2, 1]


@dataclasses.dataclass
class Pair:
    first: Tensor
    second: Tensor | None


def test_declarations_reach_into_structures():
    class Nested(Op):
        def forward(self, pair: Pair, *more: Tensor, named: dict[str, Tensor], mask: Tensor | None = None) -> int:
            return 0

        @kernel("cpu", dtypes=torch.float32, contiguous=True)
        def fast(self, pair, *more, named, mask=None):
            tensors = [pair.first, pair.second, *more, *named.values(), mask]
            return 1 + sum(not tensor.is_contiguous() for tensor in tensors if tensor is not None)

    def call(a, b, c, d, e):
        return Nested.apply(Pair(a, b), c, named={"d": d}, mask=e)

    for odd, expected in [(torch.ones(2, 3).T, 1), (torch.ones(2).double(), 0)]:
        for place in range(5):
            tensors = [odd if index == place else torch.ones(2) for index in range(5)]
            assert call(*tensors) == expected
            with Watching():
                assert call(*tensors) == expected
    assert call(torch.ones(2), None, torch.ones(2), torch.ones(2), None) == 1


def test_a_kernel_that_is_not_deterministic_is_skipped_on_request():
    op = declaring(deterministic=False)
    graph = compiled(op.apply)
    assert ran(op) == graph(torch.zeros(1)) == 2
    try:
        torch.use_deterministic_algorithms(True)
        assert ran(op) == graph(torch.zeros(1)) == 1
        assert "it is not deterministic" in declop.explain(op, torch.ones(1))
    finally:
        torch.use_deterministic_algorithms(False)


class Accumulate(Op, namespace="declarations"):
    def forward(self, x: Tensor, total: Mut[Tensor]) -> WithResiduals[tuple[Mut[Tensor], Tensor], Tensor]:
        return WithResiduals((total.add_(x), x * 2), x + 1)

    @kernel("cpu", contiguous=True)
    def flat(self, x, total):
        total.view(-1).add_(x.view(-1))
        seen.append((x.data_ptr(), total.data_ptr(), x.requires_grad))
        return WithResiduals((total, x * 2), x + 1)


seen = []


@pytest.mark.parametrize("wrap", [lambda f: f, compiled], ids=["eager", "compiled"])
def test_contiguous_copies_are_written_back(wrap):
    x, base = torch.arange(6.0).view(2, 3).T, torch.ones(3, 4)
    total = base[:, ::2]
    same, twice = wrap(lambda x, total: Accumulate.apply(x, total))(x, total)
    assert same is total and torch.equal(twice, x * 2)
    assert torch.equal(base[:, ::2], x + 1) and torch.equal(base[:, 1::2], torch.ones(3, 2))


def test_only_tensors_that_are_not_contiguous_are_copied():
    x, total = torch.ones(3, 2), torch.ones(2, 3).T
    Accumulate.apply(x, total)
    assert seen[-1][0] == x.data_ptr() and seen[-1][1] != total.data_ptr()
    with torch.no_grad():
        Accumulate.apply(total.requires_grad_(), x)
    assert seen[-1][1:] == (x.data_ptr(), True)


def test_errors_quote_the_reasons():
    op = declaring(body=False, dtypes=torch.float32, when=lambda op, x: len(x) > 1 or declop.Unsupported("too short"))
    for call in (op.apply, declop.info(op).overload):
        with pytest.raises(MissingRuleError, match=r"forward has no body\n  not fast: too short"):
            call(torch.ones(1))
    with declop.use(op, "fast"):
        assert ran(op) == 2
        with pytest.raises(ArgumentError, match=r"forced by declop.use, but it takes float32, but x is float64"):
            op.apply(torch.ones(2).double())
        with pytest.raises(ArgumentError, match=r"x is float64"), Watching():
            op.apply(torch.ones(2).double())


@pytest.mark.parametrize("watch", [False, True])
def test_a_when_that_returns_a_string_selects_its_kernel_and_warns_once(watch):
    op = declaring(when=lambda op, x: "too long")
    with pytest.warns(DeclopWarning, match=r"declop.Unsupported\('too long'\)") as caught:
        if watch:
            with Watching():
                op.apply(torch.ones(1))
        assert ran(op) == 2
    assert len(caught) == 1 and caught[0].filename == __file__


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"requires": "triton>=3"}, "names of modules"),
        ({"requires": torch}, "names of modules"),
        ({"dtypes": ()}, "one or more floating"),
        ({"dtypes": "float16"}, "one or more floating"),
        ({"dtypes": [torch.int8]}, "one or more floating"),
        ({"contiguous": "x"}, "contiguous= must be True or False"),
        ({"deterministic": None}, "deterministic= must be True or False"),
        ({"dtype": torch.float16}, "no option dtype=.*Did you mean dtypes"),
    ],
)
def test_wrong_options_are_refused(options, message):
    with pytest.raises(DefinitionError, match=message):
        kernel("cpu", **options)


class AddThenDouble(Op, namespace="declarations"):
    def forward(self, a: Mut[Tensor], b: Mut[Tensor]) -> tuple[Mut[Tensor], Mut[Tensor]]:
        return a.add_(1), b.mul_(2)

    @kernel("cpu", contiguous=True)
    def dense(self, a, b):
        assert a.is_contiguous() and b.is_contiguous()
        return a.add_(1), b.mul_(2)


@pytest.mark.parametrize(
    "views",
    [lambda z: (z.T, z.T), lambda z: 2 * [z.T], lambda z: (z[:, ::2], z[:, 1::2]), lambda z: (z[:3], z[1:])],
    ids=["equal", "same", "interleaved", "not copied"],
)
def test_contiguous_copies_keep_the_writes_to_shared_memory(views):
    for _ in range(4):
        actual = torch.rand(4, 4)
        expected, given = actual.clone(), views(actual)
        AddThenDouble().forward(*views(expected))
        assert list(map(id, AddThenDouble.apply(*given))) == list(map(id, given))
        assert torch.equal(actual, expected)


@pytest.mark.parametrize("views", [lambda z: (z[:, :3], z[:, 1:]), lambda z: (z, z.T)], ids=["shifted", "one copied"])
def test_contiguous_refuses_to_copy_overlapping_writes_apart(views):
    z = torch.zeros(4, 4)
    for _ in range(4):
        with pytest.raises(ArgumentError, match=r"AddThenDouble.dense has contiguous=True.* a and b overlap"):
            AddThenDouble.apply(*views(z))
    assert not z.any()
