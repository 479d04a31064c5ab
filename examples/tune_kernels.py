"""Find the fastest right kernels for generating text on this machine, and save them as a tuning.

Later programs use the file through DECLOP_TUNING=FILE.
"""

import sys
from collections.abc import Sequence

import torch
from common import TEXT, command_line, difference, load, positive, report
from fusedops.llama import FusedLlama

import declop


def main(arguments: Sequence[str] | None = None) -> bool:
    parser = command_line(__doc__)
    parser.add_argument("--tokens", type=positive, default=8, help="how many to generate (default: %(default)s)")
    parser.add_argument("--output", default="tuning.json", help="the file to write (default: %(default)s)")
    parser.add_argument("--seconds", type=float, default=0.2, help="for timing each call (default: %(default)s)")
    options = parser.parse_args(arguments)
    model, tokenizer = load(options)
    fused, prompt = FusedLlama(model.eval()), tokenizer(TEXT, return_tensors="pt").input_ids

    with declop.record() as calls:
        fused.generate(prompt, options.tokens)
    declop.tune(calls, seconds=options.seconds).save(options.output)

    with torch.no_grad():
        with declop.prefer("forward"):
            expected = fused(prompt)
        with declop.Tuning.load(options.output):
            return report("tuned and reference logits", difference([fused(prompt)], [expected]))


if __name__ == "__main__":
    sys.exit(not main())
