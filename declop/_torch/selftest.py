"""A quick test of all that the direct path assumes, for a torch that declop has not been tested with."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad

from . import functions, guards, keys, library, memory, tracing


def _guards_tell_tensors_apart() -> bool:
    plain = torch.ones(2, dtype=torch.complex64, device="cpu")
    guard = guards.tensor_guard([plain])
    others = [plain.conj(), plain.real, plain.to("meta"), plain.clone().requires_grad_(), torch.nn.Parameter(plain)]
    sees_sizes = not guards.tensor_guard([plain], with_sizes=True)(plain.repeat(2))
    return sees_sizes and guard(plain.repeat(2)) and not any(map(guard, [*others, None]))


def _guards_see_the_thread() -> bool:
    plain = torch.ones(2, device="cpu")
    guard, seen = guards.tensor_guard([plain]), []
    contexts: list[Any] = [torch.inference_mode(), torch.autocast("cpu")]
    for context in contexts:
        with context:
            seen.append(not guard(plain))
    return all(seen) and keys.plain_backend(keys.of_call([plain])) == "CPU"


def _guards_see_kernels_and_modes() -> bool:
    with torch.inference_mode():
        plain = torch.ones(2, device="cpu")
        guard = guards.thread_guard([plain])
        with keys.without("Conjugate"):
            sees_modes = not guard(plain)
        holds = guard(plain)
    with keys.below_autograd():
        return holds and sees_modes and not guard(plain)


def _watchers_show() -> bool:
    seen = True
    modes: list[Any] = [torch.overrides.BaseTorchFunctionMode(), tracing.DispatchMode(), FakeTensorMode()]
    for mode in modes:
        with mode:
            seen = seen and eval(guards.WATCHED_TEST, dict(guards.NAMES))
    if guards.is_watched():  # a profiler, or another thread's forward mode
        return bool(seen)
    with forward_ad.dual_level():
        return bool(seen) and guards.is_watched()


def _shared_memory_shows() -> bool:
    def is_alone(tensor: Tensor) -> bool:
        return bool(eval(memory.SOLE_OWNER_TEST.format("tensor"), {**memory.NAMES, "tensor": tensor}))

    base, borrowed = torch.ones(2, device="cpu"), torch.frombuffer(bytearray(4), dtype=torch.uint8)
    return is_alone(base) and not (is_alone(base[1:]) or is_alone(base.detach()) or is_alone(borrowed))


def _nodes_give_gradients() -> bool:
    leaf = torch.ones((), device="cpu", requires_grad=True)

    def forward(ctx: Any, x: Tensor) -> Tensor:
        exec(functions.SAVING.format("(x,)"), {"_d_ctx": ctx, "x": x})
        return x + torch.is_grad_enabled()

    apply = functions.bare("SelfTest", forward, lambda ctx, grad: grad * 3 * ctx.saved_tensors[0], lambda ctx: None)
    result = apply(leaf)
    return bool(result == 1 and torch.autograd.grad(result, leaf)[0] == 3)


def _registrations_show() -> bool:
    other = torch.library.Library("declop", "FRAGMENT")
    other.define("self_test(Tensor x) -> Tensor")
    other.impl("self_test", torch.clone, "CPU")
    return library.foreign_name("declop::self_test", "CPU") in library.FOREIGN


ASSUMPTIONS: dict[str, Callable[[], bool]] = {
    "guards do not tell tensors apart": _guards_tell_tensors_apart,
    "guards do not see the thread's keys": _guards_see_the_thread,
    "guards take the inside of a kernel for inference mode": _guards_see_kernels_and_modes,
    "modes do not show": _watchers_show,
    "shared memory does not show": _shared_memory_shows,
    "autograd nodes work differently": _nodes_give_gradients,
    "other registrations do not show": _registrations_show,
}


def failures() -> list[str]:
    found = []

    def run() -> None:
        for problem, holds in ASSUMPTIONS.items():
            try:
                if not holds():
                    found.append(problem)
            except Exception as error:
                found.append(f"{problem} ({error!r})")

    # The first call may come under any mode or transform. A new thread has none.
    thread = threading.Thread(target=run)
    thread.start()
    thread.join()
    return found
