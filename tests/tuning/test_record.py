"""`declop.record` and `Calls`."""

import contextlib
import dataclasses
import enum
import threading

import attrs
import pytest
import torch
from torch import Tensor

import declop
from declop import Calls, Mut, Needs, Op, Opaque, Scratch

from ..support import Passing


class Scale(Op, namespace="recorded"):
    factor: float = 1.0

    def forward(self, x: Tensor, weight: Tensor) -> Tensor:
        return x * weight * self.factor


class Accumulate(Op, namespace="recorded"):
    def forward(self, total: Mut[Tensor], x: Tensor) -> None:
        total.add_(x)


class Mode(enum.Enum):
    SUM = "sum"
    MEAN = "mean"


@dataclasses.dataclass
class Config:
    mode: Mode
    window: tuple[int, int]


class Rich(Op, namespace="recorded"):
    config: Config

    def forward(self, xs: list[Tensor], bias: Tensor | None = None, *, dtype: torch.dtype, gain: complex = 1) -> Tensor:
        return sum(x.sum() for x in xs).to(dtype) * gain


def reloaded(calls, tmp_path):
    calls.save(tmp_path / "calls.pt")
    return Calls.load(tmp_path / "calls.pt")


def test_calls_of_one_kind_are_copied_once_and_counted():
    x, weight = torch.randn(4, 3), torch.randn(3)
    for _ in range(4):  # so that the generated code is in use
        Scale.apply(x, weight)
    with declop.record() as calls:
        for step in range(5):
            Scale.apply(x + step, weight)
        Scale(factor=2.0)(x, weight)
        Scale.apply(x[:1], weight)
        Scale.apply(x.double(), weight)
        Scale.apply(x.t().contiguous().t(), weight)
        torch.ops.recorded.scale(x, weight)
    Scale.apply(x[:2], weight)
    assert len(calls) == 5 and calls.counts == {"recorded::scale": 10}
    assert "recorded::scale: 10 calls of 5 kinds" in str(calls)
    first, second, *_ = calls.samples(Scale)
    assert torch.equal(first.args[0], x) and (first.kwargs, second.kwargs) == ({"factor": 1.0}, {"factor": 2.0})
    assert calls.samples(Accumulate) == []


@pytest.mark.parametrize("keywords", [{}, {"recompute": False}, {"gufunc": "(n)->(n)"}], ids=str)
@pytest.mark.parametrize("requires_grad", [False, True])
def test_no_shortcut_of_an_op_that_has_run_before_hides_a_call(keywords, requires_grad):
    class Sine(Op, **keywords):
        def forward(self, x: Tensor) -> Tensor:
            return x.sin()

    def step():
        x = torch.ones(3, requires_grad=requires_grad)
        Accumulate.apply(Sine.apply(x), declop.info(Sine).overload(x))

    for _ in range(20):
        step()
    with declop.record() as calls:
        step()
    assert list(calls.counts.values()) == [2, 1]


def test_the_dispatcher_is_skipped_again_after_the_block(monkeypatch):
    x = torch.ones(3)
    with contextlib.suppress(KeyError), declop.record():
        Scale.apply(x, x + 1)
        raise KeyError
    monkeypatch.setitem(Scale.apply.__globals__, "_d_dispatched", None)
    assert torch.equal(Scale.apply(x, x + 1), x + 1)


def test_a_sample_has_the_values_from_before_a_write_and_is_fresh_each_time():
    total = torch.ones(3)
    with declop.record() as calls:
        Accumulate.apply(total, torch.full((3,), 2.0))
    assert total.tolist() == [3, 3, 3]
    for _ in range(2):
        [sample] = calls.samples(Accumulate)
        assert sample.args[0].tolist() == [1, 1, 1]
        Accumulate.apply(*sample.args)


def test_strides_sharing_and_requires_grad_survive_a_file(tmp_path):
    fused, weight = torch.randn(1000, 4, 6), torch.randn(3, requires_grad=True)
    query, key = fused[900].split(3, dim=1)
    given = [(query, key), (query, query), (weight.expand(5, 3), weight * 2), (fused[:0, 0], fused[0, 0])]
    with declop.record() as calls:
        for args in given:
            Scale.apply(*args)
    samples = reloaded(calls, tmp_path).samples(Scale)
    assert calls.nbytes < 1000
    for args, sample in zip(given, samples, strict=True):
        for old, new in zip(args, sample.args):
            assert torch.equal(old, new) and (old.stride(), old.requires_grad) == (new.stride(), new.requires_grad)
    assert samples[0].args[1].data_ptr() - samples[0].args[0].data_ptr() == 12
    assert samples[1].args[0] is samples[1].args[1]


def test_structured_arguments_and_fields_survive_a_file(tmp_path):
    config, xs = Config(Mode.MEAN, (2, 3)), [torch.randn(2).bfloat16(), torch.eye(2).to_sparse()]
    with declop.record() as calls:
        Rich(config=config)(xs, dtype=torch.float64, gain=2j)
    [sample] = reloaded(calls, tmp_path).samples(Rich)
    assert sample.kwargs == {"dtype": torch.float64, "gain": 2j, "config": config} and sample.args[1] is None
    torch.testing.assert_close(sample.args[0], xs, rtol=0, atol=0)


def test_the_contents_of_a_workspace_are_not_copied(tmp_path):
    class Sum(Op):
        def forward(self, x: Tensor, workspace: Scratch[Tensor]) -> Tensor:
            return x.sum()

        def cpu(self, x, workspace):
            return workspace[0, : len(x)].copy_(x).sum()

    with declop.record(max_bytes=10_000) as calls:
        Sum()(torch.ones(3), torch.ones(1000, 100).t())
    x, workspace = reloaded(calls, tmp_path).samples(Sum)[0].args
    assert calls.nbytes == 12 and (workspace.shape, workspace.stride()) == ((100, 1000), (1, 100))
    assert Sum()(x, workspace) == 3


def test_a_converter_does_not_run_again_for_a_check():
    seen = set()

    class Percent(Op):
        share: float = attrs.field(converter=lambda value: value / 100)

        def forward(self, x: Tensor) -> Tensor:
            seen.add(self.share)
            return x * self.share

    with declop.record() as calls:
        Percent(share=50)(torch.ones(2))
    declop.testing.check(Percent, calls=calls, only="mutation")
    assert seen == {0.5}


def test_weights_that_many_kinds_read_are_stored_once_unless_they_change():
    weight = torch.ones(10_000)
    with declop.record() as calls:
        for factor in (1.0, 2.0, 3.0):
            Scale(factor=factor)(torch.ones(1), weight)
        assert calls.nbytes < 41_000
        Scale(factor=4.0)(torch.ones(1), weight.mul_(2))
    assert [sample.args[1][0].item() for sample in calls.samples(Scale)] == [1, 1, 1, 2]


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, Passing, lambda: torch.device("cpu")])
def test_a_call_is_seen_once_in_any_mode(context):
    weight = torch.nn.Parameter(torch.randn(3))
    with declop.record() as calls, context():
        Scale.apply(torch.ones(3), weight)
    [sample] = calls.samples(Scale)
    assert calls.counts == {"recorded::scale": 1} and sample.args[1].requires_grad
    assert torch.equal(sample.args[1], weight) and not sample.args[0].is_inference()


def test_a_call_is_recorded_as_its_kernel_gets_it():
    class Lowered(Op, autocast="lower"):
        def forward(self, x: Tensor) -> Tensor:
            return x * 2

        def vmap(self, dims, x):
            return self(x)

    with declop.record() as calls:
        with torch.autocast("cpu"):
            Lowered.apply(torch.ones(3))
        torch.vmap(Lowered.apply)(torch.ones(5, 2))
        torch.func.grad(lambda x: Lowered.apply(x).sum())(torch.ones(4))
        Lowered.apply(torch.ones(7, device="meta"))
        thread = threading.Thread(target=Lowered.apply, args=[torch.ones(6)])
        thread.start(), thread.join()
    found = [(sample.args[0].dtype, *sample.args[0].shape) for sample in calls.samples(Lowered)]
    assert found == [(torch.bfloat16, 3), (torch.float32, 5, 2), (torch.float32, 4), (torch.float32, 6)]
    assert sum(calls.counts.values()) == 4


def test_compiled_code_is_recorded_and_not_compiled_again():
    class Square(Op):
        def forward(self, x: Tensor, *, needs: Needs) -> Tensor:
            return x * x

        def backward(self, grad, x):
            return 2 * grad * x

    x, op = torch.randn(3, requires_grad=True), Square()
    compiled = torch.compile(lambda x: op(x + 1), backend="aot_eager", fullgraph=True)
    with declop.record() as first:
        compiled(x)
    with torch.compiler.set_stance("fail_on_recompile"):
        compiled(x)
        with declop.record() as second:
            compiled(x), compiled(x)
    for calls, count in ((first, 1), (second, 2)):
        [sample] = calls.samples(Square)
        assert sum(calls.counts.values()) == count
        assert torch.equal(sample.args[0], x + 1) and sample.args[0].requires_grad


def test_recording_changes_no_result_gradient_or_random_number(tmp_path):
    class Noisy(Op, random=True):
        def forward(self, x: Tensor, generator: torch.Generator | None = None) -> Tensor:
            return x * torch.rand(x.shape, generator=generator)

    def step():
        torch.manual_seed(0)
        x, own = torch.randn(4, requires_grad=True), torch.Generator().manual_seed(1)
        total = x * 1
        Accumulate.apply(total, Scale.apply(Noisy.apply(x), Noisy.apply(x, own)))
        return total, torch.autograd.grad(total.square().sum(), x), torch.rand(2), torch.rand(2, generator=own)

    expected = step()
    with declop.record() as calls:
        actual = step()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert list(calls.counts.values()) == [2, 1, 1]
    generator = reloaded(calls, tmp_path).samples(Noisy)[1].args[1]
    assert torch.equal(generator.get_state(), torch.Generator().manual_seed(1).get_state())


def test_the_memory_limit_warns_once_and_counts_what_it_leaves_out(tmp_path):
    one = torch.ones(1)
    with (
        pytest.warns(declop.DeclopWarning, match="limit of 50,000") as caught,
        declop.record(max_bytes=50_000) as calls,
    ):
        for size in (8000, 8001, 8002, 8000, 10):
            Scale.apply(torch.ones(size), one)
    assert len(caught) == 1 and caught[0].filename == __file__
    assert calls.nbytes <= 50_000 and (len(calls), calls.counts) == (2, {"recorded::scale": 3})
    assert reloaded(calls, tmp_path).missed == {"recorded::scale": 2} and "2 calls were left out" in str(calls)
    with pytest.raises(declop.ArgumentError, match="max_bytes must be a positive number"):
        declop.record(max_bytes="1GB")


def test_an_opaque_argument_is_kept_in_memory_but_not_saved(tmp_path):
    class Lookup(Op):
        def forward(self, table: Opaque[dict], x: Tensor) -> Tensor:
            return x * table["gain"]

    with declop.record() as calls:
        Lookup.apply({"gain": 2}, torch.ones(2))
    assert calls.samples(Lookup)[0].args[0] == {"gain": 2}
    with pytest.warns(declop.DeclopWarning, match="cannot hold an Opaque argument"):
        loaded = reloaded(calls, tmp_path)
    assert len(loaded) == 0 and sum(loaded.missed.values()) == 1


def test_calls_of_an_op_whose_parameters_have_changed_are_refused():
    class Shift(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x + 1

    with declop.record() as calls:
        Shift.apply(torch.ones(2))

    class Shift(Op):
        def forward(self, x: Tensor, by: int = 1) -> Tensor:
            return x + by

    with pytest.raises(declop.ArgumentError, match=r"recorded: \(Tensor x\)\n  now: +\(Tensor x, SymInt by\)"):
        calls.samples(Shift)


def test_a_device_that_is_not_there_is_an_error_unless_another_is_named():
    with declop.record() as calls:
        Scale.apply(torch.ones(2), torch.tensor(3.0))
    calls._calls[0].values[0]["device"] = "cuda:99"
    with pytest.raises(declop.ArgumentError, match="needs the device cuda:99"):
        calls.samples(Scale)
    assert calls.samples(Scale, device="cpu")[0].args[0].tolist() == [1, 1]


def test_a_file_that_is_damaged_newer_or_something_else_is_refused(tmp_path):
    path, x = tmp_path / "calls.pt", torch.arange(65, 97, dtype=torch.uint8)
    with declop.record() as calls:
        Scale.apply(x, x)
    calls.save(path)
    data, stored = path.read_bytes(), torch.load(path, weights_only=True)
    assert data.count(bytes(x.tolist())) == 1
    for damaged in (data[: len(data) // 2], data.replace(b"ABCDEFGH", b"ABCDEFGX"), b"", b'{"version": 1}'):
        path.write_bytes(damaged)
        with pytest.raises(declop.DeclopError, match=r"calls\.pt is damaged"):
            Calls.load(path)
    others = [(stored | {"version": 2}, "format version 2"), ({"weight": x}, "holds no recorded calls")]
    for other, message in [*others, (stored | {"blocks": [3]}, "is damaged"), (x, "holds no recorded calls")]:
        torch.save(other, path)
        with pytest.raises(declop.DeclopError, match=message):
            Calls.load(path)
