"""Try `from_function` on the Functions of published libraries: `python -m benchmarks.published_functions [NAME ...]`.

Each op must give the values and gradients of its Function, in four ways of calling it. The libraries come from

    pip install --no-deps entmax==1.3 kornia==0.10.0 kornia_rs snntorch==1.0.0 timm==1.0.32

and transformers. All their Functions are listed, except duplicates and those for GPU kernels or distributed training.
"""

import argparse
import collections
import importlib.util
import pkgutil
import runpy
import sys
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.testing import assert_close

import declop


def floats(*shape):
    return torch.randn(shape or (4, 6), requires_grad=True)


def positive(*shape):
    return torch.rand(shape or (4, 6)) + 0.5


def spikes():
    return (torch.rand(5, 2, 3) < 0.4).float().requires_grad_()


def classes(*shape):
    return torch.randint(6, shape or (4,))


def directions():
    return (0.9 * nn.functional.normalize(torch.randn(2, 4, 6), dim=-1)).requires_grad_()


def reordering():
    order = torch.rand(2, 2, 4).argsort()
    return floats(2, 2, 4, 3), floats(2, 2, 4), order, order.argsort()


def bump(x, grad, spikes):
    return grad / (1 + x * x) + spikes


LINEAR = nn.Linear(6, 6)


def reformer_layers():
    module = importlib.import_module("transformers.models.reformer.modeling_reformer")
    sizes = {"hidden_size": 6, "num_attention_heads": 2, "attention_head_size": 3, "feed_forward_size": 8}
    dropouts = {"hidden_dropout_prob": 0.0, "local_attention_probs_dropout_prob": 0.0}
    return nn.ModuleList([module.ReformerLayer(module.ReformerConfig(attn_layers=["local"], **sizes, **dropouts))])


def one():
    return (floats(),)


def with_constants(*constants):
    return lambda: (floats(), *constants)


def with_classes(*constants):
    return lambda: (floats(), classes(), *constants)


# For each module, its Functions, each with a function that draws its arguments.
FUNCTIONS = {
    "entmax.activations": {"SparsemaxFunction": with_constants(-1), "Entmax15Function": with_constants(-1, 3)},
    "entmax.root_finding": {
        "EntmaxBisectFunction": lambda: (floats(), (1 + positive(4, 1) / 2).requires_grad_(), -1, 10),
        "SparsemaxBisectFunction": one,
        "NormmaxBisectFunction": with_constants(2, -1, 10),
        "BudgetBisectFunction": with_constants(2.5, -1, 10),
    },
    "entmax.losses": {
        "SparsemaxLossFunction": with_classes(None),
        "SparsemaxBisectLossFunction": with_classes(10),
        "Entmax15LossFunction": with_classes(None),
        "EntmaxBisectLossFunction": with_classes(1.5, 10),
        "NormmaxBisectLossFunction": with_classes(2, 10),
    },
    "kornia.losses.focal": {"_TargetLogSoftmax": lambda: (floats(), classes(4, 1), None)},
    "kornia.geometry.epipolar.essential": {"_NullSpaceBasis": lambda: (floats(2, 5, 9),)},
    "snntorch.surrogate": {
        "StraightThroughEstimator": one,
        "Triangular": with_constants(1),
        "FastSigmoid": with_constants(25),
        "ATan": with_constants(2.0),
        "Heaviside": one,
        "Sigmoid": with_constants(2),
        "SpikeRateEscape": with_constants(1, 25),
        "StochasticSpikeOperator": with_constants(0, 0.2),
        "LeakySpikeOperator": with_constants(0.1),
        "SparseFastSigmoid": with_constants(25, 0.5),
        "CustomSurrogate": with_constants(bump),
    },
    "snntorch.functional.quant": {"StateQuant": lambda: (floats(), torch.linspace(-1, 1, 5))},
    "snntorch.functional.loss": {
        "SpikeTime.FirstSpike": lambda: (spikes(), "cpu"),
        "SpikeTime.MultiSpike": lambda: (spikes(), 2, "cpu"),
        "SpikeTime.Tolerance": lambda: (floats(), torch.randn(4, 6), 0.5),
    },
    "snntorch._neurons.leakyparallel": {"LeakyParallel.ATan": one},
    "timm.layers.activations_me": dict.fromkeys(
        ("SwishAutoFn", "MishAutoFn", "HardSigmoidAutoFn", "HardSwishAutoFn", "HardMishAutoFn"), one
    ),
    "transformers.integrations.bitnet": {"WeightQuant": one, "ActQuant": one},
    "transformers.loss.loss_lsd": {"_InputOnlyGrad": with_constants(LINEAR)},
    "transformers.models.bloom.modeling_bloom": {"GeLUFunction": one},
    "transformers.models.ibert.quant_modules": {
        "floor_ste": one,
        "round_ste": one,
        "SymmetricQuantFunction": lambda: (floats(), 8, False, positive(4) / 10),
        "FixedPointMul": lambda: (floats(2, 4, 6), positive(1) / 10, 8, positive(1)),
    },
    "transformers.models.phimoe.modeling_phimoe": {
        "PhimoeMultiplier": lambda: (floats(), positive(4, 1), classes(4, 1), positive(), positive(4, 1))
    },
    "transformers.models.recurrent_gemma.modeling_recurrent_gemma": {
        "SqrtBoundDerivative": lambda: (positive().requires_grad_(),)
    },
    "transformers.models.reformer.modeling_reformer": {
        "ReverseSort": reordering,
        "_ReversibleFunction": lambda: (
            floats(2, 4, 12),
            reformer_layers(),
            None,
            None,
            [],
            [],
            None,
            False,
            4,
            False,
            False,
        ),
    },
    "transformers.models.sew_d.modeling_sew_d": {
        "XSoftmax": lambda: (floats(), positive() > 0.7, -1),
        "XDropout": with_constants(0.5),
    },
    "transformers.models.yoso.modeling_yoso": {
        "YosoCumulation": lambda: (
            positive(2, 4),
            positive(2, 4),
            directions(),
            directions(),
            floats(2, 4, 6),
            {"hash_code_len": 3},
        )
    },
}


def load(module, name):
    if module.startswith("timm."):  # The package imports torchvision, which this one file does not need.
        folder = Path(importlib.util.find_spec("timm").origin).parent
        return runpy.run_path(str(folder.joinpath(*module.split(".")[1:]).with_suffix(".py")))[name]
    return pkgutil.resolve_name(f"{module}:{name}")


def loss_of(result):
    results = result if isinstance(result, tuple) else (result,)
    return sum((x * torch.linspace(0.5, 2, x.numel()).view(x.shape)).sin().sum() for x in results)


def positions(arguments):
    return tuple(index for index, x in enumerate(arguments) if isinstance(x, Tensor) and x.requires_grad)


def step(call, arguments):
    result = call(*arguments)
    return result, torch.autograd.grad(loss_of(result), [arguments[index] for index in positions(arguments)])


class Caller(nn.Module):
    """Takes the tensors, and holds the other arguments, as a layer of a model would."""

    def __init__(self, apply, arguments):
        super().__init__()
        self.call, self.arguments = apply, [None if isinstance(x, Tensor) else x for x in arguments]
        self.slots = [index for index, x in enumerate(arguments) if isinstance(x, Tensor)]
        self.layers = nn.ModuleList(x for x in arguments if isinstance(x, nn.Module))

    def forward(self, *tensors):
        arguments = list(self.arguments)
        for index, tensor in zip(self.slots, tensors):
            arguments[index] = tensor
        return self.call(*arguments)


def eager(layer, samples):
    return [step(layer, sample) for sample in samples]


def compiled(layer, samples):
    torch.compiler.reset()
    return eager(torch.compile(layer, backend=OPTIONS.backend, fullgraph=True), samples)


def exported(layer, samples):
    return eager(torch.export.export(layer, samples[0]).module(), samples)


def per_sample(layer, samples):
    def loss(*tensors):
        result = layer(*tensors)
        return loss_of(result), result

    function = torch.func.grad(loss, positions(samples[0]), has_aux=True)
    grads, result = torch.vmap(function, randomness="different")(*map(torch.stack, zip(*samples)))
    pick = torch.utils._pytree.tree_map
    return [pick(lambda x, at=at: x[at], (result, grads)) for at in range(len(samples))]


def seeded(way, layer, samples):
    torch.manual_seed(1)
    return way(layer, samples)


def outcome(run):
    try:
        run()
    except AssertionError as error:
        return "WRONG", str(error)
    except Exception as error:
        return "error", f"{type(error).__name__}: {error}"
    return "ok", ""


def trial(function, draw, name):
    """For each way of calling the op, its outcome and the reason."""
    torch.manual_seed(0)
    example = draw()
    samples = [tuple(x for x in draw() if isinstance(x, Tensor)) for _ in range(3)]
    try:
        expected = seeded(eager, Caller(function.apply, example), samples)
    except Exception as error:
        return {"the Function itself": ("error", f"{type(error).__name__}: {error}")}
    try:
        layer = Caller(declop.from_function(function, *example, namespace="published", name=name).apply, example)
    except declop.DefinitionError as error:
        return {"from_function": ("refused", str(error))}
    return {
        way.__name__: outcome(lambda way=way: assert_close(seeded(way, layer, samples), expected, rtol=1e-4, atol=1e-5))
        for way in (eager, compiled, exported, per_sample)
    }


def main():
    counts = collections.Counter()
    for module, functions in FUNCTIONS.items():
        for name, draw in functions.items():
            title = f"{module.partition('.')[0]}.{name}"
            if OPTIONS.names and not any(part in title for part in OPTIONS.names):
                continue
            found = trial(load(module, name), draw, title.replace(".", "_").lower())
            problems = {way: pair for way, pair in found.items() if pair[0] != "ok"}
            counts[", ".join(f"{way}: {status}" for way, (status, _) in problems.items()) or "ok"] += 1
            print(title, "" if problems else "ok", flush=True)
            for way, (status, reason) in problems.items():
                print(f"    {way}: {status}: {' '.join(reason.split())[:400]}")
    print("", *(f"{count:3} {summary}" for summary, count in counts.most_common()), sep="\n")
    return any("WRONG" in summary for summary in counts)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help="try only the Functions whose names contain one of these")
    parser.add_argument("--backend", default="aot_eager", help="that of torch.compile")
    OPTIONS = parser.parse_args()
    sys.exit(main())
