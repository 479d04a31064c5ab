"""Every change that declop makes to torch's own functions, tables and objects.

These are what a new release of torch is most likely to break, so they are kept together. Each is marked `@_patch` with
the versions that need it, and its docstring gives the reason. docs/patches.md lists them for users.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.machinery
import importlib.util
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn, TypeAlias, TypeVar

import torch
from torch import Tensor
from torch._library.simple_registry import singleton

from . import VERSION, C, T, tracing, triton

_F = TypeVar("_F", bound=Callable[..., Any])
Undo: TypeAlias = Callable[[], object]

PATCHES: dict[str, str] = {}
"""The name of each patch, and the versions of torch that need it."""


def _patch(versions: str = "all") -> Callable[[_F], _F]:
    def listed(function: _F) -> _F:
        PATCHES[function.__name__] = versions
        return function

    return listed


def _set_attributes(owner: object, **values: object) -> Undo:
    own = vars(owner)
    before = {name: own[name] for name in values if name in own}
    own.update(values)
    return lambda: ([own.pop(name, None) for name in values], own.update(before))


# The objects in `torch.ops`.

_finders: list[Any] = []
"""Empty until `await_cache_import` has installed its finder, after which `extend_cache_keys` need not lock."""
_retired: dict[str, Any] = {}
_placeholders: dict[str, Any] = {}


def is_defined(qualname: str) -> bool:
    """Whether the dispatcher has a schema of this name, other than a placeholder from `_has_overloads`."""
    name, _, overload = qualname.partition(".")
    try:
        if not C._dispatch_has_kernel(qualname.rstrip(".")):  # It knows the name or not, and that spares an exception.
            return False
        C._dispatch_find_schema_or_throw(name, overload)
    except RuntimeError:
        return False
    return qualname not in _placeholders


def find(qualname: str) -> Any:
    """The `OpOverload` of a name. One that `retire_overload` has put aside becomes the new op here."""
    namespace, _, rest = qualname.partition("::")
    name, _, variant = rest.partition(".")
    packet = getattr(getattr(torch.ops, namespace), name)
    found = getattr(packet, variant or "default")
    old = _retired.pop(qualname, None)
    if old is None:
        return found
    old.__class__ = type(found)
    vars(old).clear()
    old.__init__(packet, vars(found).get("_cpp_dispatch_handle", found._op), found._op_dk, found._schema, found._tags)
    setattr(packet, variant or "default", old)
    return old


@_patch()
def announce_overload(qualname: str, define: Callable[[], object]) -> None:
    """Run `define`, and update what `torch.library.Library.define` would, since declop uses the library beneath it."""
    if qualname in _placeholders:
        _placeholders.pop(qualname).reset()
    define()
    T.library._defs.add(qualname)
    _refresh_packet(qualname)


@_patch()
def intercept_calls(overload: Any, function: Callable[..., Any], *first: object) -> None:
    """Replace `_op`, so that a call of `torch.ops.namespace.name` can skip the dispatcher as a call of the class does.

    `function` gets `first`, the original `_op`, and the arguments. Do this before anything has hashed the overload.
    A packet loses the replacement when it gets another overload.
    """
    packet = overload._overloadpacket
    for owner in [overload, packet] if len(packet._overload_names) == 1 else [overload]:
        front = functools.partial(function, *first, owner._op)
        vars(front).update(__module__=packet.__module__, __name__=owner._op.__name__, __doc__=owner._op.__doc__)
        if owner is packet:
            set_script_builtin(packet, front)
        owner._op = front


@_patch()
def set_script_builtin(packet: Any, function: object = None) -> None:
    """TorchScript lists each packet's `_op` by its address and never removes one, though an address can be reused."""
    builtins = sys.modules.get("torch.jit._builtins")
    table = builtins._get_builtin_table() if builtins else {}
    table.pop(id(packet._op), None)
    if function is not None:
        table[id(function)] = packet._qualified_op_name


@_patch()
def clear_dispatch_cache(overload: Any) -> None:
    """Tracers dispatch in Python, and would go on using the kernels that each key led to before a change."""
    overload._dispatch_cache.clear()


@_patch()
def retire_overload(overload: Any) -> None:
    """Take an op out of `torch.ops`, once its schema has left the dispatcher.

    For each name, the dispatcher keeps a borrowed pointer to the first `OpOverload` that it showed to Python, and
    passes that one to every dispatch mode ever after. So that object is never freed. It refuses calls while the name
    is free, and becomes the new op once there is one.
    """
    qualname, packet = overload._name, overload._overloadpacket
    stem, _, variant = qualname.partition(".")
    namespace, _, name = stem.partition("::")
    T.library._defs.discard(qualname)
    T._ops.cached_ops.discard(overload)
    clear_dispatch_cache(overload)
    vars(overload).pop("_handle", None)
    overload._pyobj_dispatcher = None
    overload._op = overload._op_dk = _UnregisteredFunction(qualname, overload._op)
    overload.__class__ = _RetiredOverload
    _retired[qualname] = overload
    if _has_overloads(qualname):
        _refresh_packet(qualname)
    else:
        _drop(packet, variant or "default")
        set_script_builtin(packet)
        packet._op = _UnregisteredFunction(stem, packet._op)
        _drop(getattr(torch.ops, namespace), name)
    schemas = sys.modules.get("torch.fx.operator_schemas")
    if schemas is not None:
        schemas._SCHEMA_TO_SIGNATURE_CACHE.pop((stem, variant), None)


class _UnregisteredFunction:
    """Takes the place of `_op`. It keeps that function's hash, which is also the hash of its owner."""

    def __init__(self, qualname: str, function: object) -> None:
        self.qualname, self.hash = qualname, hash(function)

    def __hash__(self) -> int:
        return self.hash

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise RuntimeError(f"The op {self.qualname} was unregistered. Define it, and look it up again.")


class _RetiredOverload(T._ops.OpOverload):  # type: ignore[misc]
    """It notices when somebody else defines the name, as with `torch.library`."""

    def _revive(self) -> bool:
        return is_defined(self._name) and find(self._name) is self

    @property
    def _schema(self) -> object:
        self._revive()
        return vars(self)["_schema"]

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        return (self if self._revive() else self._op)(*args, **kwargs)

    def redispatch(self, /, *args: object, **kwargs: object) -> Any:
        return (self.redispatch if self._revive() else self._op)(*args, **kwargs)


def _refresh_packet(qualname: str) -> None:
    """A packet knows only the overloads that there were when it was made."""
    stem, _, variant = qualname.partition(".")
    namespace, _, name = stem.partition("::")
    packet = vars(getattr(torch.ops, namespace)).get(name)
    if packet is not None:
        _drop(packet, variant or "default")
        set_script_builtin(packet)
        T._ops._refresh_packet(packet)


def _has_overloads(qualname: str) -> bool:
    """TorchScript's registry cannot forget the second of two overloads with equal arguments.

    Its entry breaks every later look-up unless the name has a schema, so that name gets one which no call fits.
    """
    stem, _, variant = qualname.partition(".")
    try:
        return bool(C._jit_get_schemas_for_operator(stem))
    except RuntimeError:
        namespace, _, name = qualname.partition("::")
        library = _placeholders[qualname] = C._dispatch_library("FRAGMENT", namespace, "", "declop", 0)
        library.define(f"{name}(*, Stream unregistered_{variant}) -> ()", "", ())
        return True


def _drop(owner: Any, name: str) -> None:
    vars(owner).pop(name, None)
    with contextlib.suppress(ValueError):
        owner._dir.remove(name)


@_patch()
def add_tags(overload: Any, tags: Iterable[torch.Tag]) -> Undo:
    """The dispatcher fixes the tags of an existing op, but compilers read them from the `OpOverload`."""
    merged = list(dict.fromkeys([*overload._tags, *tags]))
    return _set_attributes(overload, _tags=merged, _nondeterministic_seeded=torch.Tag.nondeterministic_seeded in merged)


# What `torch.library` holds in Python for each op.


@_patch()
def allow_fake_override(qualname: str) -> Undo:
    """Every declop op has a fake, so `torch.library.register_fake` would always refuse to register another."""
    holder = singleton.find(qualname).fake_impl
    register = holder.register
    return _set_attributes(holder, register=lambda *args, **kw: register(*args, **{**kw, "allow_override": True}))


@_patch()
def find_torch_dispatch_rules(qualname: str, find_rule: Callable[[type], object], first: bool) -> Undo:
    """`register_torch_dispatch` takes one exact class, but an op needs rules for classes that are not loaded yet."""
    holder = singleton.find(qualname).torch_dispatch_rules
    unpatched = type(holder)(qualname)  # Its `register` refuses a class for which `find` gives a rule.
    unpatched._data = rules = holder._data

    def find(kind: type) -> object:
        return find_rule(kind) or rules.get(kind) if first else rules.get(kind) or find_rule(kind)

    return _set_attributes(holder, find=find, register=unpatched.register)


@_patch()
@functools.cache
def follow_dual_levels(on_exit: Callable[[], None]) -> None:
    """Forward mode has no hook for writes, so those that a `View` result has missed can be found only when it ends."""
    plain = T.autograd.forward_ad.exit_dual_level

    @functools.wraps(plain)
    def exit_dual_level(*args: object, **kwargs: object) -> None:
        if sys._getframe(1).f_globals.get("__name__", "").startswith("torch._dynamo."):
            on_exit()  # After an error Dynamo exits the level again, so it must still be open.
        plain(*args, **kwargs)
        on_exit()

    T.autograd.forward_ad.exit_dual_level = exit_dual_level


@_patch()
@functools.cache
def launch_triton_directly() -> None:
    """In an op's method, on real tensors, `wrap_triton` gives the bare kernel, as it does in `triton_op`.

    Otherwise each eager launch would go through a higher-order op, which is slow, and keeps its arguments for good.
    """
    plain = T._library.triton.is_wrap_triton_enabled

    @tracing.skip_dynamo
    def is_wrap_triton_enabled() -> bool:
        caller = sys._getframe(1)
        # A `triton_op` inside the method saves this answer, and makes it the thread's own setting afterwards.
        is_saved = caller.f_code.co_name == "set_wrap_triton_enabled"
        return bool(plain()) and (is_saved or not triton.is_in_eager_method(caller))

    T._library.triton.is_wrap_triton_enabled = is_wrap_triton_enabled


# Tracers and compilers.


@_patch()
def set_code(function: types.FunctionType, code: types.CodeType) -> None:
    """Give a function other code. Dynamo caches the parameters of a function for good, so that entry is dropped."""
    function.__code__ = code
    getattr(sys.modules.get("torch._dynamo.variables.functions"), "_spec_cache", {}).pop(function, None)


@_patch("before 2.16")
def allow_aliased_subgraph_inputs(kind: type) -> None:
    """Dynamo refuses a function that closes over a view of its operand. That is harmless, since neither is written."""
    variable = T._dynamo.variables.higher_order_ops.BaseHOPVariable
    if variable.supports_aliasing is False:
        variable.supports_aliasing = property(lambda own: isinstance(own.value, kind))


@_patch()
def keep_in_graphs(overload: Any) -> None:
    """List an op among torch.fx's side effects, so that a call whose results were all known while tracing is kept."""
    T.fx.node.has_side_effect(overload)


@_patch()
def never_merge(overload: Any) -> None:
    """Common subexpression elimination goes by a list of random ops, and not by their tag."""
    from torch._functorch.compile_utils import rand_ops

    if overload.overloadpacket not in rand_ops:
        rand_ops.append(overload.overloadpacket)


@_patch()
@contextlib.contextmanager
def hide_constants(mode: Any, read: Iterable[Tensor], written: Sequence[Tensor]) -> Iterator[None]:
    """A tracer that knows the values of all arguments runs the real kernel, with its effects, at compile time."""
    holders: list[Any] = list(read)
    if isinstance(mode, T._subclasses.FakeTensorMode):
        for tensor in written:
            if (constant := getattr(tensor, "constant", None)) is not None:
                mode.fake_tensor_converter.invalidate_constant_aliases(constant)
    else:
        holders = [mode.tracer.tensor_tracker.get(tensor) for tensor in holders]
        for holder in filter(None, map(mode.tracer.tensor_tracker.get, written)):
            holder.constant = None
    with contextlib.ExitStack() as stack:
        for holder in holders:
            if getattr(holder, "constant", None) is not None:
                stack.callback(setattr, holder, "constant", holder.constant)
                holder.constant = None
        yield


@_patch()
@contextlib.contextmanager
def refuse_guards(shapes: Any, error: type[Exception]) -> Iterator[None]:
    """An exported program checks no guard that is added later, so a `Fuser` must not trace a branch on its sizes."""

    def refuse(expression: object, value: object) -> None:
        if not shapes._suppress_guards_tls():
            raise error(f"it branches on {expression}, which may change with the sizes of the program's inputs")

    undo = _set_attributes(shapes, _check_frozen=refuse)
    try:
        yield
    finally:
        undo()


@_patch()
def forget_unbacked_ints(result: object) -> None:
    """A node must bind each unbacked symbol that its fake makes, but `item()` calls give these ones to the graph."""
    for value in result if isinstance(result, tuple) else [result]:
        if isinstance(value, torch.SymInt) and value.node.hint is None:
            pending = value.node.shape_env.pending_fresh_unbacked_symbols
            pending[:] = [symbol for symbol in pending if symbol != value.node.expr]


@_patch()
@functools.cache
def hash_symints(is_allowed: Callable[[types.FrameType], bool]) -> None:
    """A `SymInt` has no hash, so a method could not look up a table by size. There, hashing one specializes it."""
    plain = torch.SymInt.__hash__

    def __hash__(size: torch.SymInt) -> int:
        return hash(int(size)) if not size.node.is_nested_int() and is_allowed(sys._getframe(1)) else plain(size)

    T.SymInt.__hash__ = __hash__


@_patch()
@functools.cache
def find_out_variants(find_own: Callable[[Any], Any]) -> None:
    """Let Inductor ask declop first for an op's variant with `Tag.out`, on a torch that has that tag.

    Inductor would take any such overload of the op's own name. But it cannot call one from a C++ wrapper, and for some
    signatures it passes the arguments in the wrong order, so each node has to be looked at.
    """
    module: Any = importlib.import_module("torch._library._out_variant")
    find_theirs = module.to_out_variant
    module.to_out_variant = lambda overload: find_own(overload) or find_theirs(overload)


@_patch()
def inline_float_arguments() -> None:
    """Write the present value of each symbolic float into the node that Dynamo is tracing, and guard on it.

    The dispatcher reads such a float as a constant. Inductor's caches overlook that, and would serve the same code for
    the next value. A float that depends on data has no value yet, and stays as it is.
    """
    utils: Any = sys.modules.get("torch._dynamo.utils")
    node = utils and utils.get_current_node()

    def inline(source: Any) -> Any:
        value = source.meta.get("example_value")
        return float(value) if isinstance(value, torch.SymFloat) and value.node.hint is not None else source

    if node:
        node.args, node.kwargs = torch.fx.node.map_arg((node.args, node.kwargs), inline)


_WRAPPERS = ("with_effects", "run_and_save_rng_state", "run_with_rng_state", "graphsafe_run_with_rng_state")
_wrapped_ops: set[object] = set()


@_patch()
def constrain_wrapped_op(overload: object) -> None:
    """An op that is random or has effects reaches Inductor inside a higher-order op, where its stride tag is ignored.

    Nothing happens unless Inductor is loaded, and nothing changes for other ops than those given here.
    """
    _wrapped_ops.add(overload)
    keep_out_of_cuda_graphs(overload)
    lowering: Any = sys.modules.get("torch._inductor.lowering")
    for name in _WRAPPERS if hasattr(lowering, "lowerings") else ():
        wrapper = getattr(torch.ops.higher_order, name, None)
        plain = lowering.lowerings.get(wrapper)
        if plain is not None and not hasattr(plain, "is_patched"):
            lowering.lowerings[wrapper] = _patched_lowering(lowering, plain, name == "with_effects")


_unsafe_ops: set[object] = set()


@_patch()
def keep_out_of_cuda_graphs(overload: Any) -> None:
    """Inductor looks for `cudagraph_unsafe` on a higher-order op, not on the op inside, so a replay drops an effect.

    Nothing happens unless Inductor is loaded, and nothing changes for other ops than those given here.
    """
    if torch.Tag.cudagraph_unsafe not in overload.tags:
        return
    _unsafe_ops.add(overload)
    utils: Any = sys.modules.get("torch._inductor.utils")
    plain = getattr(utils, "is_cudagraph_unsafe_fx_node", None)
    if plain is not None and not hasattr(plain, "is_patched"):

        @functools.wraps(plain)
        def is_unsafe(node: Any) -> bool:
            inside = (arg for arg in node.args if isinstance(arg, torch._ops.OpOverload))
            return not _unsafe_ops.isdisjoint(inside) or bool(plain(node))

        vars(is_unsafe)["is_patched"] = True
        utils.is_cudagraph_unsafe_fx_node = is_unsafe


def _patched_lowering(lowering: Any, plain: Callable[..., object], is_effect: bool) -> Callable[..., object]:
    @functools.wraps(plain)
    def lower(*args: object, **kwargs: object) -> object:
        op = next((arg for arg in args if isinstance(arg, torch._ops.OpOverload)), None)
        if op not in _wrapped_ops:
            return plain(*args, **kwargs)
        args, kwargs = _constrained(lowering, op, args, kwargs)
        with order_effects(lowering.V.graph) if is_effect and VERSION < (2, 16) else contextlib.nullcontext():
            return plain(*args, **kwargs)

    vars(lower)["is_patched"] = True
    return lower


@_patch("before 2.16")
@contextlib.contextmanager
def order_effects(graph: Any) -> Iterator[None]:
    """Inductor files the order of effects under names that its scheduler never looks up."""
    before, count = list(graph.effectful_ops.values()), len(graph.operations)
    yield
    for operation in graph.operations[count:]:
        graph.additional_buffer_deps[operation.get_operation_name()].update(last.get_name() for last in before)


def _constrained(lowering: Any, op: object, args: Any, kwargs: Any) -> tuple[Any, Any]:
    node, constraint = lowering.V.graph.current_node, lowering.maybe_layout_constraints(op)
    if constraint is None:
        return args, kwargs

    def constrain(value: Any, source: Any) -> Any:
        if isinstance(value, list | tuple):
            return type(value)([constrain(*pair) for pair in zip(value, source)])
        traced = source.meta.get("val") if isinstance(source, torch.fx.Node) else None
        if not (isinstance(traced, Tensor) and isinstance(value, lowering.TensorBox)):
            return value
        if constraint in (lowering.constrain_to_fake_tensors, lowering.constrain_to_fx_strides):
            value = lowering.constrain_to_fake_tensor(value, traced)
        else:
            value = lowering.ir.ExternKernel.require_contiguous_strides(value)
        return value if isinstance(value, lowering.TensorBox) else lowering.TensorBox(value)

    start = [arg is op for arg in args].index(True)
    own = constrain(args[start:], node.args[start:])
    return (*args[:start], *own), {name: constrain(value, node.kwargs.get(name)) for name, value in kwargs.items()}


_writing_ops: set[object] = set()


@_patch()
def prepare_reinplacing(overload: object, may_overlap: Callable[[Tensor, Tensor], bool]) -> None:
    """Inductor lets an op write in place to memory that it also reads, and fails if the op is given nothing to write.

    Nothing happens unless Inductor is loaded, and nothing changes for other ops than those given here.
    """
    _writing_ops.add(overload)
    reinplace: Any = sys.modules.get("torch._inductor.fx_passes.reinplace")
    plain = getattr(reinplace, "reinplace_inplaceable_ops_core", None)
    if plain is not None and not hasattr(plain, "is_patched"):
        from . import inductor_writes

        @functools.wraps(plain)
        def prepared(graph: Any, **options: object) -> None:
            inductor_writes.prepare(graph, _writing_ops, may_overlap)
            plain(graph, **options)

        vars(prepared)["is_patched"] = True
        reinplace.reinplace_inplaceable_ops_core = prepared
        unwrap_writes_of_any_dtype()
        unwrap_writes_without_unused_nodes()


@_patch()
def unwrap_writes_of_any_dtype() -> None:
    """Inductor's patterns skip a node with complex tensors, even the one that must remove the wrapper of a write."""
    from . import inductor_writes

    matcher: Any = sys.modules["torch._inductor.pattern_matcher"]
    plain = matcher.fallback_node_due_to_unsupported_type

    def is_skipped(node: Any, *args: object, **kwargs: object) -> bool:
        return not inductor_writes.is_wrapper(node, _writing_ops) and bool(plain(node, *args, **kwargs))

    matcher.fallback_node_due_to_unsupported_type = is_skipped


@_patch()
def unwrap_writes_without_unused_nodes() -> None:
    """Inductor traces a write twice and expects as many nodes, but the two traces may differ in unused ones."""
    from . import inductor_writes

    matcher: Any = sys.modules["torch._inductor.pattern_matcher"]
    plain = matcher.Match.replace_by_example

    def trace(*args: object) -> Any:
        return inductor_writes.without_unused_nodes(matcher.fwd_only(*args, run_functional_passes=False))

    @functools.wraps(plain)
    def replace(match: Any, *args: object, **kwargs: object) -> Any:
        is_ours = len(match.nodes) == 1 and inductor_writes.is_wrapper(match.nodes[0], _writing_ops)
        is_usual = len(args) == 2 and kwargs == {"run_functional_passes": False}
        return plain(match, *args, trace_fn=trace, **kwargs) if is_ours and is_usual else plain(match, *args, **kwargs)

    matcher.Match.replace_by_example = replace


@_patch()
@functools.cache
def save_inputs_before_writes() -> None:
    """The partitioner lets the backward pass recompute from an input that the forward pass has overwritten."""
    from . import saved_inputs

    partitioners: Any = importlib.import_module("torch._functorch.partitioners")
    plain = partitioners._extract_fwd_bwd_modules

    @functools.wraps(plain)
    def extract(*args: object, num_fwd_outputs: int, **kwargs: object) -> object:
        forward, backward = plain(*args, num_fwd_outputs=num_fwd_outputs, **kwargs)
        saved_inputs.copy_before_write(forward, backward, num_fwd_outputs, _writing_ops)
        return forward, backward

    partitioners._extract_fwd_bwd_modules = extract


@_patch()
def lower_storage_offset() -> None:
    """Inductor takes `sym_storage_offset` for 0, so an op would write to the wrong part of a dynamic tensor."""
    lowerings = getattr(sys.modules.get("torch._inductor.lowering"), "lowerings", None)
    if lowerings is not None:
        from . import inductor_writes

        lowerings[torch.ops.aten.sym_storage_offset.default] = inductor_writes.storage_offset


@_patch("before 2.13")
@functools.cache
def check_calls_in_packages() -> None:
    """An AOTInductor package only logs the error of a custom op, and goes on with results that were never written."""
    if VERSION >= (2, 13):
        return
    wrapper = importlib.import_module("torch._inductor.codegen.cpp_wrapper_cpu").CppWrapperCpu
    plain = wrapper.generate_fallback_kernel_with_runtime_lookup_aot

    @functools.wraps(plain)
    def generate(self: Any, *args: object, **kwargs: object) -> None:
        plain(self, *args, **kwargs)
        line = self.lines[-1]
        if isinstance(line, str) and line.startswith("aoti_torch_proxy_executor_call_function("):
            self.lines[-1] = f"AOTI_TORCH_ERROR_CODE_CHECK({line.removesuffix(';')});"

    wrapper.generate_fallback_kernel_with_runtime_lookup_aot = generate


_effectful_ops: set[object] = set()


@_patch()
def keep_effects_in_control_flow(overload: object) -> None:
    """Functionalizing `torch.cond` or a loop drops the effects inside it, and those that came before it."""
    from . import control_flow

    _effectful_ops.add(overload)
    mode = T._subclasses.functional_tensor.FunctionalTensorMode
    for name in control_flow.NAMES:
        rules = getattr(getattr(torch.ops.higher_order, name, None), "python_key_table", {})
        if mode in rules and getattr(rules[mode], "func", None) is not control_flow.functionalize:
            rules[mode] = functools.partial(control_flow.functionalize, rules[mode], _effectful_ops)


_CODECACHE = "torch._inductor.codecache"
_lock = threading.Lock()


@_patch()
def extend_cache_keys(describe: Callable[[Any, object], object]) -> None:
    """Put `describe(key, graph)`, unless it is empty, into the keys of Inductor's and AOTAutograd's disk caches.

    torch's own means, `cache_key_tag`, belongs to a thread and not to a graph. It would leak into the keys of later
    graphs, and be missing where a backward graph is compiled on another thread.
    """
    details: Any = getattr(sys.modules.get(_CODECACHE), "FxGraphHashDetails", None)
    if hasattr(details, "declop_describe") or (details is None and _finders):
        return
    with _lock:
        if details is None:
            await_cache_import(describe)
        elif not hasattr(details, "declop_describe"):
            plain, details.declop_describe = details.__init__, describe

            @functools.wraps(plain)
            def __init__(key: Any, gm: object, *args: object, **kwargs: object) -> None:
                plain(key, gm, *args, **kwargs)
                if description := describe(key, gm):
                    key.declop_ops = description

            details.__init__ = __init__  # The class of AOTAutograd's key is a subclass of this one.


@_patch()
@functools.cache
def await_cache_import(describe: Callable[[Any, object], object]) -> None:
    """Importing the caches takes seconds, so a finder in `sys.meta_path` waits for whoever does, and then leaves."""
    _finders.append(_CodecacheFinder(functools.partial(extend_cache_keys, describe)))
    sys.meta_path.insert(0, _finders[0])


class _CodecacheFinder:
    def __init__(self, when_imported: Callable[[], None]) -> None:
        self.when_imported = when_imported

    def find_spec(self, name: str, path: object, target: object = None) -> importlib.machinery.ModuleSpec | None:
        if name != _CODECACHE:
            return None
        # A new list, since the import system is going through the old one.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
        spec = importlib.util.find_spec(name)
        loader: Any = spec and spec.loader
        with contextlib.suppress(AttributeError):
            execute = loader.exec_module
            loader.exec_module = lambda module: (execute(module), self.when_imported())
        return spec
