import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypedDict

import torch
from torch import Tensor
from typing_extensions import assert_type

from declop import Mut, NoGrad, Op, Opaque


class Found(NamedTuple):
    values: Tensor
    indices: NoGrad[Tensor]


@dataclasses.dataclass
class Cache:
    keys: Tensor
    length: int


class Extras(TypedDict):
    bias: Tensor


class Search(Op):
    def forward(self, cache: Cache, queries: Sequence[Tensor], extras: Extras, dtype: torch.dtype) -> Found:
        return Found(cache.keys, queries[0])


class Fill(Op):
    def forward(self, out: Mut[Tensor], more: Mut[list[Tensor]], source: Opaque[Callable[[], float]]) -> None:
        assert_type(out, Tensor)
        assert_type(more, list[Tensor])
        assert_type(source(), float)


class Step(Op):
    def forward(self, x: Mut[Tensor], mask: NoGrad[Tensor | None]) -> dict[str, list[Tensor]]:
        return {"x": [x]}


def structures(x: Tensor) -> None:
    found = assert_type(Search.apply(Cache(x, 1), (x, x), {"bias": x}, torch.half), Found)
    assert_type(found.indices, Tensor)
    assert_type(Step()(x, None), dict[str, list[Tensor]])
    Fill.apply(x, [x], lambda: 1.0)

    Search.apply((x, 1), [x], {"bias": x}, torch.half)  # error
    Search.apply(Cache(x, 1), [1], {"bias": x}, torch.half)  # error
    Search.apply(Cache(x, 1), [x], {"scale": x}, torch.half)  # error
    Search.apply(Cache(x, 1), [x], {"bias": x}, "half")  # error
    Fill.apply(x, x, lambda: 1.0)  # error
    Fill.apply(x, [x], 1.0)  # error
    Fill()(x, [x], lambda: 1.0).sum()  # error
