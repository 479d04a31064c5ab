"""The scripts, and the library's Llama, on a tiny model with random weights."""

import pytest
import torch
from torch.testing import assert_close

transformers = pytest.importorskip("transformers")

import finetune  # noqa: E402
import finetune_fuser  # noqa: E402
import swap_layers  # noqa: E402
import tune_kernels  # noqa: E402
from fusedops import SwiGLU, llama  # noqa: E402
from fusedops.llama import FusedLlama, ops_for  # noqa: E402

import declop  # noqa: E402


@pytest.fixture
def model():
    sizes = {"hidden_size": 24, "intermediate_size": 40, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=2, initializer_range=0.3, **sizes)
    model = transformers.LlamaForCausalLM(config).eval()
    for name, parameter in model.named_parameters():
        if "norm" in name:
            torch.nn.init.uniform_(parameter, 0.5, 1.5)
    return model


@pytest.fixture
def tokens():
    return torch.randint(50, (2, 11))


@pytest.fixture
def folder(model, tmp_path):
    """The model and a tokenizer, saved as the scripts load them."""
    import tokenizers

    words = {word: index for index, word in enumerate(sorted({"?", *finetune.TEXT.split()}))}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    model.save_pretrained(tmp_path)
    return str(tmp_path)


def test_swapped_layers_match_eager_compiled_and_exported(model, tokens, capsys):
    assert swap_layers.compare(model, tokens, "aot_eager")
    assert "llama.rms_norm.default 5 times" in capsys.readouterr().out


def test_the_comparison_notices_a_wrong_backward(model, tokens, monkeypatch, capsys):
    class Wrong(swap_layers.SiLU):
        def backward(self, grad, x):
            return grad * x.sigmoid()

    monkeypatch.setattr(swap_layers, "SiLU", Wrong)
    monkeypatch.setattr(torch, "compile", lambda module, **_: module)
    assert not swap_layers.compare(model, tokens, "eager")
    verdicts = {("gradients" in line, line.split()[-1]) for line in capsys.readouterr().out.splitlines()[:5]}
    assert verdicts == {(True, "MISMATCH"), (False, "ok")}


@pytest.mark.parametrize("backend", [None, "inductor"])
def test_loss_and_gradients_match_the_stock_model(model, tokens, backend):
    labels, parameters = tokens.where(tokens % 4 > 0, -100), list(model.parameters())
    loss = FusedLlama(model).loss
    actual = (torch.compile(loss, backend=backend, fullgraph=True) if backend else loss)(tokens, labels)
    expected = model(tokens, labels=labels).loss
    assert_close(*((value, torch.autograd.grad(value, parameters)) for value in (actual, expected)))


@pytest.mark.parametrize("backend", [None, "aot_eager"])
@torch.no_grad()
def test_decoding_from_the_paged_cache_gives_the_stock_logits(model, tokens, backend):
    fused = FusedLlama(model)
    cache, step = fused.new_cache(2, 11, page_size=4), fused
    pieces = [fused(tokens[:, :5], cache)]
    if backend:
        step = torch.compile(fused, backend=backend, fullgraph=True)
    pieces += [step(tokens[:, start : start + 1], cache, start) for start in range(5, 11)]
    assert_close(torch.cat(pieces, 1), model(tokens).logits)


@torch.no_grad()
def test_a_long_prompt_goes_through_the_mlp_in_pieces(model, tokens, monkeypatch):
    expected, rows = model(tokens).logits, []
    monkeypatch.setattr(llama, "PIECE", 8)
    model.model.layers[0].mlp.up_proj.register_forward_hook(lambda module, args, result: rows.append(len(result)))
    assert_close(FusedLlama(model)(tokens), expected)
    assert rows == [8, 8, 6]


def test_tuning_keeps_the_logits(folder, tmp_path, capsys):
    output = str(tmp_path / "tuning.json")
    assert tune_kernels.main(["--model", folder, "--tokens", "1", "--seconds", "0.001", "--output", output])
    assert "SwiGLU" in capsys.readouterr().out


def test_the_exported_model_keeps_the_ops_at_any_length(model, tokens):
    length = torch.export.Dim("length", min=2, max=64)
    program = torch.export.export(FusedLlama(model), (tokens,), dynamic_shapes=[{1: length}])
    calls = [str(node.target).split(".")[1] for node in program.graph.nodes if str(node.target).startswith("fusedops")]
    assert calls == 2 * ["add_rms_norm", "rotary", "attention", "add_rms_norm", "swiglu"] + ["add_rms_norm"]
    assert_close(program.module()(tokens[:, :7]), model(tokens[:, :7]).logits)


def test_finetuning_and_generating_match(folder, capsys):
    assert finetune.main(finetune.parse(["--model", folder, "--length", "16", "--steps", "2", "--no-memory"]))
    assert "The tokens are the same." in capsys.readouterr().out


def test_finetuning_through_a_fuser(folder, capsys):
    arguments = ["--model", folder, "--length", "16", "--steps", "1", "--no-memory"]
    assert finetune_fuser.main(finetune_fuser.parse(arguments))
    assert "fusedops::rms_norm: 5 fused, 0 left alone" in capsys.readouterr().out


def test_finetuning_notices_a_wrong_kernel(folder, monkeypatch):
    class Wrong(declop.Op):
        def forward(self, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
            return SwiGLU.apply(up, gate)

    ops = lambda model: ops_for(model.config)._replace(swiglu=Wrong())  # noqa: E731
    monkeypatch.setattr(finetune, "FusedLlama", lambda model: FusedLlama(model, ops(model)))
    assert not finetune.main(finetune.parse(["--model", folder, "--length", "16", "--steps", "1", "--no-memory"]))


def test_training_copies_no_residual(model, tokens):
    fused, pointers = FusedLlama(model), set()
    norm = fused.ops.add_rms_norm

    def noting(x, residual, weight):
        pointers.add(residual.data_ptr())
        results.append(norm(x, residual, weight))
        return results[-1]

    results, fused.ops = [], fused.ops._replace(add_rms_norm=noting)
    fused.hidden(tokens)
    assert {result.grad_fn.saved_tensors[0].data_ptr() for result in results} == pointers and len(pointers) == 5


def test_autocast(model, tokens):
    parameters = list(model.parameters())
    with torch.autocast("cpu"):
        losses = FusedLlama(model).loss(tokens, tokens), model(tokens, labels=tokens).loss
    actual, expected = ([loss, *torch.autograd.grad(loss, parameters)] for loss in losses)
    assert 0 < finetune.difference(actual, expected) < 0.1


def test_per_sample_gradients(model, tokens):
    """One tensor is written by every norm, and attention is a random op that here draws nothing."""
    fused = FusedLlama(model)

    def loss(parameters, row):
        logits = torch.func.functional_call(fused, parameters, row[None])
        return torch.nn.functional.cross_entropy(logits[0, :-1], row[1:])

    found = torch.func.vmap(torch.func.grad(loss), (None, 0))(dict(fused.named_parameters()), tokens)
    for index, row in enumerate(tokens[:, None]):
        expected = torch.autograd.grad(model(row, labels=row).loss, list(fused.parameters()))
        assert_close([gradient[index] for gradient in found.values()], expected)
