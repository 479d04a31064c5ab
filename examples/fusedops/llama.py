"""Run a transformers Llama on these ops."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import declop

from . import AddRMSNorm, Attention, CacheWrite, LinearCrossEntropy, Rotary, SwiGLU

PIECE = 1024
"""How many tokens of a long prompt pass through an MLP at once."""


class Ops(NamedTuple):
    """What the model calls. Any callable that behaves like the op will do."""

    add_rms_norm: Callable[[Tensor, Tensor, Tensor], Tensor]
    rotary: Callable[[Tensor, Tensor, Tensor, Tensor], None]
    attention: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor | None]]
    swiglu: Callable[[Tensor, Tensor], Tensor]
    cache_write: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], None]
    linear_cross_entropy: Callable[[Tensor, Tensor, Tensor], Tensor]


def ops_for(config: Any, *, training: bool = False) -> Ops:
    attention = Attention(window=(None, 0), dropout=config.attention_dropout if training else 0.0)
    return Ops(AddRMSNorm(eps=config.rms_norm_eps), Rotary(), attention, SwiGLU(), CacheWrite(), LinearCrossEntropy())


class PagedCache(NamedTuple):
    keys: list[Tensor]
    """For each layer, [pages, page_size, heads, width]."""
    values: list[Tensor]
    pages: Tensor
    """For each sequence, the pages that hold it, in order."""


class FusedLlama(nn.Module):
    """A `LlamaForCausalLM` with its layers run by `ops`. It shares the parameters, and leaves the model as it is.

    The sequences of a batch have one length: there is no padding mask. Attention dropout follows the mode that the
    model has when it is wrapped.
    """

    def __init__(self, model: Any, ops: Ops | None = None) -> None:
        super().__init__()
        if model.config.hidden_act != "silu":
            raise ValueError(f"FusedLlama takes a model whose activation is silu, but got {model.config.hidden_act}.")
        self.body: Any = model.model
        self.head: Any = model.lm_head
        self.ops = ops or ops_for(model.config, training=model.training)

    def forward(self, tokens: Tensor, cache: PagedCache | None = None, start: int = 0) -> Tensor:
        """The logits of [batch, length] tokens. With a cache, they follow the `start` tokens that it holds."""
        logits: Tensor = self.head(self.hidden(tokens, cache, start))
        return logits

    def loss(self, tokens: Tensor, labels: Tensor) -> Tensor:
        """The loss of predicting each label from the tokens before it. A label of -100 does not count."""
        hidden = self.hidden(tokens)[:, :-1]
        return self.ops.linear_cross_entropy(hidden.flatten(0, 1), self.head.weight, labels[:, 1:].flatten())

    @torch.no_grad()
    def generate(self, prompt: Tensor, count: int) -> Tensor:
        """The prompt, followed by `count` tokens that are chosen greedily."""
        cache, pieces, start = self.new_cache(len(prompt), prompt.shape[1] + count), [prompt], 0
        for _ in range(count):
            hidden = self.hidden(pieces[-1], cache, start)
            start += pieces[-1].shape[1]
            pieces.append(self.head(hidden[:, -1:]).argmax(-1))
        return torch.cat(pieces, 1)

    def new_cache(self, batch: int, capacity: int, page_size: int = 16) -> PagedCache:
        layers, like, count = self.body.layers, self.head.weight, -(-capacity // page_size)
        shape = batch * count, page_size, self.body.config.num_key_value_heads, layers[0].self_attn.head_dim
        # The sequences take pages in turn, as they would from a free list while growing together.
        pages = torch.arange(batch * count, device=like.device).view(count, batch).T.contiguous()
        return PagedCache([like.new_zeros(shape) for _ in layers], [like.new_zeros(shape) for _ in layers], pages)

    def hidden(self, tokens: Tensor, cache: PagedCache | None = None, start: int = 0) -> Tensor:
        ops, stop, x = self.ops, start + tokens.shape[1], self.body.embed_tokens(tokens)
        positions = torch.arange(start, stop, device=tokens.device)
        cos, sin = (t[0, :, : t.shape[2] // 2].contiguous() for t in self.body.rotary_emb(x, positions[None]))
        if cache is not None:
            size = cache.keys[0].shape[1]
            slots = (cache.pages[:, positions // size] * size + positions % size).flatten()
            used = cache.pages[:, : (stop + size - 1) // size]

        residual = torch.zeros_like(x)
        for index, layer in enumerate(self.body.layers):
            attention, mlp = layer.self_attn, layer.mlp
            x, residual = self._add_and_normalize(x, residual, layer.input_layernorm)
            projections = attention.q_proj, attention.k_proj, attention.v_proj
            q, k, v = (project(x).unflatten(2, (-1, attention.head_dim)) for project in projections)
            ops.rotary(q, k, cos, sin)
            if cache is not None:
                ops.cache_write(k.flatten(0, 1), v.flatten(0, 1), cache.keys[index], cache.values[index], slots)
                k, v = (store[index][used].flatten(1, 2)[:, :stop] for store in (cache.keys, cache.values))
            x = ops.attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))[0]
            x = attention.o_proj(x.transpose(1, 2).flatten(2))
            x, residual = self._add_and_normalize(x, residual, layer.post_attention_layernorm)
            x = mlp.down_proj(self._gated(mlp, x))
        return self._add_and_normalize(x, residual, self.body.norm)[0]

    def _gated(self, mlp: Any, x: Tensor) -> Tensor:
        """A long prompt goes piece by piece, straight into the result. Neither projection is ever there in full."""
        swiglu = self.ops.swiglu
        is_eager_inference = not (torch.is_grad_enabled() or torch.compiler.is_compiling())
        if not (is_eager_inference and x.shape[1] > PIECE and isinstance(swiglu, declop.Op)):
            return swiglu(mlp.gate_proj(x), mlp.up_proj(x))
        gated = x.new_empty(*x.shape[:2], mlp.up_proj.out_features)
        for rows, target in zip(x.flatten(0, 1).split(PIECE), gated.flatten(0, 1).split(PIECE)):
            declop.into(target, swiglu)(mlp.gate_proj(rows), mlp.up_proj(rows))
        return gated

    def _add_and_normalize(self, x: Tensor, residual: Tensor, norm: Any) -> tuple[Tensor, Tensor]:
        """The sum goes into x, which becomes the residual. The last backward pass still needs the old residual, so a
        write to that one would cost a copy of it."""
        total = x.to(residual.dtype)
        return self.ops.add_rms_norm(residual, total, norm.weight), total
