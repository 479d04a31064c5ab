"""What the scripts share: loading the model, and comparing tensors."""

import argparse
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM, logging

TOLERANCE = 1e-3
TEXT = (
    "The keeper of the lighthouse on Marrow Island kept three notebooks. The first held the weather, the second held "
    "the names of passing ships, and the third held the questions that she meant to ask when the supply boat came. "
    "By the end of each winter the third notebook was the thickest. "
)


def command_line(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    default = "HuggingFaceTB/SmolLM2-135M-Instruct"
    parser.add_argument("--model", default=default, help="a Llama, by name or folder (default: %(default)s)")
    parser.add_argument("--layers", type=positive, help="keep only this many layers (default: all)")
    return parser


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is less than 1")
    return int(text)


def load(options: argparse.Namespace) -> tuple[Any, Any]:
    """The model, in float32, and its tokenizer."""
    logging.disable_progress_bar()
    config = LlamaConfig.from_pretrained(options.model)
    if options.layers and options.layers < config.num_hidden_layers:
        config.num_hidden_layers = options.layers
        logging.set_verbosity_error()  # It would list each weight that is left out.
    model = LlamaForCausalLM.from_pretrained(options.model, config=config, dtype=torch.float32)
    return model, AutoTokenizer.from_pretrained(options.model)


def difference(actual: Iterable[Tensor], expected: Iterable[Tensor]) -> float:
    """The largest error in any tensor, as a share of the largest element of that tensor. NaN if there is a NaN."""
    with torch.no_grad():
        shares = [(a - e).abs().max() / e.abs().max().clamp(min=1e-30) for a, e in zip(actual, expected, strict=True)]
        return torch.stack(shares).max().item()


def report(what: str, error: float) -> bool:
    print(f"{what:<32} differ by {error:.1e}  {'ok' if error <= TOLERANCE else 'MISMATCH'}", flush=True)
    return error <= TOLERANCE
