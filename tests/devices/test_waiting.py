"""After its first two calls, no kind of op makes the host wait. Inside a CUDA graph's capture, not even those do."""

import pytest
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from declop import MissingRuleError, Mut, Op

from ..gradients import uses
from .kinds import KINDS, plain
from .support import captured, compiled, ones, waits_of

FIRST_CALLS = 2
USES = [uses.inference_mode, uses.backward, uses.reentrant_checkpoint, uses.create_graph, uses.grad, uses.jvp]


def arguments(device):
    return torch.tensor([0.3, 0.7, 1.1], device=device), torch.tensor([0.9, -0.4, 1.3], device=device)


def test_waits_are_noticed(accelerator):
    x = ones(accelerator)
    x.register_hook(lambda grad: grad * grad[0].item())
    assert waits_of(accelerator, lambda: x.sum().backward())[0] == 1


def test_a_wait_ends_a_capture(sim):
    with pytest.raises(RuntimeError, match="capturing"):
        captured("sim", lambda: ones("sim").sum().item())


@pytest.mark.parametrize("kind", KINDS)
def test_no_wait_after_the_first_calls(accelerator, kind):
    x, w = arguments(accelerator)
    waits = {}
    for use in USES:
        f, steps = KINDS[kind](), 7 if use is uses.backward else 2  # some checks come back on the 4th and 8th call
        for _ in range(FIRST_CALLS):
            use(f, x, w)
        waits[use.__name__], found = waits_of(accelerator, lambda: [use(f, x, w) for _ in range(steps)])  # noqa: B023
        torch.testing.assert_close(found, steps * [use(plain, x, w)])
    assert waits == dict.fromkeys(waits, 0)


def test_no_wait_in_compiled_code(accelerator):
    functions = [define() for define in KINDS.values()]
    f = compiled(lambda x, w: sum([each(x, w) for each in functions]) / len(functions))
    x, w = arguments(accelerator)
    uses.backward(f, x, w)
    waits, found = waits_of(accelerator, lambda: [uses.backward(f, x, w) for _ in range(3)])
    torch.testing.assert_close(found, 3 * [uses.backward(plain, x, w)])
    assert waits == 0


@pytest.mark.parametrize("kind", KINDS)
def test_the_first_calls_can_be_captured(accelerator, kind):
    x, w = arguments(accelerator)
    for use in (uses.backward, uses.create_graph):
        f, expected = KINDS[kind](), use(plain, x, w)
        torch.testing.assert_close(captured(accelerator, lambda: use(f, x, w)), expected)  # noqa: B023


def tracking():
    class Track(Op):
        def forward(self, x: Tensor, total: Mut[Tensor]) -> Tensor:
            total.add_(x)
            return x * 2

        def backward(self, grad):
            return grad * 2, None

    def loss(x, weight):
        total = torch.zeros_like(x)
        return Track.apply(x, total).sum() + weight * total.sum()

    return loss


def test_a_mistake_on_the_first_call_is_a_python_error(device):
    loss = tracking()
    for _ in range(2):
        with pytest.raises(MissingRuleError, match="the new value of total has a gradient"):
            loss(ones(device), 1).backward()


def test_a_later_mistake_fails_on_the_device(sim):
    """The simulation runs an assertion at once. On a GPU, a failed one would end all the tests."""
    loss = tracking()
    loss(ones("sim"), 0).backward()
    before = sim.waits()
    with pytest.raises(MissingRuleError, match="the new value of total has a gradient"):
        loss(ones("sim"), 1).backward()
    assert sim.waits() == before


def test_the_message_of_an_assertion_fits_a_cuda_kernel(sim, monkeypatch):
    messages = []
    monkeypatch.setattr(torch, "_assert_async", lambda holds, message: messages.append(message))
    for _ in range(2):
        torch.ops.declop.missing_rule(torch.zeros(2, device="sim"), 200 * "\N{GREEK SMALL LETTER ALPHA}")
    assert len(messages) == 1 and len(messages[0].encode()) < 255 and "DECLOP_DEBUG=1" in messages[0]


def test_a_kernel_that_later_draws_otherwise_than_forward_is_noticed(sim):
    signs = [1]

    class Jitter(Op, random=True):
        def forward(self, x: Tensor) -> Tensor:
            return x * torch.rand_like(x)

        def sim(self, x):
            return signs[-1] * x * torch.rand_like(x)

    def step():
        checkpoint(Jitter.apply, ones("sim"), use_reentrant=True).sum().backward()

    step()
    signs.append(-1)
    with pytest.raises(MissingRuleError, match="cannot be replayed"):
        step()


def test_a_backend_that_cannot_assert_is_read(sim, monkeypatch):
    def missing(holds, message):
        raise NotImplementedError

    monkeypatch.setattr(torch, "_assert_async", missing)
    loss = tracking()
    loss(ones("sim"), 0).backward()
    with pytest.raises(MissingRuleError):
        loss(ones("sim"), 1).backward()


def test_no_wait_where_the_debug_mode_forbids_it(sim, monkeypatch):
    monkeypatch.setattr(sim, "get_sync_debug_mode", lambda: 2, raising=False)
    f, (x, w) = KINDS["kernel"](), arguments("sim")
    waits, found = waits_of("sim", lambda: uses.backward(f, x, w))
    torch.testing.assert_close(found, uses.backward(plain, x, w))
    assert waits == 0


def test_an_unknown_write_that_starts_later_is_kept_or_refused(sim, monkeypatch):
    class Accumulate(Op, mutates="unknown"):
        def forward(self, x: Tensor, total: Tensor, is_counted: bool) -> Tensor:
            (total if is_counted else total.data).add_(x.detach())
            return x * 2

        def backward(self, grad):
            return grad * 2, None

    def total_after(value, is_counted):
        total = torch.zeros(2, device="sim")
        Accumulate.apply(value * ones("sim"), total, is_counted)
        return total.tolist()

    assert [total_after(value, True) for value in (0, 0, 0, 3)] == 3 * [[0, 0]] + [[3, 3]]
    assertions = []
    monkeypatch.setattr(torch, "_assert_async", lambda holds, message: assertions.append((holds.item(), message)))
    for value in (0, 0, 3):
        total_after(value, False)
    (failure,) = [message for holds, message in assertions if not holds]
    assert failure.startswith("Accumulate has written to a tensor that its first call only read")
