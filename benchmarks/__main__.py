"""Print declop's costs as ratios to its peers: `python -m benchmarks [PART ...]`."""

import argparse
import platform

import torch

from .report import line, table
from .timing import Row, interleaved


def calls(options):
    from . import calls

    def share(times):
        extra = times["three kernels"] - times["one kernel"] - (times["predicates"] - times["nothing"])
        return extra / (times["torch.add"] - times["nothing"])

    table(calls.rows(), options.rounds)
    times = interleaved(calls.choosing(), options.rounds)
    ratio = f"predicates + {times.over_rounds(share):.2f} `torch.add`"
    line("three kernels with `when`", f"{times.typical('three kernels'):.1f} µs", ratio, "0.3")


def gradients(options):
    from . import gradients

    table(gradients.rows(), options.rounds)


def loops(options):
    from . import loops

    table(loops.rows(), max(options.rounds // 10, 3))


def unusual(options):
    from . import unusual

    table(unusual.rows(), options.rounds)


def graphs(options):
    from . import graphs

    table(graphs.rows(), options.rounds)


def copies(options):
    from . import copies

    for row in copies.rows():
        table([row], max(options.rounds // 10, 3))
        line("its peak memory", f"{copies.peak_bytes(row.contestants['declop'])} bytes", "")


def definition(options):
    from . import definition

    sides = {"declop": definition.define_with_declop, "custom_op": definition.define_with_custom_op}
    table([Row("defining an op", sides, {"custom_op": 1.0}, calls=2)], options.rounds)
    first, last = definition.growth(options.ops)
    line(f"the last tenth of {options.ops} ops", f"{last:.0f} µs", f"{last / first:.2f}x the first tenth", "linear")
    with_torch, imported, called, loaded = definition.start_up(runs=5)
    share = f"{(imported + called) / with_torch:.1%} of `import torch`; Dynamo {'is' if loaded else 'not'} loaded"
    line("`import declop`, a first op and call", f"{1000 * (imported + called):.0f} ms", share, "5%")


def memory(options):
    from . import memory

    kept, named = memory.kept_for_backward()
    line("memory kept for backward", f"{kept} bytes", f"{kept / named:.2f}x the tensors named", "1.0x")


def model(options):
    from . import model

    times = model.decoding(options.rounds, options.layers)
    ratios = ", ".join(f"{name} {times.ratio(name, 'plain'):.3f}x" for name in ("declop", "custom_op"))
    line("one decoding step", f"{times.typical('declop') / 1000:.1f} ms", f"{ratios} plain functions", "1.03x")
    times = model.compiling(options.compiles, options.layers)
    ratio = f"{times.ratio('declop', 'custom_op'):.2f}x custom_op ({times.typical('custom_op') / 1e6:.1f})"
    line("`torch.compile` of the model", f"{times.typical('declop') / 1e6:.1f} s", ratio, "1.1x custom_op")


def fusing(options):
    from . import fusing

    for backend in ("inductor", "aot_eager"):
        times = fusing.compiling(options.compiles, options.layers, backend)
        ratio = f"{times.ratio('declop', 'by hand'):.2f}x by hand ({times.typical('by hand') / 1e6:.1f})"
        line(f"compiling with a `Fuser`, {backend}", f"{times.typical('declop') / 1e6:.1f} s", ratio, "1.2x by hand")


def kernels(options):
    from . import kernels

    kernels.extra_costs(options.rounds)
    table(kernels.rows(), options.rounds)


def tuning(options):
    from . import tuning

    tuning.look_up(options.rounds)
    tuning.library(max(options.rounds // 10, 3))


def main():
    every = calls, kernels, gradients, unusual, loops, graphs, copies, definition, memory, tuning, model, fusing
    parts = {part.__name__: part for part in every}
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; all by default")
    parser.add_argument("--rounds", type=int, default=300, help="how often each contestant is timed")
    parser.add_argument("--ops", type=int, default=10_000, help="how many ops to define")
    parser.add_argument("--layers", type=int, default=30, help="layers of the model")
    parser.add_argument("--compiles", type=int, default=3, help="how often each contestant compiles it")
    options = parser.parse_args()
    if not set(options.parts) <= set(parts):
        parser.error(f"the parts are: {', '.join(parts)}")
    torch.set_num_threads(1)
    print(f"torch {torch.__version__}, Python {platform.python_version()}, {platform.machine()}\n")
    print("| work | declop | ratio to peers (their time) | target |\n|---|---|---|---|")
    for name in options.parts or parts:
        parts[name](options)


main()
