"""Write the files of this folder. They stand for what users have stored, so never write them again with newer code.

It ran on torch 2.11, the oldest that declop supports, with the `declop` package of commit 03e7aa8:

    PYTHONPATH=<a checkout of 03e7aa8> python tests/stored/make.py
"""

import io
import pickle
import zipfile
from pathlib import Path

import library
import torch
from functorch.compile import aot_function
from torch.fx.experimental.proxy_tensor import make_fx

FOLDER = Path(__file__).parent


def export(function, args):
    rows = torch.export.Dim("rows", min=2)
    shapes = tuple({0: rows} if arg.dim() == 2 else None for arg in args)
    module = torch.nn.Module()
    module.forward = lambda *args: function(*args)
    return torch.export.export(module, args, dynamic_shapes=(shapes,))


def save(program, name):
    for module in program.graph_module.modules():
        for node in module.graph.nodes:
            for key in ("stack_trace", "nn_module_stack", "from_node"):  # these name source files, or only take room
                node.meta.pop(key, None)
    buffer = io.BytesIO()  # torch would put a file's name inside the archive
    torch.export.save(program, buffer)
    with zipfile.ZipFile(buffer) as plain, zipfile.ZipFile(FOLDER / f"{name}.pt2", "w", zipfile.ZIP_DEFLATED) as small:
        for member in plain.namelist():
            small.writestr(member, plain.read(member))


def compiled_graph(function, x):
    """What AOTAutograd hands to a compiler. Export alone keeps the op itself, with no helper op in its place."""
    graphs = []
    aot_function(function, lambda graph, _: graphs.append(graph) or graph, dynamic=True)(x)
    return graphs[0]


def main():
    (FOLDER / "instances.pkl").write_bytes(pickle.dumps(library.INSTANCES))
    torch.save(library.INSTANCES, FOLDER / "instances.pt")

    x, weight, grad = torch.rand(3, 4), torch.rand(4), torch.rand(3, 4)
    program = export(library.forward, (x, weight))
    save(program, "forward")
    save(program.run_decompositions({}), "functional")
    save(export(compiled_graph(library.with_float_result, x), (x,)), "carried")
    for name, (function, _) in library.DIFFERENTIATED.items():
        joint = make_fx(library.with_gradients(function), tracing_mode="symbolic")(x, weight, grad)
        save(export(joint, (x, weight, grad)), name)


if __name__ == "__main__":
    main()
