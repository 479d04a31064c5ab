"""A Fuser puts the example library's ops into unmodified transformers models, tiny and with random weights."""

import copy

import pytest
import torch
from fusedops import RMSNorm, SwiGLU
from torch.testing import assert_close

from declop import Fuser

transformers = pytest.importorskip("transformers")


def tiny(family):
    sizes = {"hidden_size": 24, "intermediate_size": 40, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = getattr(transformers, f"{family}Config")(
        vocab_size=50, num_hidden_layers=1, head_dim=6, initializer_range=0.3, rms_norm_eps=0.01, **sizes
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        if "norm" in name:
            torch.nn.init.uniform_(parameter, 0.5, 1.5)
    return model


def logits_and_gradients(model, tokens):
    output = model(tokens, labels=tokens)
    return [output.logits, *torch.autograd.grad(output.loss, list(model.parameters()))]


def distance(actual, expected):
    return max(((a.float() - e).norm() / e.norm()).item() for a, e in zip(actual, expected, strict=True))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("family, norms, gates", [("Llama", 3, 1), ("Qwen3", 5, 1), ("Gemma", 3, 0)])
def test_every_norm_and_silu_gate_is_fused(family, norms, gates, dtype):
    model, tokens, fuser = tiny(family).to(dtype), torch.randint(50, (2, 11)), Fuser(RMSNorm, SwiGLU, backend="eager")
    assert sum("RMSNorm" in type(module).__name__ for module in model.modules()) == norms
    actual = logits_and_gradients(torch.compile(model, backend=fuser, fullgraph=True), tokens)
    expected = logits_and_gradients(model, tokens)

    assert fuser.counts == {"fusedops::rms_norm": norms, "fusedops::swiglu": gates}
    misses = [line.split(": ")[1] for line in str(fuser).splitlines() if "left alone at" in line]
    assert misses == ["forward calls silu, and the code gelu"] * (family == "Gemma")
    if dtype is torch.float32:
        assert_close(actual, expected)
    else:
        # The ops round in other places than the stock code, but must be about as near to the float32 values.
        exact = logits_and_gradients(copy.deepcopy(model).float(), tokens)
        assert_close(actual, expected, rtol=0.1, atol=0.1)
        assert distance(actual, exact) < 1.5 * distance(expected, exact) < 0.1


def test_an_exported_model_at_any_length():
    model, tokens, fuser = tiny("Qwen3").eval(), torch.randint(50, (2, 11)), Fuser(RMSNorm, SwiGLU)
    shapes = {"input_ids": {1: torch.export.Dim.AUTO}, "use_cache": None}
    program = fuser.apply(torch.export.export(model, (tokens,), {"use_cache": False}, dynamic_shapes=shapes))
    assert list(fuser.counts.values()) == [5, 1], str(fuser)
    assert_close(program.module()(tokens[:, :7], use_cache=False).logits, model(tokens[:, :7]).logits)
