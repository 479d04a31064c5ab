"""Kernels here each return a number of their own, so that a result shows which one ran."""

import importlib
import textwrap

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import declop

HEADER = "import torch\nfrom torch import Tensor\nimport declop\nfrom declop import Op\n"


class Watching(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **(kwargs or {}))


class Wrapped(torch.Tensor):
    def __new__(cls, inner):
        made = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        made.inner = inner
        return made

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(Wrapped, lambda tensor: tensor.inner, (args, kwargs or {}))
        return tree_map_only(torch.Tensor, cls, func(*args, **kwargs))


def ran(cls, x=None):
    """The number that a one-tensor op gives, which must be the same by every way of calling it."""
    x = torch.zeros(1) if x is None else x
    results = [cls.apply(x), cls()(x), declop.info(cls).overload(x)]
    with torch.inference_mode():
        results += [cls.apply(x), declop.info(cls).overload(x)]
    with Watching():
        results.append(cls.apply(x))
    numbers = {result.flatten()[0].item() for result in results}
    assert len(numbers) == 1, results
    return numbers.pop()


def gradient(function, x=None):
    x = (torch.ones(1) if x is None else x).detach().requires_grad_()
    return torch.autograd.grad(function(x).sum(), x)[0]


def compiled(function):
    return torch.compile(function, backend="aot_eager", fullgraph=True)


def write(path, source, header=HEADER):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(header + textwrap.dedent(source))
    importlib.invalidate_caches()
    return path
