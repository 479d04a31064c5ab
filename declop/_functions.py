"""The free functions that work on ops."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterable
from typing import Any, Concatenate, Literal, ParamSpec, Protocol, TypedDict, TypeVar, overload

import attrs
import torch
from typing_extensions import Unpack

from ._dispatch import forcing, registry
from ._dispatch.operator import Operator
from ._errors import ArgumentError, DeclopError, MissingRuleError, UnknownOpError, suggest
from ._meta import P, R, R_co
from ._op import Op, operator_of
from ._read import marks
from ._register import registration
from ._torch import library, tables, tracing

_Op = TypeVar("_Op", bound=Op)
_Op_co = TypeVar("_Op_co", covariant=True)
_Q = ParamSpec("_Q")
_Function = TypeVar("_Function", bound=Callable[..., object])

forcing.load_tuning = lambda: importlib.import_module("._tuning.tuning", __package__).from_environment()


class OpWith(Protocol[_Op_co, P, R_co]):
    """An op, with the parameters and the result of its `forward`.

    Every op copies to its own type, which names that type. The `self` of an inherited `forward` would name the parent.
    """

    def forward(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...
    def __copy__(self) -> _Op_co: ...


@attrs.frozen
class Info:
    """What `info` tells about an op.

    >>> import declop, torch
    >>> class Double(declop.Op, namespace="example"):
    ...     def forward(self, x: torch.Tensor) -> torch.Tensor:
    ...         return x * 2
    >>> found = declop.info(Double)
    >>> isinstance(found, declop.Info), found.overload is torch.ops.example.double.default
    (True, True)

    Attributes:
        qualname: `namespace::name`, and then `.overload` if it has one.
        schema: The op's signature in the dispatcher.
        overload: The `OpOverload`, which graphs hold.
        kernels: The names that `use` takes. For an imported op, the dispatch keys that have a kernel.
        backward_kernels: `use` takes these names too.
    """

    qualname: str
    schema: str
    overload: library.TypedOverload
    kernels: tuple[str, ...]
    backward_kernels: tuple[str, ...] = ()


def current_operator(op: object) -> Operator:
    operator = operator_of(op)
    found = registry.successor(operator)
    if found is None:
        raise DeclopError(registry.why_out_of_date(operator))
    return found


def info(op: Op | type[Op]) -> Info:
    """The name, the schema, the `OpOverload` and the kernels of an op.

    >>> import declop, torch
    >>> class Double(declop.Op, namespace="example"):
    ...     def forward(self, x: torch.Tensor) -> torch.Tensor:
    ...         return x * 2
    ...     def cpu(self, x):
    ...         return x + x
    >>> declop.info(Double).schema
    'example::double(Tensor x) -> Tensor'
    >>> declop.info(Double).kernels
    ('cpu', 'forward')

    Args:
        op: The class of an op, or an instance.
    """
    from ._imported import classes

    target = classes.target_of(op)
    if target is not None:
        main = target.main()
        keys = tables.registered(main.name()) if library.is_defined(main.name()) else ()
        return Info(target.qualname, library.schema_of(main), main, tuple(keys))
    operator = current_operator(op)
    names = forcing.kernel_names(operator), forcing.backward_names(operator)
    return Info(operator.qualname, operator.signature.schema, operator.overload, *names)


def lookup(qualname: str) -> type[Op]:
    """The class of the op `namespace::name[.overload]`: its own, or else the one that `declop.ops` makes for it.

    >>> import declop, torch
    >>> class Double(declop.Op, namespace="example"):
    ...     def forward(self, x: torch.Tensor) -> torch.Tensor:
    ...         return x * 2
    >>> declop.lookup("example::double") is Double
    True
    >>> declop.lookup("aten::neg").apply(torch.ones(2))
    tensor([-1., -1.])

    Args:
        qualname: The name in the dispatcher. If no op has it, `UnknownOpError` suggests the nearest.
    """
    if not isinstance(qualname, str):
        raise ArgumentError(f"lookup takes a name such as 'mylib::rms_norm', but got {qualname!r}.")
    operator = registry.current(qualname.removesuffix(".default"))
    if operator is not None and issubclass(operator.cls, Op):
        return operator.cls
    from ._imported import classes

    namespace, _, name = qualname.partition("::")
    is_name = qualname.isascii() and all(word.isidentifier() for word in (namespace, *name.split(".", 1)))
    found = classes.class_for(qualname) if is_name else None
    if found is None:
        known = {*(operator.qualname for operator in registry.operators()), *library.names_in(namespace)}
        remedy = "Import the module that defines it." if is_name else "A name has the form namespace::name[.overload]."
        raise UnknownOpError(f"There is no op {qualname!r}. {remedy}{suggest(qualname, known)}")
    return found


def unregister(op: Op | type[Op] | Callable[..., object]) -> None:
    """Take an op out of the dispatcher, or take away a function that was added with `kernel(..., of=...)`.

    >>> import declop, torch
    >>> class Double(declop.Op, namespace="example"):
    ...     def forward(self, x: torch.Tensor) -> torch.Tensor:
    ...         return x * 2
    >>> declop.unregister(Double)
    >>> hasattr(torch.ops.example, "double")
    False

    Args:
        op: The class of an op or an instance, whose calls raise from then on; or such a function.
    """
    if isinstance(op, type | Op) or not callable(op):
        operator = registry.successor(operator_of(op))
        if operator is not None:
            registration.unregister(operator)
    elif not registration.remove_kernel(op):
        problem = f"{getattr(op, '__qualname__', op)} is neither an op nor a kernel that was added to one with of="
        raise ArgumentError(f"{problem}.\nTo do without a kernel of the class itself, set it to None in a subclass.")


def replace(op: _Op, /, **fields: object) -> _Op:
    """An instance like this one, but for the given fields.

    >>> import declop, torch
    >>> class Affine(declop.Op):
    ...     scale: float = 1.0
    ...     shift: float = 0.0
    ...     def forward(self, x: torch.Tensor) -> torch.Tensor:
    ...         return x * self.scale + self.shift
    >>> declop.replace(Affine(scale=2), shift=1)
    Affine(scale=2.0, shift=1.0)

    Args:
        op: An instance of an op. It stays as it is.
        **fields: The new values, which go through the fields' converters and validators.
    """
    if not isinstance(op, Op):
        raise ArgumentError(f"replace takes an instance of an op, but got {op!r}.")
    known = [field.alias for field in attrs.fields(type(op)) if field.init]
    for name in fields:
        if name not in known:
            remedy = f"It has: {', '.join(known) or 'none'}.{suggest(name, known)}"
            raise ArgumentError(f"{type(op).__name__} has no field {name}. {remedy}")
    return attrs.evolve(op, **fields)  # type: ignore[misc]


def use(op: Op | type[Op], name: str) -> forcing.Forcing:
    """Force the kernel with this name for the length of a `with` block, on this thread and in its backward passes.

    >>> import declop, torch
    >>> class Double(declop.Op):
    ...     def forward(self, x: torch.Tensor) -> torch.Tensor:
    ...         return x * 2
    ...     def cpu(self, x):
    ...         print("the kernel runs")
    ...         return x + x
    >>> _ = Double.apply(torch.ones(2))
    the kernel runs
    >>> with declop.use(Double, "forward"):
    ...     _ = Double.apply(torch.ones(2))

    Args:
        op: The class of an op, or an instance.
        name: That of a kernel or a backward kernel, or "forward". `info` lists them.
    """
    forcing.outside_graphs()
    return forcing.use(current_operator(op), name)


def prefer(*names: str, strict: bool = False) -> forcing.Preferring:
    """For the length of a `with` block, every op runs the first of the kernels with these names that takes the call.

    >>> import declop, torch
    >>> class Double(declop.Op):
    ...     def forward(self, x: torch.Tensor) -> torch.Tensor:
    ...         return x * 2
    ...     def cpu(self, x):
    ...         print("the kernel runs")
    ...         return x + x
    >>> with declop.prefer("triton", "cpu"):
    ...     _ = Double.apply(torch.ones(2))
    the kernel runs
    >>> with declop.prefer("forward"):  # no op runs a kernel
    ...     _ = Double.apply(torch.ones(2))

    Args:
        names: Names of kernels, or "forward". "cpp" also stands for a backward kernel `cpp_backward` or `backward_cpp`.
        strict: An op that has a kernel of one of these names, and can run none, raises instead of running another.
    """
    forcing.outside_graphs()
    for name in names:
        if not (isinstance(name, str) and name.isidentifier()):
            raise ArgumentError(f'prefer takes names of kernels, as in prefer("triton", "forward"), but got {name!r}.')
    if not isinstance(strict, bool):
        raise ArgumentError(f"prefer: strict= must be True or False, but is {strict!r}.")
    return forcing.Preferring(names, strict)


def dynamic_size(*, min: int = 0, max: int | None = None) -> int:
    """In `fake`: a size that depends on the data, and lies between `min` and `max`.

    >>> import declop, torch
    >>> class Positive(declop.Op):
    ...     def forward(self, x: torch.Tensor) -> torch.Tensor:
    ...         return x[x > 0]
    ...     def fake(self, x):
    ...         return x.new_empty(declop.dynamic_size(max=x.numel()))
    >>> from torch.fx.experimental.proxy_tensor import make_fx
    >>> graph = make_fx(Positive.apply, tracing_mode="symbolic")(torch.ones(3))
    >>> graph(torch.tensor([1.0, -2.0, 3.0]))
    tensor([1., 3.])

    Args:
        min: The least that it can be.
        max: The most that it can be, if that is known.
    """
    if not isinstance(min, int) or not isinstance(max, int | None):  # a bound that is a symbolic size
        size = dynamic_size(min=min if isinstance(min, int) else 0, max=max if isinstance(max, int) else None)
        return tracing.bounded(size, min, max)
    made = tracing.dynamic_size(min, max)
    if made is None:
        problem = "declop.dynamic_size() stands for a size that depends on data, which only a fake tensor can hold"
        remedy = "Call it in `fake`, and trace the op with torch.compile or torch.export instead of meta tensors."
        raise MissingRuleError(f"{problem}.\n{remedy}")
    return made


class AddsKernel(Protocol[_Op, P, R]):
    """What `kernel(..., of=...)` returns. No type can add `out` to `forward`'s parameters, so those are left open."""

    @overload
    def __call__(self, function: Callable[Concatenate[_Op, P], R], /) -> Callable[Concatenate[_Op, P], R]: ...
    @overload
    def __call__(self, fills_out: Callable[Concatenate[_Op, _Q], None], /) -> Callable[Concatenate[_Op, _Q], None]: ...


class KernelOptions(TypedDict, total=False):
    priority: int
    requires: str | Iterable[str]
    dtypes: torch.dtype | Iterable[torch.dtype] | None
    contiguous: bool
    deterministic: bool


# An op that returns nothing has no kernel with `out`.
@overload
def kernel(  # type: ignore[overload-overlap]
    target: str | torch.device | library.DispatchKey,
    *,
    of: Callable[..., OpWith[_Op, P, None]],
    backward: Literal[False] = False,
    numpy: Literal[False] = False,
    when: Callable[Concatenate[_Op, ...], object] | None = None,
    **options: Unpack[KernelOptions],
) -> Callable[[Callable[Concatenate[_Op, P], None]], Callable[Concatenate[_Op, P], None]]: ...
@overload
def kernel(
    target: str | torch.device | library.DispatchKey,
    *,
    of: Callable[..., OpWith[_Op, P, R]],
    backward: Literal[False] = False,
    numpy: Literal[False] = False,
    when: Callable[Concatenate[_Op, ...], object] | None = None,
    **options: Unpack[KernelOptions],
) -> AddsKernel[_Op, P, R]: ...
@overload
def kernel(  # a backward kernel picks its parameters by name
    target: str | torch.device | library.DispatchKey,
    *,
    of: type[Op],
    backward: Literal[True],
    numpy: bool = False,
    when: Callable[..., object] | None = None,
    **options: Unpack[KernelOptions],
) -> Callable[[_Function], _Function]: ...
@overload
def kernel(  # no type can put arrays in place of the tensors among `forward`'s parameters
    target: str | torch.device | library.DispatchKey,
    *,
    of: type[_Op],
    backward: Literal[False] = False,
    numpy: Literal[True],
    when: Callable[Concatenate[_Op, ...], object] | None = None,
    **options: Unpack[KernelOptions],
) -> Callable[[_Function], _Function]: ...
@overload
def kernel(  # such a kernel may narrow its tensors to the subclass, or take `mode`
    target: type,
    *,
    of: type[_Op],
    when: Callable[Concatenate[_Op, ...], object] | None = None,
    **options: Unpack[KernelOptions],
) -> Callable[[_Function], _Function]: ...
@overload
def kernel(
    target: str | torch.device | library.DispatchKey | type,
    *,
    of: None = None,
    backward: bool = False,
    numpy: bool = False,
    when: Callable[..., object] | None = None,
    **options: Unpack[KernelOptions],
) -> Callable[[_Function], _Function]: ...
def kernel(
    target: object, *, of: object = None, when: Callable[..., object] | None = None, **options: object
) -> Callable[[Any], Any]:
    """Make a method a kernel for a device, a dispatch key, a Tensor subclass or a dispatch mode.

    >>> import declop, torch
    >>> class Double(declop.Op):
    ...     def forward(self, x: torch.Tensor) -> torch.Tensor:
    ...         return x * 2
    ...     @declop.kernel("cpu", dtypes=torch.float32, contiguous=True)
    ...     def fills(self, x, *, out):
    ...         print("the kernel runs")
    ...         torch.add(x, x, out=out)
    >>> Double.apply(torch.ones(2))
    the kernel runs
    tensor([2., 2.])
    >>> Double.apply(torch.arange(2, dtype=torch.float64))
    tensor([0., 2.], dtype=torch.float64)

    Of a target's kernels, the one with the highest `priority` runs whose declarations are met and whose `when` holds.
    One that takes `*, out` gets the result allocated from the op's fake, and fills it.

    Args:
        target: A device such as "cuda", a dispatch key such as "SparseCPU", a Tensor subclass or a dispatch mode.
        of: An op. A plain function then becomes a kernel of that op, until it is passed to `unregister`.
        when: Gets the op and the kernel's arguments. It may return `Unsupported(reason)` in place of False.
        priority: 0 by default, as for a method that is named after its device.
        backward: It is a backward kernel. It takes the gradient, and then names what it needs, as `backward` does.
        requires: Modules that must be installed. They are not imported to find out.
        dtypes: Those that the floating and complex tensor arguments may have.
        contiguous: The kernel gets contiguous tensors, copied only if they are not. Writes are copied back.
        deterministic: If False, the kernel is skipped under `torch.use_deterministic_algorithms(True)`.
        numpy: The kernel, which is for "cpu", takes and returns NumPy arrays. Its results get the dtype and the layout
            of the op's fake. It is skipped for a dtype that NumPy lacks.
    """
    mark = marks.read_mark(target, when, options)

    def decorate(function: _Function) -> _Function:
        if of is None:
            function = marks.marked(function, [mark])
        else:
            registration.add_kernel(current_operator(of), function, mark)
        return function

    return decorate
