"""The compilers' guards, passes and tracing modes. Nothing here loads a compiler."""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode

from . import C, T

FakeMode, FunctionalMode = FakeTensorMode, FunctionalTensorMode
TRACING_TENSORS = (FakeTensor, FunctionalTensor)


def _is_loaded_subclass(kind: type, module: str, name: str) -> bool:
    return issubclass(kind, getattr(sys.modules.get(module), name, ()))


def is_proxy_mode(kind: type) -> bool:
    return _is_loaded_subclass(kind, "torch.fx.experimental.proxy_tensor", "ProxyTorchDispatchMode")


def is_checkpoint_mode(kind: type) -> bool:
    return _is_loaded_subclass(kind, "torch.utils.checkpoint", "_CachingTorchDispatchMode")


def is_flop_mode(kind: type) -> bool:
    return _is_loaded_subclass(kind, "torch.utils.flop_counter", "_FlopCounterMode")


def op_name(value: object) -> str | None:
    """`namespace::name`, for an operator of `torch.ops` or one of its overloads."""
    if isinstance(value, T._ops.OpOverload):
        return str(value._schema.name)
    return str(value._qualified_op_name) if isinstance(value, T._ops.OpOverloadPacket) else None


def current_compile() -> object | None:
    """An object that stands for the graph that is being compiled on this thread."""
    context: object | None = T._guards.TracingContext.try_get()
    return context


class _Test:
    def __init__(self, holds: Callable[[], bool] | None = None) -> None:
        self.holds = holds

    def __call__(self, frame: object) -> bool:
        return self.holds is None or self.holds()

    def __reduce__(self) -> tuple[object, ...]:
        """A function that is compiled ahead of time has its guards pickled, and this one is about one process."""
        return _Test, ()


def DECLOP_OP(builder: Any, guard: Any, *, test: _Test, text: str) -> None:
    """Dynamo names a kind of guard after the function that builds it."""
    builder.guard_manager.root.add_lambda_guard(test, [text], None)


def recompile_unless(holds: Callable[[], bool], text: str) -> None:
    """Add a guard to the function that Dynamo is compiling."""
    source = sys.modules.get("torch._dynamo.source")
    if source is not None:
        guard = T._guards.Guard(source.GlobalStateSource(), functools.partial(DECLOP_OP, test=_Test(holds), text=text))
        T._guards.TracingContext.get().guards_context.dynamo_guards.add(guard)


def may_look_inside_ops() -> bool:
    """False while a program is exported or decomposed; true again when AOTInductor compiles it."""
    from torch._functorch import config

    return bool(config.decompose_custom_triton_ops)


def never_merge(overload: Any) -> None:
    """Common subexpression elimination goes by a list of random ops, and not by their tag."""
    from torch._functorch.compile_utils import rand_ops

    if overload.overloadpacket not in rand_ops:
        rand_ops.append(overload.overloadpacket)


@contextlib.contextmanager
def never_recomputed(proxy_mode: Any = None, *, in_checkpoint: bool) -> Iterator[None]:
    """Make the partitioner save what a block records: either inside a checkpoint, or outside, whatever the budget."""
    from torch.utils.checkpoint import CheckpointPolicy

    proxy_mode = proxy_mode or C._get_dispatch_mode(C._TorchDispatchModeKey.PROXY)
    nodes = proxy_mode.tracer.graph.nodes if proxy_mode else ()
    count = len(nodes)
    yield
    for node in itertools.islice(reversed(nodes), len(nodes) - count):
        if ("recompute" in node.meta) == in_checkpoint:
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE


@contextlib.contextmanager
def values_hidden(mode: Any, read: Iterable[Tensor], written: Sequence[Tensor]) -> Iterator[None]:
    """A tracer that knows the values of all arguments runs the real kernel, there and then. Keep them from it."""
    holders: list[Any] = list(read)
    if isinstance(mode, FakeTensorMode):
        for tensor in written:
            if (constant := getattr(tensor, "constant", None)) is not None:
                mode.fake_tensor_converter.invalidate_constant_aliases(constant)
    else:
        holders = [mode.tracer.tensor_tracker.get(tensor) for tensor in holders]
        for holder in filter(None, map(mode.tracer.tensor_tracker.get, written)):
            holder.constant = None
    known = [(holder, holder.constant) for holder in holders if getattr(holder, "constant", None) is not None]
    for holder, _ in known:
        holder.constant = None
    try:
        yield
    finally:
        for holder, constant in known:
            holder.constant = constant


def foreign_rules(qualname: str) -> list[object]:
    """The fake, and the rules for modes and subclasses, that `torch.library` holds for an op."""
    entry = T._library.simple_registry.singleton.find(qualname)
    return [entry.fake_impl.kernel and entry.fake_impl.kernel.func, *entry.torch_dispatch_rules._data.values()]


def has_modes() -> bool:
    return bool(C._len_torch_dispatch_stack())


def add_flops(mode: Any, overload: Any, count: int) -> None:
    for module in set(mode.counter.mod_tracker.parents):
        mode.counter.flop_counts[module][overload.overloadpacket] += count


def has_flop_formula(mode: Any, overload: Any) -> bool:
    return overload.overloadpacket in mode.counter.flop_registry


@contextlib.contextmanager
def counting_flops(like: Any) -> Iterator[Callable[[], int]]:
    """Count apart, with the formulas of another counter. Yields a function that gives the total so far."""
    counter = T.utils.flop_counter.FlopCounterMode(display=False)
    counter.flop_registry = like.counter.flop_registry
    with type(like)(counter):
        yield counter.get_total_flops


@contextlib.contextmanager
def apart_from_modes(tensors: Iterable[Tensor]) -> Iterator[Callable[[Tensor], Tensor]]:
    """Compute on fake tensors, unseen by the active modes. Yields the function that makes a stand-in for a tensor."""
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    fakes = (mode for tensor in tensors if (mode := T._subclasses.fake_tensor.maybe_get_fake_mode(tensor)))
    mode = next(fakes, None) or FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True, allow_non_fake_inputs=True)

    def to_fake(tensor: Tensor) -> Tensor:
        if tensor.layout is not torch.strided:
            return mode.from_tensor(tensor)
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)

    private = mode.shape_env.ignore_fresh_unbacked_symbols() if mode.shape_env else contextlib.nullcontext()
    with T.utils._python_dispatch._disable_current_modes(), mode, private:
        yield to_fake


def is_faking() -> bool:
    """Whether new tensors are fake ones."""
    return C._get_dispatch_mode(C._TorchDispatchModeKey.FAKE) is not None


def static_form(tensor: Tensor) -> tuple[Any, ...] | None:
    """All that there is to a fake tensor, if that is dense, with no symbolic size and no known value."""
    fake: Any = tensor
    if type(fake) is not FakeTensor or fake._has_symbolic_sizes_strides or fake.constant is not None:
        return None
    if fake.layout is not torch.strided or fake.is_nested or fake.is_quantized or fake.is_conj() or fake.is_neg():
        return None
    return fake.shape, fake.stride(), fake.dtype, fake.fake_device, fake.storage_offset(), fake.requires_grad
