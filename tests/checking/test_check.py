"""What `check` takes, what it tells, and what it leaves alone."""

import pickle
import random
import re

import numpy as np
import pytest
import torch
from torch import Tensor

import declop
from declop import Mut, Op
from declop.testing import CHECKS, CheckError, Sample, check

from . import sound, zoo

EAGER = ["compile", "export"]


def failure_of(*args, **kwargs):
    with pytest.raises(CheckError) as caught:
        check(*args, **kwargs)
    return caught.value


def test_a_failure_names_the_op_the_method_the_sample_and_the_worst_element():
    class Double(Op):
        def forward(self, x: Tensor) -> Tensor:
            return 2 * x

        def cpu(self, x):
            y = 2 * x
            y[1:, 2] += 0.5
            return y

        def samples(self, device):
            yield (torch.ones(1, 3, device=device),)
            yield (torch.ones(2, 3, device=device),)

    error = failure_of(Double, only="kernels")
    assert isinstance(error, AssertionError) and isinstance(error, declop.DeclopError)
    for text in ("Double.cpu", "test_check.py:", "1: Double()(x=float32[2, 3])", "0.5, at [1, 2]: 2.5 against 2"):
        assert text in str(error)
    with pytest.raises(CheckError) as again:
        eval(re.search(r"reproduce: +(.*)", str(error))[1], {"declop": declop, "Double": Double})
    assert str(again.value) == str(error) == str(pickle.loads(pickle.dumps(error)))


def test_separate_faults_are_all_listed():
    class Square(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x * x

        def cpu(self, x):
            return x * x.abs()

        def fake(self, x):
            return torch.empty_like(x, dtype=torch.int32)

        def backward(self, grad, x):
            return grad * x

    assert failure_of(Square, torch.randn(8)).failed == ["kernels", "fake", "backward"]


def test_what_cannot_run_here_is_skipped_and_never_passed():
    class Elsewhere(Op):
        def forward(self, x: Tensor) -> Tensor:
            raise NotImplementedError

        def xpu(self, x):
            return x

    report = check(Elsewhere, torch.ones(2))
    assert report.passed == [] and list(report.skipped) == list(CHECKS)
    report = check(sound.RMSNorm, torch.randn(2, 4), torch.randn(4), only="kernels")
    assert report.passed == ["kernels"] and report.skipped["kernels: cuda"] == "no sample is on cuda"
    assert report.skipped["vmap"] == "not asked for"


def test_a_refusal_is_reported_as_a_skip():
    report = check(sound.OnlyFloat32, only="layouts")
    assert report.skipped["layouts: cpu, bfloat16"] == "refused: float32 only"


def test_a_check_that_depends_on_a_failed_one_says_so():
    assert failure_of(zoo.FakeDtype).report.skipped["compile"] == "it fails the check fake"


def test_an_op_with_no_samples_is_an_error():
    class Bare(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x + 1

    class Barren(Bare):
        def samples(self, device):
            yield from ()

    for op in (Bare, Barren):
        error = failure_of(op)
        assert error.failed == ["samples"] and "there are no samples" in str(error)


@pytest.mark.parametrize(
    ("args", "text"),
    [
        ((torch.ones(2, 3),), "missing a required argument: 'weight'"),
        ((torch.ones(2, 3), "w"), "weight must be"),
        ((torch.ones(2, 3), torch.ones(4)), "no kernel takes the sample given"),
        ((torch.ones(3, device="meta"), torch.ones(3, device="meta")), "holds no values"),
    ],
)
def test_a_bad_sample_is_not_blamed_on_the_op(args, text):
    error = failure_of(sound.RMSNorm, *args)
    assert error.failed == ["samples"] and text in str(error)


def test_a_misspelt_check_is_refused():
    with pytest.raises(declop.ArgumentError, match="Did you mean backward"):
        check(sound.Floor, only="backwards")


def test_keywords_name_arguments_and_fields_and_win_over_options():
    seen = set()

    class Fill(Op):
        scale: float

        def forward(self, x: Tensor, *, atol: float) -> Tensor:
            seen.add((self.scale, atol))
            return x * self.scale + atol

        def samples(self, device):
            yield Sample(torch.ones(2), atol=self.scale)

    check(Fill, torch.ones(2), atol=3.0, scale=2.0, only="mutation")
    check(Fill, scale=4.0, only="mutation")
    check(Fill(scale=5.0), only="mutation")
    assert seen == {(2.0, 3.0), (4.0, 4.0), (5.0, 5.0)}
    assert "reads the field scale, which has no default" in str(failure_of(Fill))
    assert "Fill(scale=...)" in str(failure_of(Fill, torch.ones(2), atol=1.0))


def test_a_tolerance_admits_a_kernel_that_approximates():
    x = torch.randn(5, 12)
    assert "kernels" in check(zoo.ApproximateGelu, x, atol=1e-3, skip=EAGER).passed
    assert check(zoo.ApproximateGelu, Sample(x).within(atol=1e-3), only="kernels").passed == ["kernels"]
    assert failure_of(zoo.ApproximateGelu, x, atol=1e-5, only="kernels").failed == ["kernels"]


def test_tensors_and_generators_are_left_as_they_were():
    class Vandal(Op):
        def forward(self, x: Mut[Tensor], y: Tensor, generator: torch.Generator) -> Tensor:
            x.add_(random.random() + np.random.rand() + torch.rand(()) + torch.rand((), generator=generator))
            return y.mul_(2) + 1

    x, y, generator = torch.randn(4), torch.randn(4, requires_grad=True), torch.Generator()

    def state():
        tensors = [x, y, torch.get_rng_state(), generator.get_state()]
        versions = x._version, y._version, y.grad, x.requires_grad
        return [t.tolist() for t in tensors], versions, random.getstate(), np.random.get_state()[1:3].__repr__()

    before = state()
    assert failure_of(Vandal, x, y, generator).failed == ["mutation", "determinism"]
    check(sound.Dropout, y, skip=EAGER)
    assert state() == before


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_modes_of_the_caller_do_not_matter(mode):
    with mode():
        assert failure_of(zoo.MissingFactor, torch.randn(3), skip=EAGER).failed == ["backward"]


def test_a_sample_that_is_itself_transposed_is_kept_so():
    assert "kernels" in failure_of(zoo.AssumesContiguous, torch.randn(4, 6).t(), only="kernels").failed


def test_a_large_expanded_tensor_does_not_crash_a_kernel_that_takes_it_for_contiguous_float32():
    x = torch.randn(1, 8).expand(40_000, 8)
    assert failure_of(zoo.AssumesContiguous, x, only="kernels").failed == ["kernels"]
    assert failure_of(zoo.AssumesFloat32, x.contiguous().half(), only="mutation").failed == ["mutation"]


def test_export_fails_where_the_loaded_program_differs(monkeypatch):
    class Other(torch.nn.Module):
        def forward(self, *tensors):
            return [tensors[0].ceil(), torch.ones(())]

    x = torch.randn(3)
    other = torch.export.export(Other(), (x,))
    monkeypatch.setattr(torch.export, "load", lambda file: other)
    assert "Once it is saved and loaded, result differs" in str(failure_of(sound.Floor, x, only="export"))


def test_compile_runs_under_the_backend_given_and_compares_values():
    def wrong(graph, inputs):
        return lambda *args: [result + 1 for result in graph(*args)]

    error = failure_of(sound.Floor, only="compile", backend=wrong)
    assert error.failed == ["compile"] and "differs from what the eager call gives" in str(error)


def test_a_fake_that_pads_keeps_its_sizes_symbolic():
    class Pad(Op):
        def forward(self, x: Tensor) -> Tensor:
            return torch.nn.functional.pad(x, (2, 0))

        def fake(self, x):
            return torch.nn.functional.pad(x, (2, 0))

    assert check(Pad, torch.randn(4, 6), only="fake").passed == ["fake"]
