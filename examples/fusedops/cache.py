"""An op that writes to part of a large tensor, and has no gradient."""

from collections.abc import Iterator

import torch
from torch import Tensor

from declop import Mut, NoGrad, Op, Unsupported

from . import backends
from ._common import bad_shapes


def _cpp_serves(op: Op, key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor) -> object:
    if not (key_cache.is_contiguous() and value_cache.is_contiguous()):
        return Unsupported("a cache that is not contiguous would be copied whole")
    return backends.cpp_serves(op, key, value, key_cache, value_cache)


class CacheWrite(Op):
    """Store each token's key and value at its slot: page * page_size + place. A negative slot marks padding.

    key and value are [tokens, heads, width], and the caches are [pages, page_size, heads, width].
    """

    def forward(
        self,
        key: NoGrad[Tensor],
        value: NoGrad[Tensor],
        key_cache: Mut[NoGrad[Tensor]],
        value_cache: Mut[NoGrad[Tensor]],
        slots: Tensor,
    ) -> None:
        self.validate(key, value, key_cache, value_cache, slots)
        real = slots >= 0
        places = slots[real] // key_cache.shape[1], slots[real] % key_cache.shape[1]
        key_cache[places], value_cache[places] = key[real], value[real]

    @backends.cpp_kernel(when=_cpp_serves)
    def cpp(self, key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor) -> None:
        self.validate(key, value, key_cache, value_cache, slots)
        backends.cpp.scatter_rows(key, key_cache, slots)
        backends.cpp.scatter_rows(value, value_cache, slots)

    def validate(self, key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor) -> None:
        fits = key.dim() == 3 and key.shape == value.shape and key_cache.shape == value_cache.shape
        if not (fits and key_cache.shape[2:] == key.shape[1:] and slots.shape == key.shape[:1]):
            expected = "[tokens, heads, width] twice, [pages, page_size, heads, width] twice, and slots as [tokens]"
            raise bad_shapes(self, expected, key, value, key_cache, value_cache, slots)
        if slots.dtype is not torch.int64:
            raise TypeError(f"CacheWrite takes slots in int64, but got {slots.dtype}.")

    def samples(self, device: torch.device) -> Iterator[tuple[Tensor, ...]]:
        tensors = (torch.randn(shape, device=device) for shape in 2 * [(4, 2, 5)] + 2 * [(3, 6, 2, 5)])
        yield *tensors, torch.tensor([7, -1, 0, 17], device=device)
