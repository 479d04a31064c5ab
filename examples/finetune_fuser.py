"""Fine-tune a Llama as transformers ships it, with a Fuser putting in the ops of fusedops. Report time and memory.

python examples/finetune_fuser.py [--steps 3] [--layers 4] [--backend inductor]
"""

import argparse
import copy
import functools
import statistics
import sys
from typing import Any

import torch
from common import command_line, difference, load, positive, report
from finetune import Stock, batch, peak_in_new_process, timed
from fusedops import RMSNorm, SwiGLU

import declop


class WithFuser(Stock):
    """The model's code and the training loop stay as they are."""

    def __init__(self, model: Any, backend: str) -> None:
        super().__init__(model)
        self.fuser = declop.Fuser(RMSNorm, SwiGLU, backend=backend)
        self.model = torch.compile(model, backend=self.fuser)


def main(options: argparse.Namespace) -> bool:
    kinds: list[Any] = [Stock, functools.partial(WithFuser, backend=options.backend)]
    # Memory comes first: a new process starts with the peak of its parent.
    peaks = [peak_in_new_process(kind, options) for kind in kinds] if options.memory else None
    torch.set_num_threads(1)
    model, tokenizer = load(options)
    tokens, stock, fused = batch(tokenizer, options), kinds[0](model), kinds[1](copy.deepcopy(model))
    seconds, passed = {stock: [], fused: []}, []

    for step in range(1, options.steps + 2):
        expected, actual = (timed(seconds[side], side.step, tokens) for side in (stock, fused))
        passed.append(report(f"step {step}: losses {actual:.4f}, {expected:.4f}", difference([actual], [expected])))
    passed.append(report("trained weights", difference(fused.model.parameters(), model.parameters())))
    print(f"\n{fused.fuser}")
    passed.append(all(fused.fuser.counts.values()))

    rows = {
        "first step, with compiling, CPU s": [each[0] for each in seconds.values()],
        f"step of {options.batch} x {options.length} tokens, CPU s": [
            statistics.median(s[1:]) for s in seconds.values()
        ],
    } | ({"peak memory of a step, MB": peaks} if peaks else {})
    print(f"\n{'':<34} {'stock':>9} {'Fuser':>9} {'ratio':>6}")
    for title, (theirs, ours) in rows.items():
        print(f"{title:<34} {theirs:>9.4g} {ours:>9.4g} {ours / theirs:>6.2f}")
    return all(passed)


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = command_line(__doc__)
    for name, default, meaning in [
        ("steps", 3, "training steps after the first"),
        ("batch", 4, "sequences in a step"),
        ("length", 128, "tokens in a sequence"),
    ]:
        parser.add_argument(f"--{name}", type=positive, default=default, help=f"{meaning} (default: {default})")
    meaning = "compiles the fused graph (default: eager, so that the ops are the only difference)"
    parser.add_argument("--backend", default="eager", help=meaning)
    parser.add_argument("--no-memory", dest="memory", action="store_false", help="do not measure memory")
    return parser.parse_args(arguments)


if __name__ == "__main__":
    sys.exit(0 if main(parse()) else 1)
