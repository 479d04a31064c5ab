"""Replace the normalisation and the activation of a real Llama with declop ops, and compare it with the stock model.

python examples/swap_layers.py [--backend aot_eager] [--layers 4]
"""

import collections
import copy
import sys

import numpy as np
import torch
from common import TEXT, command_line, difference, load, report
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from declop import Op


class RMSNorm(Op, namespace="llama"):
    """Scale each row of x to unit root mean square, times weight."""

    eps: float = 1e-6

    def forward(self, x: Tensor, weight: Tensor) -> Tensor:
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.eps) * weight

    def cpu(self, x: Tensor, weight: Tensor) -> Tensor:
        """NumPy stands for any code that neither autograd nor a compiler can see into."""
        rows = x.numpy()
        return torch.from_numpy(rows / np.sqrt(np.square(rows).mean(-1, keepdims=True) + self.eps) * weight.numpy())

    def backward(self, grad: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        rstd = torch.rsqrt(x.square().mean(-1, keepdim=True) + self.eps)
        normed, scaled = x * rstd, grad * weight
        grad_x = rstd * (scaled - normed * (scaled * normed).mean(-1, keepdim=True))
        return grad_x, (grad * normed).sum_to_size(weight.shape)


class SiLU(Op, namespace="llama", name="silu"):
    """x * sigmoid(x)."""

    def forward(self, x: Tensor) -> Tensor:
        return x * x.sigmoid()

    def cpu(self, x: Tensor) -> Tensor:
        with np.errstate(over="ignore"):
            return torch.from_numpy(x.numpy() / (1 + np.exp(-x.numpy())))

    def backward(self, grad: Tensor, x: Tensor) -> Tensor:
        opening = x.sigmoid()
        return grad * opening * (1 + x * (1 - opening))


class Norm(nn.Module):
    def __init__(self, stock: LlamaRMSNorm) -> None:
        super().__init__()
        self.op, self.weight = RMSNorm(eps=stock.variance_epsilon), stock.weight

    def forward(self, x: Tensor) -> Tensor:
        return self.op(x, self.weight)


def swap(model: nn.Module) -> nn.Module:
    """Put the ops into a model, in place."""
    for module in list(model.modules()):
        for name, child in module.named_children():
            if isinstance(child, LlamaRMSNorm):
                setattr(module, name, Norm(child))
        if isinstance(module, LlamaMLP):
            del module.act_fn
            module.act_fn = SiLU()
    return model


class Logits(nn.Module):
    """A model that takes a tensor and returns one."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(tokens, use_cache=False).logits


def logits_and_gradients(model: nn.Module, tokens: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
    logits = model(tokens)
    loss = nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())
    return logits.detach(), torch.autograd.grad(loss, list(model.parameters()))


def compare(model: nn.Module, tokens: Tensor, backend: str) -> bool:
    """Print how far the model with the ops is from the stock one. True if they match."""
    stock, ours = Logits(model), Logits(swap(copy.deepcopy(model)))
    logits, gradients = logits_and_gradients(stock, tokens)
    passed = []
    for mode, candidate in [("eager", ours), (backend, torch.compile(ours, backend=backend, fullgraph=True))]:
        our_logits, our_gradients = logits_and_gradients(candidate, tokens)
        passed.append(report(f"logits, {mode}", difference([our_logits], [logits])))
        passed.append(report(f"{len(gradients)} gradients, {mode}", difference(our_gradients, gradients)))

    program = torch.export.export(ours, (tokens,))
    passed.append(report("logits, exported", difference([program.module()(tokens)], [logits])))
    calls = collections.Counter(str(node.target) for node in program.graph.nodes)
    layers = model.config.num_hidden_layers
    for name, expected in [("llama.rms_norm.default", 2 * layers + 1), ("llama.silu.default", layers)]:
        print(f"The exported graph calls {name} {calls[name]} times, of {expected} expected.")
        passed.append(calls[name] == expected)
    return all(passed)


if __name__ == "__main__":
    parser = command_line(__doc__)
    parser.add_argument("--backend", default="inductor", help="for torch.compile (default: %(default)s)")
    options = parser.parse_args()
    model, tokenizer = load(options)
    sys.exit(0 if compare(model, tokenizer(TEXT, return_tensors="pt").input_ids[:, :32], options.backend) else 1)
