"""The layout that docs/internals.md describes."""

import ast
import collections
import graphlib

from .support import ROOT

LAYERS = (
    "_torch _types _read _lower _compare _dispatch _compile _dtensor _autograd _transforms _modes _codegen _register"
)
MODULES = {
    ".".join(path.relative_to(ROOT / "declop").with_suffix("").parts): ast.parse(path.read_text(encoding="utf-8"))
    for path in (ROOT / "declop").rglob("*.py")
}


def imported_by(module):
    """Imports inside functions count too."""
    found = set()
    for node in ast.walk(MODULES[module]):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = ".".join([*module.split(".")[: -node.level], *filter(None, [node.module])])
            found |= {base, *(f"{base}.{alias.name}".lstrip(".") for alias in node.names)}
    return found & MODULES.keys()


def test_no_modules_import_each_other_in_a_circle():
    order = list(graphlib.TopologicalSorter({module: imported_by(module) for module in MODULES}).static_order())
    assert order.index("_torch.keys") < order.index("_dispatch.kernels") < order.index("_op")


def test_each_layer_imports_only_those_beneath_it():
    height = {package: index for index, package in enumerate(LAYERS.split())}
    pairs = [(module, other) for module in MODULES for other in imported_by(module)]
    upward = [pair for pair in pairs if height.get(pair[1].split(".")[0], -1) > height.get(pair[0].split(".")[0], 99)]
    assert len(pairs) > 500 and upward == []


def test_the_page_names_every_package():
    page = (ROOT / "docs" / "internals.md").read_text(encoding="utf-8")
    packages = {module.split(".")[0] for module in MODULES if "." in module}
    assert "_torch" in packages and [package for package in packages if f"`{package}`" not in page] == []


def test_a_class_name_means_one_thing():
    nodes = (node for tree in MODULES.values() for node in tree.body if isinstance(node, ast.ClassDef))
    counts = collections.Counter(node.name.lstrip("_") for node in nodes)
    assert [name for name, count in counts.items() if count > 1] == []


def test_only_registration_writes_to_an_operator():
    writers = {
        module.split(".")[0]
        for module, tree in MODULES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if ast.unparse(node.value).endswith("operator")
    }
    assert writers == {"_register"}
