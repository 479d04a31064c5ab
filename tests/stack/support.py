"""Compiling as Inductor does, up to the point where it would generate code."""

import torch

from ..support import Module


def compiled(function, graphs=None, **options):
    """Functionalized, and split by Inductor's partitioner. `graphs` collects the forward and backward graphs."""
    from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
    from torch._dynamo.backends.common import aot_autograd

    def keep(graph, inputs):
        if graphs is not None:
            graphs.append(graph)
        return make_boxed_func(graph.forward)

    backend = aot_autograd(fw_compiler=keep, partition_fn=min_cut_rematerialization_partition)
    return torch.compile(function, backend=backend, **{"fullgraph": True, **options})


def targets(graph):
    return [str(node.target) for node in graph.graph.nodes if node.op == "call_function"]


def exported(function, *args):
    return torch.export.export(Module(function), args)
