"""`declop.as_module`: an op together with the parameters, buffers and settings that it is called with.

An op is a frozen value and holds no tensors, so it cannot be an `nn.Module` itself. Pickles of a model name
`declop._as_module.OpModule` and hold its attributes, so those names may never change.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, overload

from torch import Tensor, nn

from ._errors import ArgumentError, suggest
from ._functions import current_operator
from ._lower.signature import Binding
from ._markers import WithResiduals
from ._meta import HasForward, R, R_co
from ._op import Op
from ._read.definition import Style
from ._types import tree

_POSITIONAL = (Style.POSITIONAL_ONLY, Style.POSITIONAL_OR_KEYWORD)


class OpModule(nn.Module, Generic[R_co]):
    """Calls `op` with the arguments that it holds as attributes, and those that it is given."""

    def __init__(self, op: Op, positions: dict[str, int | None]) -> None:
        super().__init__()
        self.op = op
        self._positions = positions
        """For each argument that is held, in order, its place in `forward`. None if it is keyword-only."""

    def __setattr__(self, name: str, value: Any) -> None:
        """`norm.eps = 0.1` works on torch's own layers, so it must not pass here without effect."""
        if name != "training" and name not in vars(self).get("_positions", (name,)):
            definition = current_operator(self.op).definition
            problem = f"Setting {name} on this module would not change its calls of {definition.title}"
            if any(field.name == name for field in definition.fields):
                remedy = f"module.op = attrs.evolve(module.op, {name}=...)"
                raise ArgumentError(f"{problem}, since that is a field of the op.\nWrite {remedy}.")
            if any(parameter.name == name for parameter in definition.parameters) and not hasattr(self, name):
                raise ArgumentError(f"{problem}, since it does not hold that argument.\nPass {name}= to as_module.")
        super().__setattr__(name, value)

    def forward(self, *args: object, **kwargs: object) -> R_co:
        values, by_name = list(args), {}
        for name, position in self._positions.items():
            value = _as_argument(getattr(self, name))
            if position is not None and position <= len(values):
                values.insert(position, value)
            else:
                by_name[name] = value
        call: Callable[..., R_co] = self.op
        return call(*values, **by_name, **kwargs)

    if TYPE_CHECKING:

        def __call__(self, *args: object, **kwargs: object) -> R_co: ...

    def extra_repr(self) -> str:
        words = [repr(self.op)]
        for name in self._positions:
            value = getattr(self, name)
            if not isinstance(value, nn.Module):  # torch lists those itself
                words.append(f"{name}={list(value.shape) if isinstance(value, Tensor) else value!r}")
        return ", ".join(words)


def _as_argument(value: object) -> object:
    if isinstance(value, nn.ParameterList):
        return list(value)
    return dict(value.items()) if isinstance(value, nn.ParameterDict) else value


@overload
def as_module(op: HasForward[..., WithResiduals[R, object]], /, **arguments: object) -> OpModule[R]: ...
@overload
def as_module(op: HasForward[..., R], /, **arguments: object) -> OpModule[R]: ...
def as_module(op: Any, /, **arguments: object) -> OpModule[object]:
    """An `nn.Module` that holds some of an op's arguments, and is called with the others.

    Example::

        >>> import declop, torch
        >>> class Scale(declop.Op, namespace="as_module_example"):
        ...     def forward(self, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        ...         return x * weight
        >>> layer = declop.as_module(Scale(), weight=torch.nn.Parameter(torch.full((2,), 3.0)))
        >>> layer(torch.ones(2)).tolist(), list(layer.state_dict())
        ([3.0, 3.0], ['weight'])

    Args:
        op: An instance of an op. It becomes the attribute `op`.
        **arguments: Arguments of `forward`, each of which becomes an attribute of that name. A `Parameter` is a
            parameter of the module, any other tensor a buffer, and a module a submodule. A `ParameterList` or
            `ParameterDict` serves for a list or dict of tensors. An argument called `training` follows `train()` and
            `eval()`.
    """
    operator = current_operator(op)
    title = operator.title
    if not isinstance(op, Op):
        raise ArgumentError(f"as_module takes an instance of an op, but got its class. Pass {title}().")
    bindings = {
        binding.parameter.name: (index, binding)
        for index, binding in enumerate(operator.signature.arguments)
        if binding.parameter.style in (*_POSITIONAL, Style.KEYWORD_ONLY)
    }
    for name in arguments:
        if name not in bindings:
            is_field = any(field.name == name for field in operator.definition.fields)
            hint = f" It is a field, so write {title}({name}=...)." if is_field else suggest(name, bindings)
            raise ArgumentError(
                f"as_module: {title}.forward has no argument {name} to hold.{hint}\nIt has: {', '.join(bindings)}."
            )
    positions = {
        name: index if binding.parameter.style in _POSITIONAL else None
        for name, (index, binding) in bindings.items()
        if name in arguments
    }
    module: OpModule[object] = OpModule(op, positions)
    for name in positions:
        _hold(module, title, bindings[name][1], arguments[name])
    return module


def _hold(module: nn.Module, title: str, binding: Binding, value: object) -> None:
    name = binding.parameter.name
    where = f"as_module cannot hold the argument {name} of {title}"
    if hasattr(module, name) and name != "training":
        raise ArgumentError(f"{where}, since the module has an attribute of that name. Rename it, or pass it in calls.")
    if not callable(_as_argument(value)):  # The function of a higher-order op has no slots.
        binding.flatten(_as_argument(value))  # raises if it has the wrong type
    if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
        if value.requires_grad:
            raise ArgumentError(
                f"{where}: it requires a gradient, but no optimizer would find it.\nPass nn.Parameter({name})."
            )
        if not isinstance(value, nn.Buffer):  # That says by itself whether it belongs in the state_dict.
            is_scratch = any(column.is_scratch for column in binding.parameter.kind.columns)
            module.register_buffer(name, value, persistent=not is_scratch)
            return
    elif not isinstance(value, Tensor | nn.Module) and any(isinstance(leaf, Tensor) for leaf in tree.leaves(value)):
        raise ArgumentError(
            f"{where}: state_dict() and to() would miss the tensors inside a {type(value).__name__}.\n"
            "Pass an nn.ParameterList or an nn.ParameterDict, or write a module of your own."
        )
    setattr(module, name, value)
