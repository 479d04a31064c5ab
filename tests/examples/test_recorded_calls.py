"""The example library passes `check` on the calls that a model makes, in training and in generation."""

import pytest
import torch

transformers = pytest.importorskip("transformers")

import fusedops  # noqa: E402
from fusedops.backends import build  # noqa: E402
from fusedops.llama import FusedLlama  # noqa: E402

import declop  # noqa: E402


@pytest.fixture(scope="module")
def calls():
    torch.manual_seed(0)
    sizes = {"hidden_size": 24, "intermediate_size": 40, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=1, initializer_range=0.3, **sizes)
    model, tokens = FusedLlama(transformers.LlamaForCausalLM(config).eval()), torch.randint(50, (2, 5))
    with declop.record() as recorded:
        model.loss(tokens, tokens).backward()
        model.generate(tokens, 2)
    return recorded


@pytest.mark.parametrize("name", ["AddRMSNorm", "Rotary", "Attention", "SwiGLU", "CacheWrite", "LinearCrossEntropy"])
def test_the_op_is_right_on_the_calls_of_the_model(name, calls):
    # The slow checks of derivatives and of tracing learn nothing from these calls that the samples do not show.
    names = ["kernels", "mutation", "determinism", *(["values"] if name in ("SwiGLU", "CacheWrite") else [])]
    report = declop.testing.check(getattr(fusedops, name), calls=calls, only=names)
    # Without a C++ compiler, some ops have no second kernel to compare.
    assert set(report.passed) >= set(names if build.library() else ["mutation", "determinism"])
