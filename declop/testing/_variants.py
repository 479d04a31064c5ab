"""Other inputs that are as valid as a sample. Integer tensors keep their values, since they may be indices."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping

import torch
from torch import Tensor

from .._compare.closeness import floating, noise_like
from .._compare.named import Inputs
from .._compare.tensors import is_dense, is_inexact, short
from .._torch.accelerators import widest_dtype

FLOATS = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
_FILLABLE = (torch.bool, torch.int8, torch.uint8, torch.float8_e4m3fn, torch.float8_e5m2)


def mapped(inputs: Inputs, function: Callable[[Tensor], Tensor], names: Iterable[str] | None = None) -> Inputs:
    chosen = inputs if names is None else names
    return inputs | {name: function(inputs[name]) for name in chosen if is_dense(inputs[name])}


def differs(first: Inputs, second: Inputs) -> bool:
    return any(first[name] is not second[name] for name in first)


def contiguous(inputs: Inputs) -> Inputs:
    return mapped(inputs, lambda tensor: tensor.clone(memory_format=torch.contiguous_format))


def noise_for(tensor: Tensor, seed: int) -> Tensor:
    """Noise that keeps a symmetric matrix symmetric, as the op may rely on that."""
    noise = noise_like(tensor, seed)
    is_square = tensor.dim() >= 2 and tensor.shape[-1] == tensor.shape[-2] > 1
    if is_square and torch.allclose(tensor, tensor.mH) and not (tensor == tensor[..., :1, :1]).all():
        return (noise + noise.mH) / 2
    return noise


def shrunk(inputs: Inputs, seed: int, by: float = 0.25, only: str | None = None) -> Inputs:
    """Other values of the same signs and no larger. Whole numbers stay: they are masks, counts or positions."""
    names = [name for name in floating(inputs) if inputs[name].is_complex() or inputs[name].frac().nan_to_num(0).any()]
    names = [name for name in names if only in (None, name)]
    factors = {name: 1 - by * (1 + noise_for(inputs[name], seed + i).real) / 2 for i, name in enumerate(names)}
    return inputs | {name: torch.empty_like(inputs[name]).copy_(inputs[name] * factors[name]) for name in names}


def other_values(inputs: Inputs) -> Iterator[tuple[str, Inputs]]:
    """Values that take other branches. The op may refuse them."""
    names = floating(inputs)
    if names:
        yield "the floating arguments times -4", mapped(inputs, lambda tensor: tensor * -4, names)
        yield "zeros for the floating arguments", mapped(inputs, torch.zeros_like, names)


def _surrounded(tensor: Tensor, size: int, strides: Iterable[int], offset: int) -> Tensor:
    """The values as a view of a larger buffer. What lies between is wrong, but harmless if it is read as an index."""
    buffer = tensor.new_empty(size)
    if tensor.numel():
        buffer.copy_(torch.full((), 3.0) if is_inexact(tensor) else tensor.flatten()[-1])
    return buffer.as_strided(tensor.shape, list(strides), offset).copy_(tensor)


def _strides(shape: Iterable[int]) -> tuple[int, ...]:
    return torch.empty(list(shape), device="meta").stride()


def transposed(tensor: Tensor) -> Tensor:
    order = list(range(tensor.dim()))[::-1]
    return tensor.permute(order).contiguous().permute(order) if sum(n > 1 for n in tensor.shape) > 1 else tensor


def strided(tensor: Tensor) -> Tensor:
    steps = [2 * step for step in _strides(tensor.shape)]
    return _surrounded(tensor, 2 * tensor.numel(), steps, 0) if tensor.numel() > 1 else tensor


def sliced(tensor: Tensor) -> Tensor:
    """Rows with a gap after each, as in one part of a split."""
    if tensor.dim() < 2 or tensor.numel() <= tensor.shape[-1]:
        return tensor
    wider = [*tensor.shape[:-1], tensor.shape[-1] + 16]
    return _surrounded(tensor, tensor.numel() // tensor.shape[-1] * wider[-1], _strides(wider), 0)


def offset(tensor: Tensor) -> Tensor:
    """The start stays aligned for vector loads."""
    start = 64 // tensor.itemsize
    return _surrounded(tensor, tensor.numel() + start, _strides(tensor.shape), start)


def expanded(tensor: Tensor) -> Tensor:
    """The first row, in place of every row."""
    dim = next((dim for dim, size in enumerate(tensor.shape) if size > 1), None)
    if dim is None or not (is_inexact(tensor) and tensor.numel()):
        return tensor
    return tensor.narrow(dim, 0, 1).contiguous().expand(tensor.shape)


LAYOUTS = {layout.__name__: layout for layout in (transposed, strided, sliced, offset, expanded)}


def laid_out(inputs: Inputs, layout: str, written: Iterable[str] = (), only: str | None = None) -> Inputs:
    """The inputs in one of the LAYOUTS. A `written` one is never expanded, since its elements would overlap."""
    names = [name for name in inputs if only in (None, name) and not (layout == "expanded" and name in written)]
    names = [name for name in names if inputs[name].itemsize > 1 or inputs[name].dtype in _FILLABLE]
    return mapped(inputs, LAYOUTS[layout], names)


def in_other_dtypes(inputs: Inputs) -> Iterator[tuple[str, Inputs, Inputs]]:
    """For each other floating dtype: its name, the inputs in it, and those same values in the sample's dtype."""
    own = next((t.dtype for t in inputs.values() if is_dense(t) and t.dtype in FLOATS), None)
    names = [name for name, tensor in inputs.items() if is_dense(tensor) and tensor.dtype is own]
    for dtype in FLOATS if own else ():
        if dtype is not own and all(dtype.itemsize <= widest_dtype(inputs[name]).itemsize for name in names):
            converted = {name: inputs[name].to(dtype) for name in names}
            yield short(dtype), inputs | converted, inputs | {name: t.to(own) for name, t in converted.items()}


def _resized(tensor: Tensor, sizes: Mapping[int, int]) -> Tensor:
    """Longer by repeating its last entry, which keeps indices valid and sorted data sorted."""
    for dim, size in enumerate(tensor.shape):
        if size in sizes:
            tensor = tensor.index_select(dim, torch.arange(sizes[size], device=tensor.device).clamp(max=size - 1))
    return tensor


def with_sizes(inputs: Inputs, sizes: Mapping[int, int]) -> Inputs:
    """Every dimension whose size is a key, at the size that it maps to."""
    return mapped(inputs, lambda tensor: _resized(tensor, sizes))


def emptied(inputs: Inputs) -> Iterator[Inputs]:
    """Guesses at a batch of no rows: the first dimension of one tensor, and of those that seem to share it."""
    shapes = {name: tensor.shape for name, tensor in inputs.items() if is_dense(tensor) and tensor.dim()}
    groups: list[tuple[str, ...]] = []
    # A batch comes first, unless it is one of indices. An emptied weight is invalid, and not every op checks that.
    for first in [*list(shapes)[:1], *(name for name in shapes if not is_inexact(inputs[name]))][:3]:
        shape = shapes[first]
        alike = tuple(name for name in shapes if shapes[name][0] == shape[0])
        groups += [alike, tuple(name for name in alike if shapes[name] == shape), (first,)]
    for names in dict.fromkeys(groups):
        yield mapped(inputs, lambda tensor: tensor[:0].clone(), names)
