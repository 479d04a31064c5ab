"""What commit 03e7aa8 stored still opens, and computes the same as plain PyTorch. `make.py` wrote the files."""

import io
import pickle
import re
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from declop import MissingRuleError
from declop.ops import aten

from . import library

FOLDER = Path(__file__).parent
ABSOLUTE_PATH = re.compile(rb"(?<![\w.])/[\w.-]{2,}/[\w.-]{2,}|\b[A-Z]:\\+\w{2,}\\|site-packages")


@pytest.fixture(autouse=True)
def importable_as_it_was(monkeypatch):
    """`make.py` imported the module as `library`, and pickle looks for enums and dataclasses there."""
    monkeypatch.setitem(sys.modules, "library", library)


def load(name, *ops):
    """The program as a function, after a check that it holds these ops."""
    program = torch.export.load(FOLDER / f"{name}.pt2")
    assert set(ops) <= {str(node.target).removesuffix(".default") for node in program.graph.nodes}
    return program.module()


def arguments():
    """The programs were exported with three rows."""
    return torch.rand(5, 4), torch.rand(4), torch.rand(5, 4)


def load_weights_only():
    with torch.serialization.safe_globals([(cls, f"library.{cls.__name__}") for cls in (library.Mode, library.Limits)]):
        return torch.load(FOLDER / "instances.pt", weights_only=True)


@pytest.mark.parametrize("read", [lambda: pickle.loads((FOLDER / "instances.pkl").read_bytes()), load_weights_only])
def test_pickled_instances(read):
    found, (x, weight, _) = read(), arguments()
    assert found["activate"] == library.ACTIVATE
    assert type(found["activate"].scale) is int
    assert_close(found["activate"](x, {"first": weight, "second": x}).parts, library.plain_forward(x, weight)[:2])
    assert_close(found["repeat"](lambda t, shift: t + shift, x), x + 1.5)
    assert type(found["imported"]) is aten.Add
    assert_close(found["imported"](x, weight), x + weight)


@pytest.mark.parametrize(
    ("name", "mutating"), [("forward", "stored.decay"), ("functional", "declop_functional.decay__from__stored")]
)
def test_rich_types_mutation_and_a_higher_order_op(name, mutating):
    x, weight, _ = arguments()
    program = load(name, "stored.activate", "stored__repeat", mutating)
    assert_close(program(x, weight), library.plain_forward(x, weight))


def test_a_float_result():
    x = arguments()[0]
    assert_close(load("carried", "declop.carried")(x)[0], (x.double() + 5) * 0.25)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("name", "ops"),
    [
        ("derived_backward", ["declop.derived_backward"]),
        ("taped", ["declop.taped", "declop.taped_backward"]),
        ("backward_kernel", ["stored.scaled_backward"]),
    ],
)
def test_a_backward_pass(name, ops, sign):
    x, weight, grad = arguments()
    expected = library.with_gradients(library.DIFFERENTIATED[name][1])(sign * x, weight, grad)
    program = load(name, *ops)
    library.LOG.clear()
    assert_close(program(sign * x, weight, grad), expected)
    assert len(library.LOG) == (1 if name == "taped" else 0)


def test_a_missing_rule_raises_only_when_a_gradient_arrives():
    x, weight, grad = arguments()
    program, plain = load("missing_rule", "declop.missing_rule"), library.DIFFERENTIATED["missing_rule"][1]
    assert_close(program(x, weight, 0 * grad), library.with_gradients(plain)(x, weight, 0 * grad))
    with pytest.raises(MissingRuleError, match=r"Bodiless .* cannot be differentiated"):
        program(x, weight, grad)


def contents(data):
    """The bytes of a file, or the names and the bytes of all that is inside it, however deeply archives nest."""
    if not data.startswith(b"PK"):
        yield data
        return
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        for name in archive.namelist():
            yield name.encode()
            yield from contents(archive.read(name))


def paths_in(data):
    return [path for part in contents(data) for path in ABSOLUTE_PATH.findall(part)]


def test_no_stored_file_holds_a_path():
    files = [path for path in FOLDER.iterdir() if path.suffix in (".pkl", ".pt", ".pt2")]
    assert len(files) == 9
    assert {path.name: found for path in files if (found := paths_in(path.read_bytes()))} == {}


def test_the_search_for_paths_finds_those_that_export_writes():
    buffer = io.BytesIO()
    torch.export.save(torch.export.export(torch.nn.Linear(2, 2), (torch.ones(2),)), buffer)
    assert paths_in(buffer.getvalue())
