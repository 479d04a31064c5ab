"""Kernels and written gradients are right for other values than those of the sample."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator

from torch import Tensor

from ..._compare.closeness import floating
from ..._compare.named import Inputs, Outputs, Run
from ..._compare.tensors import is_dense, room_for
from .._report import Failed, Finding
from .._search.other_arguments import other_arguments
from .._search.other_values import other_values
from .._trial import Trial
from .._variants import contiguous, differs, mapped, shrunk
from . import check
from ._searching import obstacle, search
from ._support import written_gradients
from .determinism import can_compare

STALE = "it caches something under the address or the identity of a tensor, which stay the same when its values change"
_OFFSETS = itertools.count()


@check(rank=82)
def values(trial: Trial) -> Iterator[Finding]:
    yield from trial.findings(refilled)
    if skipped := obstacle(trial):
        yield skipped
        return
    yield from search(trial, lambda c: itertools.chain(other_values(c.sample), other_arguments(c.sample)), refilled)


def refilled(trial: Trial) -> Iterator[Failed]:
    """A buffer that is given new values gives what a new buffer with those values does."""
    impls = [impl for impl in trial.runnable() if can_compare(trial, impl) and not trial.definition.options.effects]
    runs: dict[str, Run] = {impl.name: functools.partial(trial.run_on, impl) for impl in impls}
    found = [failure for name, run in runs.items() if (failure := _when_refilled(trial, name, run))]
    yield from found
    for path, gradient in written_gradients(trial, impls) if not found else ():
        if failure := _when_refilled(trial, path.name, gradient.run):
            yield failure


def _when_refilled(trial: Trial, method: str, run: Run) -> Failed | None:
    first = contiguous(trial.inputs)
    second = shrunk(first, 0)
    if not differs(first, second):  # There are only whole numbers.
        second = mapped(first, lambda tensor: tensor.flip(-1) if tensor.dim() else tensor, floating(first) or None)
    # Every buffer stays alive, so that no address is used twice.
    buffers: list[Inputs] = []

    def in_new_buffers(inputs: Inputs) -> Outputs:
        buffers.append(mapped(trial.copied(inputs), _at_new_address))
        return run(buffers[-1])

    with contextlib.suppress(Exception):
        in_new_buffers(first)
        reused = buffers[0]
        for name in filter(lambda name: is_dense(reused[name]), reused):
            reused[name].copy_(second[name])
        actual = run(reused)
        fresh = trial.against("a new buffer with the same values", in_new_buffers, second)
        is_repeatable = fresh.difference(in_new_buffers(second), closely=True) is None
        if is_repeatable and (difference := fresh.difference(actual)):
            return Failed(method, f"When the same buffers are filled with other values, {difference.text}", STALE)
    return None


def _at_new_address(tensor: Tensor) -> Tensor:
    """A copy in the middle of a large block, where no tensor that the kernel has seen is likely to have been."""
    start = 64 * (1021 + next(_OFFSETS) % 1024) // tensor.itemsize
    block = tensor.new_zeros(start + room_for(tensor) // tensor.itemsize)
    return block[start : start + tensor.numel()].view(tensor.shape).copy_(tensor)
