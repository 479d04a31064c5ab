"""Bodies from torch's own database of operators and sample inputs.

Importing the database changes global settings of torch, so pytest's own process never imports this module.
"""

import importlib.util
import itertools
import random

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from .bodies import Body, Discard, differentiable

op_db = []
if importlib.util.find_spec("expecttest"):  # The database needs it, and `make test-gpu` does without it.
    from torch.testing._internal.common_methods_invocations import op_db

LARGEST_INPUT = 400
# These round to a lower precision, or read memory outside their argument.
UNSUITABLE = ("bfloat16", "half", "chalf", "float", "cfloat", "to", "as_strided")


def _suitable(info):
    names = getattr(getattr(info.op, "__code__", None), "co_names", ())
    is_random = "wrapper_set_seed" in names
    has_derivatives = info.supports_autograd and info.supports_gradgrad and info.supports_fwgrad_bwgrad
    return has_derivatives and not is_random and info.name not in UNSUITABLE and "as_strided_" not in info.name


OPINFOS = {f"torch.{info.full_name}": info for info in op_db if _suitable(info)}


def supports(name, dtype, device):
    return dtype in OPINFOS[name].supported_backward_dtypes(torch.device(device).type)


def _tensors(sample):
    return [leaf for leaf in tree_leaves((sample.input, sample.args, sample.kwargs)) if isinstance(leaf, Tensor)]


def _usable(sample, alike):
    tensors = _tensors(sample)
    forms = [(t.shape, t.dtype) for t in tensors if t.requires_grad][:2]
    small = all(t.layout == torch.strided and t.numel() <= LARGEST_INPUT for t in tensors)
    return small and forms and (not alike or forms[0] == forms[-1])


def body(name, seed, dtype, device, alike):
    """The first two differentiable tensors of a sample become x and y. Any others are constants of the body.

    With `alike`, x and y have one shape and dtype, so that they can share memory.
    """
    info, rng = OPINFOS[name], random.Random(seed)
    torch.manual_seed(seed)
    samples = itertools.islice(info.sample_inputs(device, dtype, requires_grad=True), 40)
    samples = [sample for sample in samples if _usable(sample, alike)]
    if not samples:
        raise Discard("the OpInfo has no suitable sample")
    sample = rng.choice(samples)
    leaves, spec = tree_flatten((sample.input, sample.args, sample.kwargs))
    places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor) and leaf.requires_grad][:2]
    leaves = [leaf.detach() if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    op, unary = info.op, len(places) == 1

    def fn(x, y):
        filled = list(leaves)
        filled[places[0]] = x * y if unary else x
        if not unary:
            filled[places[1]] = y
        first, args, kwargs = tree_unflatten(filled, spec)
        result = op(first, *args, **kwargs)
        return tuple(result[:3]) if isinstance(result, (tuple, list)) else result

    x = leaves[places[0]]
    y = torch.ones_like(x) if unary else leaves[places[1]]
    before = [tensor.clone() for tensor in _tensors(sample)]
    results = tree_leaves(fn(x, y))
    if not all(map(torch.equal, before, _tensors(sample))):
        raise Discard("the OpInfo writes to its arguments")
    if not all(isinstance(r, Tensor) and r.layout == torch.strided for r in results) or not differentiable(results):
        raise Discard("the OpInfo returns no strided floating tensor")
    return Body(fn, [(x, y), (x * 0.96875, y)])
