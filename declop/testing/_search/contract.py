"""Which inputs an op is meant for, as far as its `forward` and its annotations tell.

An input is valid if `forward` runs on it and gives finite numbers. That is enough only if `forward` would raise for an
invalid one, so it is watched once, to learn whether it works through pointers and which torch ops it calls.

Native code can crash on input that it was not written for. So a kernel that works through pointers gets no negative
index, empty dimension or further dimension, and no 0 in place of a count. If the reference itself works through
pointers, only the batch size varies.
"""

from __future__ import annotations

import collections
import contextlib
import sys
import types
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor

from ..._compare import named
from ..._compare.closeness import floating
from ..._compare.named import Outputs, Run
from ..._compare.tensors import is_dense, is_inexact
from ..._lower.signature import tensors_in
from ..._torch import checking, memory
from .._guard import MemoryGuard
from .._trial import Trial

_INDEXING = {"index", "index_select", "gather", "take", "embedding", "_embedding_bag", "_embedding_bag_forward_only"}
_INDEXING |= {"nll_loss_forward", "nll_loss2d_forward", "index_add", "index_fill", "index_reduce", "index_put"}
_INDEXING |= {"index_copy", "scatter", "scatter_add", "scatter_reduce", "put"}
_SIZED_BY_DATA = {"bincount", "repeat_interleave", "_local_scalar_dense", "nonzero"}
_ANY_TIE = {"topk", "median", "nanmedian", "kthvalue", "mode"}
_SAFE_MODULES = {"torch", "numpy", "scipy", "attr", "_multiarray_umath", *sys.stdlib_module_names} - {"_ctypes"}


class Observer(MemoryGuard):
    """Notes which torch ops other than views some code calls, and on which tensors."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: collections.Counter[str] = collections.Counter()
        self.read: set[object] = set()
        self.overwrites_at_indices = False
        """It stores values at indices, so that a repeated index has no defined result."""
        self.takes_any_tie = False
        """It calls an op such as `topk`, for which torch does not say which of equal elements is chosen."""
        self.is_exact = True
        """Every number on the way is a short binary fraction, so nothing has been rounded."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(func, types, args, kwargs)
        name, kwargs = checking.name_of(func).removeprefix("aten::").rstrip("_"), kwargs or {}
        given = [*args, *kwargs.values()]
        if not getattr(func, "is_view", False):
            self.counts[name] += 1
        self.read.update(memory.storage_identity(tensor) for tensor in tensors_in(given) if is_dense(tensor))
        stores = name in ("index_put", "put") and not any(value is True for value in given)
        stores |= name in ("index_copy", "scatter") and len(args) > 3 and isinstance(args[3], Tensor)
        self.overwrites_at_indices |= stores and "reduce" not in kwargs
        self.takes_any_tie |= name in _ANY_TIE or (name == "sort" and not kwargs.get("stable"))
        if self.is_exact and "empty" not in name:
            made = [t for t in tensors_in([result]) if is_dense(t) and t.is_floating_point() and t.itemsize > 1]
            made += [torch.tensor(value, device="cpu") for value in given if type(value) is float]
            self.is_exact = all(torch.equal(tensor, tensor.bfloat16().to(tensor.dtype)) for tensor in made)
        return result


@contextlib.contextmanager
def _native_calls() -> Iterator[list[str]]:
    """Collects the calls that could read or write out of bounds: `data_ptr`, and functions of extension modules."""
    found: list[str] = []

    def on_event(frame: types.FrameType, event: str, function: Any) -> None:
        if event == "c_call" and not frame.f_globals.get("__name__", "").startswith(("declop.", "torch.")):
            module = (getattr(function, "__module__", None) or "builtins").partition(".")[0]
            if function.__name__ == "data_ptr" or module not in _SAFE_MODULES:
                found.append(function.__name__)
        elif event == "call" and frame.f_globals.get("__name__", "").startswith(("triton.", "numba.", "ctypes")):
            found.append(frame.f_code.co_name)

    profiler = sys.getprofile()
    if profiler is not None and not callable(profiler):  # One that is written in C could not be put back.
        yield ["unknown"]
        return
    sys.setprofile(on_event)
    try:
        yield found
    finally:
        sys.setprofile(profiler)


def uses_pointers(trial: Trial, run: Run) -> bool:
    """Whether a run reaches memory other than through torch's and NumPy's operations, which check their bounds."""
    observer, inputs, own = Observer(), trial.copied(trial.inputs, aliased=False), trial.operator.qualname.split(".")[0]
    observer.is_exact = False
    with contextlib.suppress(Exception), _native_calls() as calls, observer:
        run(inputs)
    others = [name for name in observer.counts if "::" in name and not name.startswith(("prim", "declop", own))]
    return bool(calls or others)


def has_finite_values(outputs: Outputs, exempt: Collection[str] = ()) -> bool:
    tensors = [value for name, value in outputs.items() if name not in exempt and is_inexact(value) and is_dense(value)]
    return all(tensor.itemsize == 1 or tensor.isfinite().all() for tensor in tensors)


class Contract:
    """What one sample and the reference say about the op's valid inputs."""

    def __init__(self, trial: Trial) -> None:
        self.trial, reference = trial, trial.reference
        observer, inputs = Observer(), trial.copied(trial.inputs)
        try:
            with observer:
                self.outputs = trial.run_on(reference, inputs)
        except Exception:
            self.outputs = trial.runner(reference)(trial.inputs)
        self.called = set(observer.counts)
        self.loops = max(observer.counts.values(), default=0) >= 12
        """It may be a solver with a fixed number of steps, which need not converge far from the sample."""
        self.max_calls = 10_000 + 20 * observer.counts.total()
        """After so many calls of torch ops, a run on a derived input is given up."""
        self.checks_indices = not _INDEXING.isdisjoint(self.called)
        self.has_indices = self.checks_indices or not _SIZED_BY_DATA.isdisjoint(self.called)
        self.needs_distinct_indices = observer.overwrites_at_indices
        dense = {name: tensor for name, tensor in inputs.items() if is_dense(tensor) and tensor.numel()}
        unread = [name for name, tensor in dense.items() if memory.storage_identity(tensor) not in observer.read]
        self.unread = [*trial.scratch, *(unread if len(unread) < len(dense) else [])]
        """Arguments that only kernels use, such as a workspace. Nothing says how they must fit the others."""
        self.reads_all = not unread
        """False also if values leave torch through `tolist`, after which they may count the turns of a loop."""
        self.validates = reference.name == "forward" and not uses_pointers(
            trial, lambda at: trial.run_on(reference, at)
        )
        """Whether the reference can safely be asked about any input."""
        self._masked = [name for name, value in self.outputs.items() if not has_finite_values({name: value})]

    def expected(self, other: Trial, guard: MemoryGuard | None = None, finite: bool = True) -> Outputs | None:
        """What the reference gives for another input, or None if that is not valid."""
        try:
            if not (other.impls and other.reference == self.trial.reference and _fits_annotations(other)):
                return None
            if guard is None and self.loops and not self.trial.unguarded:
                guard = MemoryGuard(max_calls=self.max_calls)
            with guard or contextlib.nullcontext():
                outputs = other.run_on(other.reference, other.copied(other.inputs))
        except Exception:
            return None
        # An output that has infinities on the sample too is masked on purpose.
        has_nan = any(outputs[name].isnan().any() for name in self._masked if isinstance(outputs.get(name), Tensor))
        is_finite = has_finite_values(outputs, self._masked) and not has_nan
        return outputs if is_finite or not finite else None


def is_determined(trial: Trial) -> bool:
    """Whether ties and thresholds have one right answer here: the reference rounds nothing, and torch documents it."""
    observer, narrow = Observer(), [name for name in floating(trial.inputs) if trial.inputs[name].itemsize == 2]
    inputs = trial.copied(trial.inputs | {name: trial.inputs[name].float() for name in narrow})
    try:
        with observer:
            trial.run_on(trial.reference, inputs)
    except Exception:
        return False
    is_seen = trial.reference.name == "forward" and not observer.counts.keys() <= {"clone", "_to_copy"}
    return is_seen and observer.is_exact and not observer.takes_any_tie


def _fits_annotations(trial: Trial) -> bool:
    """jaxtyping's annotations fix ranks and sizes that `forward` need not check."""
    signature, jaxtyping = trial.signature, sys.modules.get("jaxtyping")
    annotated = [(index, slot.column.shape) for index, slot in enumerate(signature.slots) if slot.column.shape]
    if jaxtyping is None or not annotated:
        return True
    with jaxtyping.jaxtyped("context"):
        for index, annotation in annotated:
            tensors = named.arguments(signature, trial.flat, [index]).values()
            with contextlib.suppress(Exception):  # An expression may name what only declop knows, such as a field.
                if not all(isinstance(tensor, annotation) for tensor in tensors):
                    return False
    return True
