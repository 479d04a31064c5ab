"""The example model with the example library's kernels: as plain functions, as declop ops and as custom_ops.

The model has the shape of SmolLM2-135M and random weights, so nothing is downloaded.
"""

import functools
import sys
from pathlib import Path

import torch
from torch import Tensor
from torch.library import custom_op
from transformers import LlamaConfig, LlamaForCausalLM

from declop._dispatch import kernels
from declop._op import operator_of

from .timing import interleaved, side_by_side

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))

from fusedops.llama import FusedLlama, ops_for

PROMPT = 16


def _config(layers):
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    return LlamaConfig(vocab_size=49152, num_hidden_layers=layers, tie_word_embeddings=True, **sizes)


OPS = ops_for(_config(1))


def _choosing(op):
    """The op's CPU kernels as one plain function. It asks the same predicates as the op, in the same order."""
    found = [(k.when, k.method.function) for k in kernels.candidates(operator_of(op), "CPU")]

    def run(*arguments):
        for when, kernel in found:
            if when is None or when(op, *arguments):
                return kernel(op, *arguments)
        return op.forward(*arguments)

    return run


_norm, _rotary, _attention, _swiglu, _cache_write = map(_choosing, OPS[:5])


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> Tensor:
    return _norm(x, residual, weight).result


def rotary(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> None:
    _rotary(q, k, cos, sin)


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return _attention(q, k, v).result[0]


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return _swiglu(gate, up)


def cache_write(key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor) -> None:
    _cache_write(key, value, key_cache, value_cache, slots)


def _as_custom_op(function, written=()):
    op = custom_op(f"peer_model::{function.__name__}", function, mutates_args=written)
    returns = function.__annotations__["return"]
    op.register_fake(lambda first, *rest: None if returns is None else first.new_empty(first.shape))
    return op


def _ops(add_rms_norm, rotary, attend, swiglu, cache_write):
    return OPS._replace(
        add_rms_norm=add_rms_norm,
        rotary=rotary,
        attention=lambda q, k, v: (attend(q, k, v), None),
        swiglu=swiglu,
        cache_write=cache_write,
    )


_WRITTEN = {
    add_rms_norm: ["residual"],
    rotary: ["q", "k"],
    attend: [],
    swiglu: [],
    cache_write: ["key_cache", "value_cache"],
}
CONTESTANTS = {
    "plain": _ops(*_WRITTEN),
    "declop": OPS,
    "custom_op": _ops(*(_as_custom_op(function, written) for function, written in _WRITTEN.items())),
}


def _steps(layers, wrap=lambda model: model):
    """For each contestant, a function that decodes the token after the prompt."""
    torch.manual_seed(0)
    stock = LlamaForCausalLM(_config(layers)).eval()
    prompt, token = torch.arange(PROMPT)[None], torch.tensor([[7]])
    steps = {}
    for name, ops in CONTESTANTS.items():
        model = FusedLlama(stock, ops)
        cache = model.new_cache(1, 2 * PROMPT)
        model(prompt, cache)
        steps[name] = lambda run=wrap(model), cache=cache: run(token, cache, PROMPT)  # noqa: B008
    return steps


@torch.no_grad()
def decoding(rounds, layers):
    steps = _steps(layers)
    for step in steps.values():
        torch.testing.assert_close(step(), steps["plain"]())
    return interleaved(steps, rounds, calls=1)


@torch.no_grad()
def compiling(rounds, layers):
    """With Inductor. The graph caches are off, and a first run that is not counted fills that of C++ kernels."""
    steps = _steps(layers, lambda model: torch.compile(model, fullgraph=True))

    def afresh(step):
        torch.compiler.reset()
        step()

    contestants = {name: functools.partial(afresh, steps[name]) for name in ("declop", "custom_op")}
    inductor = torch._inductor.config.patch(fx_graph_cache=False, compile_threads=1)
    with inductor, torch._functorch.config.patch(enable_autograd_cache=False):
        return side_by_side(contestants, rounds)
