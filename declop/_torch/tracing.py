"""Questions about the tracers that are active, and helpers for code that runs on fake tensors and symbolic sizes."""

from __future__ import annotations

import contextlib
import ctypes
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode, is_fake
from torch.utils._python_dispatch import TorchDispatchMode

from . import VERSION, C, T, keys, transforms

_F = TypeVar("_F", bound=Callable[..., Any])

DispatchMode = TorchDispatchMode
dispatch_modes: Callable[[], list[Any]] = T.utils._python_dispatch._get_current_dispatch_mode_stack
_FAKE = C._TorchDispatchModeKey.FAKE

TRACES_METACLASSES = VERSION >= (2, 13)
"""Whether Dynamo finds an attribute of a class on its metaclass."""

_frames = C._dynamo.eval_frame
_SKIP_ALL = _frames._FrameExecStrategy(_frames._FrameAction.SKIP, _frames._FrameAction.SKIP)
_SKIP_CALLEES = _frames._FrameExecStrategy(_frames._FrameAction.DEFAULT, _frames._FrameAction.SKIP)


def skip_dynamo(function: _F) -> _F:
    """Keep Dynamo from compiling this function, or what it calls, when it runs after a graph break."""
    _frames.set_code_exec_strategy(function.__code__, _SKIP_ALL)
    return function


def skip_dynamo_in_callees(function: _F) -> _F:
    """Dynamo may trace this function. Where it runs as plain Python instead, so does all that it calls."""
    _frames.set_code_exec_strategy(function.__code__, _SKIP_CALLEES)
    return function


def assume_constant_result(function: _F) -> _F:
    """Dynamo calls this function once, as it traces, and takes the result for a constant."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def is_recording() -> bool:
    """Whether a tracer may be writing this call into a graph."""
    dynamo: Any = sys.modules.get("torch._dynamo.utils")
    return bool(
        torch.compiler.is_compiling()
        or (dynamo and dynamo.get_current_node())  # torch 2.11 sets the flag above only for export
        or records_ops()
        or T._ops._get_dispatch_mode_pre_dispatch(C._TorchDispatchModeKey.PROXY)
        or C._get_tracing_state()
        or T.fx._symbolic_trace.is_fx_symbolic_tracing()
    )


def records_ops() -> bool:
    """Whether the ATen ops that run now go into a graph. Those that a fake runs do not."""
    return C._get_dispatch_mode(C._TorchDispatchModeKey.PROXY) is not None


def is_exporting() -> bool:
    return torch.compiler.is_exporting()


PROGRAM_LOADER = "torch._export.serde.serialize"
"""The module that reads exported programs and AOTInductor packages."""


def may_have_loaded_programs() -> bool:
    return PROGRAM_LOADER in sys.modules


def wait_for_collective(tensor: Tensor) -> Tensor:
    """The plain result of a functional collective. Any other tensor stays as it is, as does one with a history."""
    pending: Any = tensor
    return pending.wait() if type(tensor).__name__ == "AsyncCollectiveTensor" and not tensor.requires_grad else tensor


def refuses_subclasses(mode: type) -> bool:
    """The mode under which compiled code runs for the first time gives up on any tensor of a subclass."""
    return mode.__name__ == "_AnalyzeCustomOpInputOutputMode"


def _in_a_tuple(overload: Any, /, *args: object, **kwargs: object) -> tuple[Any]:
    return (overload(*args, **kwargs),)


@assume_constant_result
def _allow_in_a_tuple() -> None:
    torch.compiler.allow_in_graph(_in_a_tuple)


def call_for_number(overload: Any, /, *args: object, **kwargs: object) -> Any:
    """Call an op that returns one number. Dynamo takes a number from an op only as an item of a tuple."""
    if not torch.compiler.is_dynamo_compiling():
        return overload(*args, **kwargs)
    _allow_in_a_tuple()
    return _in_a_tuple(overload, *args, **kwargs)[0]


def call_with_subclasses(overload: Any, /, *args: object, **kwargs: object) -> Any:
    """Call an op past its arguments' `__torch_function__`, which would turn itself off for the kernel."""
    if torch.compiler.is_dynamo_compiling() or is_recording():
        return overload(*args, **kwargs)
    return C._dispatch_call_boxed(overload._handle, *args, **kwargs)


def has_no_data(tensors: Iterable[Tensor]) -> bool:
    """Whether any of these is a fake or meta tensor, under whatever wrappers."""
    for tensor in map(transforms.innermost, tensors):
        if tensor.is_meta or (type(tensor) is not Tensor and is_fake(tensor)):
            return True
    return False


def is_faking(tensors: Iterable[Tensor] = ()) -> bool:
    """Whether new tensors are fake ones, or any of these has no data."""
    return C._get_dispatch_mode(_FAKE) is not None or (bool(tensors) and has_no_data(tensors))


def new_fake_mode() -> FakeTensorMode:
    """It allows sizes that depend on data, and gives each symbolic size a symbol of its own."""
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    return FakeTensorMode(shape_env=ShapeEnv(duck_shape=False), static_shapes=True, allow_non_fake_inputs=True)


def empty_like(tensor: Tensor, device: torch.device | str | None = None) -> Tensor:
    """A plain tensor with the same sizes and strides. It is fake if new tensors are."""
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device or tensor.device)


def _fake_context() -> Any:
    try:
        return T._library.fake_impl.global_ctx_getter()
    except RuntimeError:  # inside the Meta kernel of another op
        return None


def dynamic_size(low: int, high: int | None) -> int | None:
    """A new size that depends on data, or None where no tracer could represent one."""
    context = _fake_context()
    return None if context is None else context.new_dynamic_size(min=low, max=high)


def bounded(size: Any, low: Any, high: Any) -> Any:
    """Tell the tracer that a size which depends on data lies between two others."""
    for condition in (size >= low, high is None or size <= high):
        T._check(condition)
    return size


def hint(size: int | torch.SymInt | torch.SymFloat | torch.SymBool) -> int | None:
    """The value that a size had when it was traced. Asking adds no guard."""
    return size if isinstance(size, int) else size.node.hint


def sizes_of(tensor: Tensor) -> list[int]:
    """As numbers, even under `torch.jit.trace`, which would give tensors."""
    state = None if torch.compiler.is_dynamo_compiling() else C._get_tracing_state()
    if state is None:
        return list(tensor.shape)
    C._set_tracing_state(None)
    try:
        return list(tensor.shape)
    finally:
        C._set_tracing_state(state)


def surely(condition: Any) -> bool:
    """Whether this holds for all sizes. Asking adds no guard."""
    if isinstance(condition, bool):
        return condition
    return bool(T.fx.experimental.symbolic_shapes.statically_known_true(condition))


def forbid_pointer(tensor: Tensor) -> None:
    """Make `data_ptr()` raise, even from C++, where it would give a null pointer."""
    if tensor.layout is torch.strided and not tensor.is_nested:
        C._set_throw_on_mutable_data_ptr(tensor)


def is_data_dependent(error: BaseException) -> bool:
    """Whether code branched on the data of a fake tensor, and Dynamo could not get round that by a graph break."""
    name = type(error).__name__
    breaks = name == "DataDependentOutputException" and torch.compiler.is_compiling()
    return name in ("GuardOnDataDependentSymNode", "DataDependentOutputException") and not breaks


@contextlib.contextmanager
def real_tensors() -> Iterator[None]:
    """Compute with real tensors, unseen by any tracer or transform."""
    with C._DisableTorchDispatch(), transforms.suspended(), C.DisableTorchFunction(), keys.without("PreDispatch"):
        yield


class unseen:
    """Hide a block from modes and subclasses. Unlike `real_tensors`, this is quick enough for every call."""

    __slots__ = ("dispatch", "function")

    def __enter__(self) -> None:
        self.dispatch, self.function = C._DisableTorchDispatch(), C.DisableTorchFunction()
        self.dispatch.__enter__()
        self.function.__enter__()

    def __exit__(self, *error: object) -> None:
        self.function.__exit__(*error)
        self.dispatch.__exit__(*error)


def unrecorded() -> contextlib.AbstractContextManager[object]:
    """Keep the ops of a block out of the graph that is being traced. Nothing in that graph may use their results."""
    block: contextlib.AbstractContextManager[object] = T.fx.experimental.proxy_tensor.disable_proxy_modes_tracing()
    return block


def version_of(tensor: Tensor) -> int:
    """A write to a batched tensor is counted only by the tensor inside it."""
    return sum(layer._version for layer in transforms.layers(tensor) if not layer.is_inference())


@contextlib.contextmanager
def meta_tensors() -> Iterator[None]:
    """Compute with meta tensors in place of fake ones. Their sizes may be symbolic too, and they can be subclassed."""
    modes = T.utils._python_dispatch._disable_current_modes()
    with modes, C._EnablePythonDispatcher(), C._EnableTorchFunction(), torch.device("meta"):
        yield


@contextlib.contextmanager
def function_modes_enabled() -> Iterator[None]:
    """Let `__torch_function__` modes act, as the dispatcher may have turned them off."""
    before = C._get_torch_function_state()
    if before == C._TorchFunctionState.ALL_DISABLED:
        C._set_torch_function_state(C._TorchFunctionState.SUBCLASSES_DISABLED)
    try:
        yield
    finally:
        C._set_torch_function_state(before)


def overrides_dispatch(kind: type) -> bool:
    """Whether a Tensor subclass has a `__torch_dispatch__` of its own."""
    return isinstance(getattr(kind, "__torch_dispatch__", None), types.MethodType | types.FunctionType)


def is_wrapper(tensor: object) -> bool:
    """Whether this is a subclass that tracers can take apart into inner tensors."""
    return bool(T.utils._python_dispatch.is_traceable_wrapper_subclass(tensor))


def inner_tensors(wrapper: Any) -> list[Tensor]:
    return [getattr(wrapper, name) for name in wrapper.__tensor_flatten__()[0]]


def map_inner(function: Callable[[Tensor], Tensor], wrapper: Tensor) -> Tensor:
    mapped: Tensor = T.utils._python_dispatch.transform_subclass(wrapper, lambda _, inner: function(inner))
    return mapped


def schema_arguments(overload: Any, args: Iterable[object], kwargs: dict[str, object]) -> dict[str, object]:
    """The arguments of a call to any operator, by name, with the defaults filled in."""
    arguments = overload._schema.arguments
    defaults = {argument.name: argument.default_value for argument in arguments}
    return defaults | dict(zip(defaults, args)) | kwargs


def _symbols(values: Iterable[object]) -> set[object]:
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    return set(free_unbacked_symbols([value for value in values if isinstance(value, Tensor | torch.SymInt)]))


@contextlib.contextmanager
def private_sizes(inputs: Iterable[object]) -> Iterator[Callable[[Any], Any]]:
    """Keep the data-dependent sizes that a block makes out of the graph, where nothing would compute them.

    Yields a function to call afterwards, which gives a size that the graph may hold in place of one that the block
    made: the same one for equal expressions.
    """
    context = _fake_context()
    shapes = context and context._shape_env
    if shapes is None:
        yield lambda size: size
        return
    made: dict[object, Any] = {}

    def public(size: Any) -> Any:
        if not isinstance(size, torch.SymInt) or hint(size) is not None or _symbols([size]) <= _symbols(inputs):
            return size
        if size.node.expr not in made:
            made[size.node.expr] = shapes.create_unbacked_symint()
            if shapes.bound_sympy(size.node.expr).lower >= 0:
                T.fx.experimental.symbolic_shapes._constrain_range_for_size(made[size.node.expr])
        return made[size.node.expr]

    with shapes.ignore_fresh_unbacked_symbols():
        yield public


def as_bytes(tensor: Tensor) -> bytes:
    """The memory of a contiguous CPU tensor."""
    return ctypes.string_at(tensor.data_ptr(), tensor.nbytes)
