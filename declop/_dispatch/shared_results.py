"""The returns that may share memory with an argument: `View` results, and residuals that only a node will see.

Every other return that does is copied (`aliasing.py`), since the schema promises a new tensor. A `View` is in the
schema. A residual is not, so it stays shared only in an eager call of the class, which hands it to nobody else.

Sharing is safe only if autograd knows of it: a view must have the argument's base, and a residual its version counter.
A kernel may have lost those by way of `detach`, `data` or NumPy, and then the view is made again from the argument.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._errors import ContractError
from .._lower.signature import Flat, fill, pick, tensors_in
from .._torch import autograd, callers, guards, keys, memory, tracing, transforms, writes
from . import aliasing, subclasses
from .operator import Operator


class ResidualUse(enum.Enum):
    """Who gets the residuals of a call."""

    CALLER = enum.auto()
    NODE = enum.auto()
    NOBODY = enum.auto()
    UNKNOWN = enum.auto()
    """The call came through the dispatcher, so only the Python stack can tell."""


def as_promised(operator: Operator, returns: Flat, flat: Flat, use: ResidualUse = ResidualUse.CALLER) -> Flat:
    """What a kernel has returned, with a copy of each tensor that shares memory and may not."""
    signature = operator.signature
    if signature.handles and use is not ResidualUse.NOBODY:
        from . import kept_memory

        returns = kept_memory.protect(operator, returns, flat, use is ResidualUse.NODE or callers.is_called_by_class())
    if not signature.views and (signature.residuals is None or use is ResidualUse.CALLER):
        return aliasing.clone_if_aliased(returns, tensors_in(flat))
    return aliasing.clone_if_aliased(returns, tensors_in(flat), functools.partial(_shared, operator, flat, use))


def _shared(operator: Operator, flat: Flat, use: ResidualUse, position: int, tensor: Tensor) -> Tensor | None:
    signature = operator.signature
    if position in signature.views:
        with keys.as_kernel():  # Beneath a dispatch mode, autograd would not learn of a view.
            return view_result(operator, flat, position, in_storage_of_argument(flat, tensor))
    if position < len(signature.result.columns) or use is ResidualUse.CALLER:
        return None
    if use is ResidualUse.NOBODY:
        return tensor
    if signature.scratch:
        _refuse_overwritten(operator, flat, tensor)
    if use is ResidualUse.UNKNOWN and (tracing.is_recording() or not callers.is_called_by_class()):
        return None
    with keys.as_kernel():
        tensor = in_storage_of_argument(flat, tensor)
        return None if why_residual_is_copied(operator, flat, tensor) else shared_residual(operator, flat, tensor)


def _refuse_overwritten(operator: Operator, flat: Flat, residual: Tensor) -> None:
    """A residual is copied only after the kernel has run, which is too late if its argument was the workspace too."""
    for argument in sources(operator, flat, residual):
        if any(aliasing.overlap(argument, workspace) for workspace in pick(flat, operator.signature.scratch)):
            raise ContractError(
                f"{operator.title} keeps an argument as a residual, but that argument overlaps a workspace in memory, "
                "so the kernel may have overwritten it.\nPass a workspace that no other argument overlaps."
            )


def in_storage_of_argument(flat: Flat, tensor: Tensor) -> Tensor:
    """A view that has been through NumPy or DLPack has a storage of its own, which borrows the argument's memory."""
    if not _has_pointer(tensor) or tensor.untyped_storage().resizable():
        return tensor
    if memory.storage_identity(tensor) in map(memory.storage_identity, tensors_in(flat)):
        return tensor
    for argument in filter(_has_pointer, tensors_in(flat)):
        own, storage = tensor.untyped_storage(), argument.untyped_storage()
        offset, rest = divmod(tensor.data_ptr() - storage.data_ptr(), tensor.element_size())
        is_inside = 0 < own.data_ptr() - storage.data_ptr() + own.nbytes() <= storage.nbytes() and offset >= 0
        is_alike = (tensor.dtype, tensor.device) == (argument.dtype, argument.device)
        if is_inside and is_alike and not rest:
            return torch.as_strided(argument.detach(), tensor.shape, tensor.stride(), offset)
    return tensor


def _has_pointer(tensor: Tensor) -> bool:
    is_dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_conj() or tensor.is_neg())
    return guards.is_plain(tensor) and is_dense and not tensor.is_meta and memory.storage_identity(tensor) is not None


def sources(operator: Operator, flat: Flat, tensor: Tensor) -> list[Tensor]:
    """The arguments that are only read and have this tensor's storage, with the likeliest origin first."""
    found = [argument for argument in pick(flat, operator.signature.read_only) if shares_with([argument], tensor)]
    return sorted(found, key=lambda argument: (argument is not tensor, not _has_base_of(tensor, argument)))


def _has_base_of(tensor: Tensor, argument: Tensor) -> bool:
    return writes.base_of(transforms.innermost(tensor)) is writes.base_of(transforms.innermost(argument))


def shares_with(others: Sequence[Tensor], tensor: Tensor) -> bool:
    return any(not _storages(tensor).isdisjoint(_storages(other)) for other in others)


def _storages(tensor: Tensor) -> set[int | None]:
    """A subclass has those of its inner tensors, and its base stands for any that it does not show."""
    inner = transforms.innermost(tensor)
    if not subclasses.among([inner]):
        return {memory.storage_identity(inner)} - {None}
    return {id(writes.base_of(inner)), *map(memory.storage_identity, [inner, *inner_tensors(inner)])} - {None}


def inner_tensors(subclass: Tensor) -> list[Tensor]:
    """Without `__tensor_flatten__`, they are looked for among the attributes."""
    if tracing.is_wrapper(subclass):
        return memory.parts(subclass)
    return [value for value in _attributes(subclass).values() if isinstance(value, Tensor)]


def _attributes(subclass: Tensor) -> dict[str, object]:
    return {name: getattr(subclass, name, None) for name in (*vars(subclass), *getattr(subclass, "__slots__", ()))}


def has_same_layout(tensor: Tensor, other: Tensor) -> bool:
    """Apart from where they start."""
    if (tensor.dtype, tensor.device, tensor.layout) != (other.dtype, other.device, torch.strided):
        return False
    if other.layout is not torch.strided or tensor.is_nested or other.is_nested or tensor.dim() != other.dim():
        return False
    return all(tracing.surely(a == b) for a, b in zip(tensor.shape + tensor.stride(), other.shape + other.stride()))


def is_same_view(tensor: Tensor, other: Tensor) -> bool:
    """Whether two tensors of one storage have the same elements. For a subclass, its inner tensors tell."""
    first, second = transforms.innermost(tensor), transforms.innermost(other)
    if not subclasses.among([first, second]):
        return has_same_layout(tensor, other) and tracing.surely(tensor.storage_offset() == other.storage_offset())
    if not (type(first) is type(second) and _has_same_form(tensor, other) and _has_same_metadata(first, second)):
        return False
    pairs = list(zip(inner_tensors(first), inner_tensors(second)))
    return bool(pairs) and all(shares_with([a], b) and is_same_view(a, b) for a, b in pairs)


def _has_same_metadata(first: Any, second: Any) -> bool:
    if not tracing.is_wrapper(first):
        others = _attributes(second)
        return all(isinstance(value, Tensor) or value is others.get(name) for name, value in _attributes(first).items())
    with transforms.cleared():  # The metadata may hold `requires_grad`.
        return bool(first.detach().__tensor_flatten__() == second.detach().__tensor_flatten__())


def _has_same_form(tensor: Tensor, other: Tensor) -> bool:
    """A jagged tensor has no strides of its own."""
    return tensor.shape == other.shape if tensor.is_nested else has_same_layout(tensor, other)


def as_view_of(argument: Tensor, tensor: Tensor) -> Tensor | None:
    """`tensor`, which has the argument's storage, as a view that autograd knows of. None if it cannot be one."""
    if tensor is not argument and _has_base_of(tensor, argument):
        return tensor
    if (tensor.dtype, tensor.is_conj(), tensor.is_neg()) != (argument.dtype, argument.is_conj(), argument.is_neg()):
        return None
    if any(each.is_nested and each.layout is torch.strided for each in (tensor, argument)):
        return None
    is_subclass, is_batched = bool(subclasses.among([transforms.innermost(tensor)])), "Vmap" in transforms.kinds()
    can_stride_batch = is_batched and not (is_subclass or tracing.has_no_data([tensor]))
    is_batched_alike = not can_stride_batch or transforms.batch_levels(tensor) == transforms.batch_levels(argument)
    if tensor is argument or (is_same_view(tensor, argument) and is_batched_alike):
        return argument.view(argument.shape) if argument.is_nested else argument.view_as(argument)
    if can_stride_batch:
        return _as_view_of_batch(argument, tensor)
    if is_subclass and argument.is_inference() and not tracing.has_no_data([tensor]):
        return tensor  # Autograd knows of no view of an inference tensor.
    if is_subclass or is_batched:
        return None  # A wrapper's strides do not say where its data lies, nor a traced sample's where the batch does.
    return argument.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _as_view_of_batch(argument: Tensor, tensor: Tensor) -> Tensor | None:
    """The strides of a sample do not say where the batch lies, so the view is taken outside `vmap` where possible."""
    level = transforms.TransformLevel() if transforms.active() else None
    if level is not None and level.kind == "Vmap":
        (inner_argument, _), (inner, dim) = level.unbatch(argument), level.unbatch(tensor)
        with level.lowered():
            view = _as_view_of_batch(inner_argument, inner if dim is None else inner.movedim(dim, 0))
        return view if view is None or dim is None else level.batch(view)
    try:
        view = argument.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    except RuntimeError:  # Under a `vmap` further out, torch wants the batch to come first in memory.
        return None
    # Where all samples have one view of an argument that is not batched, this one is not batched either.
    return view if _batch_strides(view) == _batch_strides(tensor) else None


def _batch_strides(tensor: Tensor) -> list[tuple[int, int]]:
    """The size and stride of each dimension that steps through memory, batch dimensions included, sorted."""
    inner = transforms.innermost(tensor)
    return sorted((size, stride) for size, stride in zip(inner.shape, inner.stride()) if size > 1 and stride)


def refuse_view_of_written(operator: Operator, flat: Flat, tensor: Tensor) -> None:
    signature = operator.signature
    if shares_with(pick(flat, signature.scratch), tensor):
        raise ContractError(
            f"{operator.title} ({operator.definition.place}) returned a View of a workspace, whose contents mean "
            "nothing after the call.\nAnnotate that result Tensor, so that it is copied."
        )
    if shares_with(pick(flat, signature.mutable), tensor):
        raise ContractError(
            f"{operator.title} ({operator.definition.place}) returned a View of memory that it writes to.\n"
            "Annotate a written argument in the result as Mut[Tensor], and take the view outside the op."
        )


def view_result(operator: Operator, flat: Flat, position: int, tensor: Tensor) -> Tensor | None:
    """What the caller gets for a `View` result. None if that is no view of an argument."""
    refuse_view_of_written(operator, flat, tensor)
    signature, found = operator.signature, sources(operator, flat, tensor)
    if not found:
        return None
    if not autograd.is_inexact(tensor) and tensor.dtype is not found[0].dtype:
        return tensor  # as from `view(torch.int32)`, which autograd does not follow either
    view = as_view_of(found[0], tensor)
    has_gradient = position in signature.differentiable_returns and any(
        found[0] is argument for argument in pick(flat, signature.differentiable)
    )
    if view is None or not has_gradient:
        return None if view is None else view.detach()
    prepare_for_writes(operator, view, found[0])
    return view


def prepare_for_writes(operator: Operator, view: Tensor, *arguments: Tensor) -> None:
    """Decide what happens if a later write brings the first gradient into the memory of this view of an argument.

    The call has no node then, so autograd would differentiate the result as the plain view that it is. That is the op's
    derivative unless the op is a surrogate, whose view is therefore marked so that torch refuses. Any other view loses
    the mark that it has only because kernels run under `no_grad`.
    """
    if not view.requires_grad and not any(map(writes.is_restricted_view, arguments)):
        writes.set_restricted(view, operator.definition.options.surrogate)


def through_lazy_views(operator: Operator, flat: Flat, resolved: Flat, returns: Flat) -> Flat:
    """A kernel gets a resolved copy of a conjugate or negative view. Take its `View` results of the original again."""
    originals = dict(zip(map(id, tensors_in(resolved)), tensors_in(flat)))

    def again(position: int, result: Tensor) -> Tensor | None:
        plain = next(iter(sources(operator, resolved, result)), None)
        if plain is None or (original := originals[id(plain)]) is plain:
            return result
        if has_same_layout(result, plain) and not (result.is_conj() or result.is_neg()):
            return view_result(operator, flat, position, original)
        if (
            not has_same_layout(plain, original)
            or result.dtype is not plain.dtype
            or result.is_conj()
            or result.is_neg()
        ):
            raise ContractError(
                f"{operator.title} cannot return this View of a conjugate or negative view, since its kernel gets a "
                "copy of that.\nPass x.resolve_conj().resolve_neg()."
            )
        offset = original.storage_offset() + result.storage_offset()
        return view_result(operator, flat, position, original.as_strided(result.shape, result.stride(), offset))

    views = operator.signature.views
    with subclasses.as_kernel():
        return fill(returns, [again(at, result) for at in views for result in pick(returns, [at])], views)


def why_residual_is_copied(operator: Operator, flat: Flat, tensor: Tensor) -> tuple[str, str] | None:
    """For a residual that shares memory, and goes to a node: the reason for a copy and the remedy, if there is one."""
    definition, found = operator.definition, sources(operator, flat, tensor)
    if shares_with(pick(flat, operator.signature.scratch), tensor):
        return "it lies in a workspace", "Compute it into a new tensor"
    if shares_with(pick(flat, operator.signature.mutable), tensor):
        return "it shares memory with an argument that is written", "Name that argument's new value in backward"
    if not found:
        return "it shares memory with another result", "Name `result` in backward"
    if definition.may_overwrite_residuals:
        return "backward may overwrite it", "Name the argument in backward, and leave it out of the residuals"
    if found[0].is_inference() and not torch.is_inference_mode_enabled():
        return "autograd cannot save an inference tensor", "Make the argument outside inference mode"
    if writes.has_saved_tensor_hooks():
        return "it is saved through a hook, which hides later writes", "Name the argument in backward"
    return None


def shared_residual(operator: Operator, flat: Flat, tensor: Tensor) -> Tensor | None:
    """The residual with its argument's version counter, and no history."""
    found = sources(operator, flat, tensor)
    view = as_view_of(found[0], tensor) if found and guards.is_plain(found[0]) else None
    return None if view is None else view.detach()
