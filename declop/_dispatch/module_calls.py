"""Running a method that takes an `nn.Module`, so that the module's buffers are updated once and as declared.

The method works on clones of the buffers that may be updated, and their new values are copied back when it has
returned. So a module may assign a new tensor to a buffer, and an exception leaves all as it was.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import ContractError, place_of, warn
from .._lower.signature import Flat, Signature, map_slots, pick
from .._torch import autograd, tracing
from .._torch import modules as internals
from .._types import tree
from .._types.kind import describe
from .._types.module_template import held_tensors

_warned: weakref.WeakSet[type] = weakref.WeakSet()


def with_cloned_buffers(signature: Signature, flat: Flat) -> Flat:
    return map_slots(lambda tensor: tensor.detach().clone(), flat, signature.updated_buffers)


def submodules(signature: Signature, values: list[Any]) -> Iterator[tuple[str, nn.Module]]:
    """Each with its path. There is one value for each parameter of `forward`, and one that is `Opaque` is left out."""
    for argument, value in zip(signature.arguments, values):
        if argument.parameter.kind.holds_modules:
            for root in tree.leaves(value):
                if isinstance(root, nn.Module):
                    yield from root.named_modules(prefix=argument.parameter.name)


@contextlib.contextmanager
def repeated(where: str, modules: Sequence[tuple[str, nn.Module]]) -> Iterator[None]:
    """Around code that calls modules again for a derivative. It reports what that cannot make up for."""
    parameters = [
        (f"{path}.{name}", parameter, tracing.version_of(parameter))
        for path, module in modules
        for name, parameter in vars(module)[internals.PARAMETERS].items()
        if parameter is not None and parameter.requires_grad
    ]
    held = _held_with_history(modules)
    yield
    for path, parameter, version in parameters:
        if tracing.version_of(parameter) != version:
            raise ContractError(
                f"{where} has written to the parameter {path}, and the backward pass would repeat that write.\n"
                "Update the parameter before you call the op. Mut[nn.Module] covers only buffers."
            )
    for tensor, (path, module) in _held_with_history(modules).items():
        if tensor not in held:
            warn(
                place_of(type(module).forward),
                f"{where} keeps a tensor with a history in {path}, but no gradient flows back through that.\n"
                "Return it from the op if a loss uses it, or else detach it.",
            )
            break


def _held_with_history(modules: Sequence[tuple[str, nn.Module]]) -> dict[Tensor, tuple[str, nn.Module]]:
    return {
        tensor: (f"{path}.{name}", module)
        for path, module in modules
        for name, value in vars(module).items()
        if name not in internals.BOOKKEEPING
        for tensor in held_tensors(value)
        if tensor.grad_fn is not None
    }


def run(signature: Signature, method: str, flat: Flat, call: Callable[..., Any], recomputes: bool) -> Any:
    """`call` takes the arguments of `forward`. If the op `recomputes`, a run in grad mode is one for a derivative."""
    own, where = with_cloned_buffers(signature, flat), f"{signature.title}.{method}"
    values = [argument.rebuild(own) for argument in signature.arguments]
    originals = dict(zip(map(id, pick(own, signature.updated_buffers)), pick(flat, signature.updated_buffers)))
    modules = list(submodules(signature, values))
    attributes = [internals.own_state(module) for _, module in modules]
    buffers = [
        (f"{path}.{name}", module, name, buffer, tracing.version_of(buffer))
        for path, module in modules
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
    ]
    args, kwargs = signature.spread(values)
    with contextlib.ExitStack() as stack:
        if recomputes and torch.is_grad_enabled():
            stack.enter_context(repeated(where, modules))
        is_plain_code = torch.is_grad_enabled() and not recomputes
        was_cached = not is_plain_code and stack.enter_context(internals.without_cached_parametrizations())
        result = call(*args, **kwargs)
    writes: dict[Tensor, Tensor] = {}
    for path, module, name, buffer, version in buffers:
        new = getattr(module, name, None)
        if was_cached and ".parametrizations." in path and (new is not buffer or tracing.version_of(buffer) != version):
            raise ContractError(
                f"{where} updates {path} each time that it uses the weight, since parametrize.cached() does not act "
                "inside an op.\nCall the op outside of that block, or pass recompute=False as a class keyword."
            )
        if id(buffer) in originals:
            if writes.setdefault(originals[id(buffer)], _checked(where, path, buffer, new)) is not new:
                raise ContractError(
                    f"{where} may update the buffer {path}, which its arguments also hold in another place.\n"
                    "Pass a module that updates buffers only once, and update a shared buffer in place."
                )
        elif new is not buffer or tracing.version_of(buffer) != version:
            raise ContractError(
                f"{where} has updated the buffer {path}, which was passed as read-only, since the forward method of "
                f"{type(module).__name__} shows no such write.\nAnnotate that argument Mut[nn.Module]."
            )
    for (path, module), before in zip(modules, attributes):
        _warn_of_lost_attributes(where, path, module, before)
    with torch.no_grad():
        for original, new in writes.items():
            original.copy_(new.detach())
    return result


def _warn_of_lost_attributes(where: str, path: str, module: nn.Module, before: dict[str, object]) -> None:
    """This is no error, since a cache works without being kept."""
    state, cls = internals.own_state(module), type(module)
    names = [name for name, value in state.items() if value is not before.get(name)]
    if names and cls not in _warned:
        _warned.add(cls)
        warn(
            place_of(cls.forward),
            f"{where} has assigned to {path}.{names[0]}, which is lost, since an op gets a copy of the module.\n"
            "Keep state in a buffer that exists before the call, or return it from the op.",
        )


def _checked(where: str, path: str, old: Tensor, new: object) -> Tensor:
    if not isinstance(new, Tensor) or (new.shape, new.dtype) != (old.shape, old.dtype):
        actual = f"{new.dtype}{list(new.shape)}" if isinstance(new, Tensor) else describe(new)
        raise ContractError(
            f"{where} has replaced the buffer {path}, which is {old.dtype}{list(old.shape)}, by {actual}.\n"
            "An op can change only the values of a buffer. Give it its final shape and dtype before the call."
        )
    if autograd.is_tracked(new):
        raise ContractError(
            f"{where} has given the buffer {path} a value with a history, which a later call could not follow.\n"
            "Detach that value. State that needs a gradient must be an argument and a result of the op."
        )
    return new
