"""Dynamo's guards, and the dispatch modes of the compilers and the FLOP counter. Nothing here loads a compiler."""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
import types
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode

from . import C, T, tracing

FakeMode, FunctionalMode = FakeTensorMode, FunctionalTensorMode
TRACING_TENSORS = (FakeTensor, FunctionalTensor)


def _is_loaded_subclass(kind: type, module: str, name: str) -> bool:
    return issubclass(kind, getattr(sys.modules.get(module), name, ()))


def is_functional(tensor: Tensor) -> bool:
    """Whether a compiler is tracing this tensor, and taking the writes out of the graph."""
    return isinstance(tensor, FunctionalTensor)


def is_parameter(tensor: Tensor) -> bool:
    """Whether this is a leaf that needs a gradient, or a view of one, so that autograd refuses a write to it."""
    if not tensor.requires_grad or tensor.is_leaf:
        return tensor.requires_grad
    if tensor._base is not None:
        return is_parameter(tensor._base)
    # A compiler gives each input a `grad_fn`, but the tensor inside is as the caller passed it.
    return isinstance(tensor, FunctionalTensor) and is_parameter(T._from_functional_tensor(tensor.elem))


def is_proxy_mode(kind: type) -> bool:
    return _is_loaded_subclass(kind, "torch.fx.experimental.proxy_tensor", "ProxyTorchDispatchMode")


def is_checkpoint_mode(kind: type) -> bool:
    return _is_loaded_subclass(kind, "torch.utils.checkpoint", "_CachingTorchDispatchMode")


def is_recomputation_mode(kind: type) -> bool:
    return _is_loaded_subclass(kind, "torch.utils.checkpoint", "_CachedTorchDispatchMode")


def is_flop_mode(kind: type) -> bool:
    return _is_loaded_subclass(kind, "torch.utils.flop_counter", "_FlopCounterMode")


def nodes_in(root: object) -> Iterator[torch.fx.Node]:
    """Those of a graph module and of its subgraphs."""
    for module in root.modules() if isinstance(root, torch.nn.Module) else ():
        yield from module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ()


def overloads_of(value: Any) -> list[Any]:
    """An overload itself, or all of a packet's. Empty for any other value."""
    if isinstance(value, T._ops.OpOverloadPacket):
        return [getattr(value, name) for name in value.overloads()]
    return [value] if isinstance(value, T._ops.OpOverload) else []


def describe_value(value: object) -> str:
    """What a graph knows of a value: numbers, and the metadata of tensors."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(describe_value, value))}]"
    if not isinstance(value, Tensor):
        return repr(value)
    if value.layout is not torch.strided or value.is_nested:
        return repr((value.dtype, value.device, value.layout))
    return repr((value.dtype, value.device, value.shape, value.stride(), value.storage_offset()))


class CompileGuard:
    """All that declop requires of one compiled graph. Dynamo calls it before each run, so it is a single guard."""

    def __init__(self) -> None:
        self.tests: dict[Hashable, Callable[[], bool]] = {}
        self.subjects: list[str] = []
        """What Dynamo's logs say when the guard fails."""
        self.code: types.CodeType | None = None
        self.is_expired = False

    def __call__(self, frame: object) -> bool:
        for test in self.tests.values():
            if not test():
                return False
        return not self.is_expired

    def __reduce__(self) -> tuple[object, ...]:
        """A function that is compiled ahead of time has its guards pickled, and this one is about one process."""
        return CompileGuard, ()

    def installed(self, subject: str) -> CompileGuard:
        source = sys.modules.get("torch._dynamo.source")
        if source is not None and not self.subjects:
            guard = T._guards.Guard(source.GlobalStateSource(), functools.partial(DECLOP_OP, test=self))
            T._guards.TracingContext.get().guards_context.dynamo_guards.add(guard)
        if subject not in self.subjects:
            self.subjects.append(subject)
        return self

    def expire(self) -> None:
        """Dynamo counts dead graphs towards a function's recompile limit, so they are dropped before they fill it."""
        self.is_expired = True
        frames = C._dynamo.eval_frame
        if self.code and 2 * len(frames._debug_get_cache_entry_list(self.code)) >= T._dynamo.config.recompile_limit:
            frames.reset_code(self.code)


def DECLOP_OP(builder: Any, guard: Any, *, test: CompileGuard) -> None:
    """Dynamo names a kind of guard after the function that builds it."""
    test.code = builder.f_code
    # What has changed during the compile is state that other code keeps, and Dynamo requires a new guard to hold.
    test.tests = {key: holds for key, holds in test.tests.items() if holds()}
    builder.guard_manager.root.add_lambda_guard(test, [f"unchanged: {'; '.join(test.subjects)}"], None)


_compiles: weakref.WeakKeyDictionary[Any, CompileGuard] = weakref.WeakKeyDictionary()


def current_compile() -> CompileGuard | None:
    """The guard of the graph that is being compiled on this thread, which also stands for that compile."""
    context = T._guards.TracingContext.try_get()
    return None if context is None else _compiles.setdefault(context.guards_context, CompileGuard())


def recompile_unless(holds: Callable[[], bool], subject: str, key: Hashable) -> None:
    """Of the tests with one key, the first is kept."""
    guard = current_compile()
    if guard is not None:
        guard.installed(subject).tests.setdefault(key, holds)


def reset_dynamo() -> None:
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()


def may_look_inside_ops() -> bool:
    """False while a program is exported or decomposed; true again when AOTInductor compiles it."""
    from torch._functorch import config

    return bool(config.decompose_custom_triton_ops)


def is_aot_inductor() -> bool:
    virtualized = sys.modules.get("torch._inductor.virtualized")
    return virtualized is not None and virtualized.V.aot_compilation is True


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
def apart_from_modes(tensors: Iterable[Tensor] = (), mode: Any = None) -> Iterator[Callable[[Tensor], Tensor]]:
    """Compute on fake tensors, unseen by the active modes. Yields the function that makes a stand-in for a tensor."""
    fakes = filter(None, map(T._subclasses.fake_tensor.maybe_get_fake_mode, tensors))
    mode = mode or next(fakes, None) or tracing.new_fake_mode()

    def to_fake(tensor: Tensor) -> Tensor:
        return tracing.empty_like(tensor) if tensor.layout is torch.strided else mode.from_tensor(tensor)

    private = mode.shape_env.ignore_fresh_unbacked_symbols() if mode.shape_env else contextlib.nullcontext()
    with T.utils._python_dispatch._disable_current_modes(), mode, private:
        yield to_fake


def static_metadata(tensor: Tensor) -> tuple[Any, ...] | None:
    """All that there is to a fake tensor, if that is dense, with no symbolic size and no known value."""
    fake: Any = tensor
    if type(fake) is not FakeTensor or fake._has_symbolic_sizes_strides or fake.constant is not None:
        return None
    if fake.layout is not torch.strided or fake.is_nested or fake.is_quantized or fake.is_conj() or fake.is_neg():
        return None
    return fake.shape, fake.stride(), fake.dtype, fake.fake_device, fake.storage_offset(), fake.requires_grad
