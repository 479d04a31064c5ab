"""Fine-tune a real Llama on the ops of fusedops and generate text, beside the stock model, with time and memory.

python examples/finetune.py [--steps 3] [--layers 4]
"""

import argparse
import copy
import multiprocessing
import os
import resource
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from common import TEXT, command_line, difference, load, positive, report
from fusedops.llama import FusedLlama
from torch import Tensor
from transformers import GenerationConfig


class Stock:
    """A model as transformers runs it."""

    def __init__(self, model: Any) -> None:
        self.model, self.optimizer = model, torch.optim.SGD(model.parameters(), lr=0.01)
        model.generation_config = GenerationConfig()  # no sampling, and no end token

    def loss(self, tokens: Tensor) -> Tensor:
        return self.model(tokens, labels=tokens, use_cache=False).loss

    def generate(self, prompt: Tensor, count: int) -> Tensor:
        return self.model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=count)

    def step(self, tokens: Tensor) -> Tensor:
        self.optimizer.zero_grad()
        loss = self.loss(tokens)
        loss.backward()
        self.optimizer.step()
        return loss.detach()


class Fused(Stock):
    """The same, on fusedops."""

    def loss(self, tokens: Tensor) -> Tensor:
        return FusedLlama(self.model).loss(tokens, tokens)

    def generate(self, prompt: Tensor, count: int) -> Tensor:
        return FusedLlama(self.model).generate(prompt, count)


def timed(seconds: list[float], function: Callable[..., Tensor], *arguments: object) -> Tensor:
    start = time.process_time()
    result = function(*arguments)
    seconds.append(time.process_time() - start)
    return result


def batch(tokenizer: Any, options: argparse.Namespace) -> Tensor:
    text, count = tokenizer(TEXT, return_tensors="pt").input_ids[0], options.batch * options.length
    return text[torch.arange(count) % len(text)].view(options.batch, options.length)


def peak_megabytes(kind: type[Stock], options: argparse.Namespace) -> float:
    """The peak resident memory of this process, once it has loaded the model and taken one step."""
    torch.set_num_threads(1)
    model, tokenizer = load(options)
    kind(model).step(batch(tokenizer, options))
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def peak_in_new_process(kind: type[Stock], options: argparse.Namespace) -> float:
    # With this, glibc returns each freed tensor at once, so that the figure does not depend on fragmentation.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(peak_megabytes, kind, options).result()


def compare_gradients(model: Any, tokens: Tensor) -> bool:
    """The reference is the stock model with its loss in float64: in float32, that loss errs more than the ops do."""
    parameters, stock = list(model.parameters()), model(tokens, labels=tokens, use_cache=False)
    exact = torch.nn.functional.cross_entropy(stock.logits[:, :-1].flatten(0, 1).double(), tokens[:, 1:].flatten())
    expected = torch.autograd.grad(exact, parameters, retain_graph=True)
    own_error = difference(torch.autograd.grad(stock.loss, parameters), expected)
    actual = torch.autograd.grad(FusedLlama(model).loss(tokens, tokens), parameters)
    passed = report(f"{len(parameters)} gradients", difference(actual, expected))
    print(f"(Those of the stock model's float32 loss differ by {own_error:.1e}.)")
    return passed


def main(options: argparse.Namespace) -> bool:
    # Memory comes first: a new process starts with the peak of its parent.
    peaks = [peak_in_new_process(kind, options) for kind in (Stock, Fused)] if options.memory else None
    torch.set_num_threads(1)
    model, tokenizer = load(options)
    tokens, stock, fused = batch(tokenizer, options), Stock(model), Fused(copy.deepcopy(model))
    passed = [compare_gradients(model, tokens[:1])]
    training, generating = {stock: [], fused: []}, {stock: [], fused: []}

    for step in range(1, options.steps + 1):
        expected, actual = (timed(training[side], side.step, tokens) for side in (stock, fused))
        passed.append(report(f"step {step}: losses {actual:.4f}, {expected:.4f}", difference([actual], [expected])))

    for _ in range(options.steps):
        expected, actual = (timed(generating[s], s.generate, tokens[:1, :8], options.tokens) for s in (stock, fused))
    passed.append(torch.equal(actual, expected))
    print(f"\nstock:    {tokenizer.decode(expected[0])!r}\nfusedops: {tokenizer.decode(actual[0])!r}")
    print("The tokens are the same." if passed[-1] else "MISMATCH: the tokens differ.")

    rows = {
        f"step of {options.batch} x {options.length} tokens, CPU s": map(statistics.median, training.values()),
        f"generating {options.tokens} tokens, CPU s": map(statistics.median, generating.values()),
    } | ({"peak memory of a step, MB": peaks} if peaks else {})
    print(f"\n{'':<32} {'stock':>9} {'fusedops':>9} {'ratio':>6}")
    for title, (theirs, ours) in rows.items():
        print(f"{title:<32} {theirs:>9.4g} {ours:>9.4g} {ours / theirs:>6.2f}")
    return all(passed)


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = command_line(__doc__)
    for name, default, meaning in [
        ("steps", 3, "training steps, and rounds of generating"),
        ("batch", 4, "sequences in a step"),
        ("length", 128, "tokens in a sequence"),
        ("tokens", 24, "tokens to generate"),
    ]:
        parser.add_argument(f"--{name}", type=positive, default=default, help=f"{meaning} (default: {default})")
    parser.add_argument("--no-memory", dest="memory", action="store_false", help="do not measure memory")
    return parser.parse_args(arguments)


if __name__ == "__main__":
    sys.exit(0 if main(parse()) else 1)
