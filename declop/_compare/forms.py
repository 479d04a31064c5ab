"""Comparing a kernel's results with its fake's: structure, shapes, dtypes, devices, layouts and strides."""

from __future__ import annotations

import torch
from torch import Tensor

from .._torch import checking
from .named import Outputs
from .tensors import short


def differs_from_fake(real: Outputs, fake: Outputs) -> str | None:
    if list(real) != list(fake):
        return f"the kernel gives {', '.join(real) or 'nothing'}, but the fake gives {', '.join(fake) or 'nothing'}"
    sizes = checking.Sizes()
    found = (_differs(name, real[name], fake[name], sizes) for name in real)
    return next(filter(None, found), None)


def _differs(name: str, real: object, fake: object, sizes: checking.Sizes) -> str | None:
    def against(aspect: str, actual: object, promised: object) -> str:
        return f"{name} has the {aspect} {actual}, but the fake gives {promised}"

    if not (isinstance(real, Tensor) and isinstance(fake, Tensor)):
        if isinstance(real, Tensor) or isinstance(fake, Tensor):
            return against("type", *("Tensor" if isinstance(v, Tensor) else type(v).__name__ for v in (real, fake)))
        return None if sizes.admits(fake, real) else against("value", real, sizes.show(fake))
    if real.is_nested or fake.is_nested:
        return None if real.is_nested == fake.is_nested else against("nesting", real.is_nested, fake.is_nested)
    if real.dim() != fake.dim() or not all(map(sizes.admits, fake.shape, real.shape)):
        return against("shape", list(real.shape), f"[{', '.join(map(sizes.show, fake.shape))}]")
    forms = [(short(tensor.dtype), tensor.device, tensor.layout) for tensor in (real, fake)]
    for aspect, actual, promised in zip(("dtype", "device", "layout"), *forms):
        if actual != promised:
            return against(aspect, actual, promised)
    if real.layout is torch.strided and real.numel():
        steps = zip(real.shape, real.stride(), fake.stride())
        if not all(size == 1 or sizes.admits(promised, actual) for size, actual, promised in steps):
            return against("strides", list(real.stride()), f"[{', '.join(map(sizes.show, fake.stride()))}]")
    return None
