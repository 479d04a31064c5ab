"""Compiling a stock Llama through a Fuser, against compiling the same model with the ops placed by hand.

The layers have the shape of SmolLM2-135M. The vocabulary and the batch are small, so that running takes little time.
"""

import copy
import sys
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

import declop

from .timing import side_by_side

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))

from fusedops import RMSNorm, SwiGLU


class Norm(LlamaRMSNorm):
    def forward(self, x):
        return RMSNorm(eps=self.variance_epsilon)(x, self.weight)


class MLP(LlamaMLP):
    def forward(self, x):
        return self.down_proj(SwiGLU.apply(self.gate_proj(x), self.up_proj(x)))


def contestants(layers, backend):
    """Each compiles the forward and the backward pass afresh, and returns the logits. Making the Fuser is counted."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    stock, tokens = LlamaForCausalLM(LlamaConfig(vocab_size=64, num_hidden_layers=layers, **sizes)), torch.arange(16)
    edited = copy.deepcopy(stock)
    for module in edited.modules():
        module.__class__ = {LlamaRMSNorm: Norm, LlamaMLP: MLP}.get(type(module), type(module))

    def step(model, backend):
        torch.compiler.reset()
        logits = torch.compile(model, backend=backend, fullgraph=True)(tokens[None], use_cache=False).logits
        torch.autograd.grad(logits.sum(), list(model.parameters()))
        return logits

    def fused():
        fuser = declop.Fuser(RMSNorm, SwiGLU, backend=backend)
        logits = step(stock, fuser)
        assert list(fuser.counts.values()) == [2 * layers + 1, layers], str(fuser)
        return logits

    return {"declop": fused, "by hand": lambda: step(edited, backend)}


def compiling(rounds, layers, backend):
    """The graph caches are off, and a first run that is not counted fills that of C++ kernels."""
    inductor = torch._inductor.config.patch(fx_graph_cache=False, compile_threads=1)
    with inductor, torch._functorch.config.patch(enable_autograd_cache=False):
        return side_by_side(contestants(layers, backend), rounds)
