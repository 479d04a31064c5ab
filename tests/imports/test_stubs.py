"""`declop stubs`, and the stub of aten that the repository keeps."""

import ast
import importlib
import re

import pytest
import torch

import declop.ops.aten
from declop._cli.main import main
from declop._stubs.module import render
from tests.support import ROOT

KEPT = (ROOT / "stubs/declop/ops/aten.pyi").read_text()


def parts(stub):
    """The text before the classes, and each class by name."""
    head, *blocks = re.split(r"\n\n(?=class (?!_overloaded)|__all__)", stub)
    return head, {re.match(r"class (\w+)", block)[1]: block for block in blocks[:-1]}


def test_the_kept_stub_is_what_the_generator_writes():
    """Another torch has other ops. Then each op whose schemas are the same must still have the same text."""
    fresh = render("aten")
    if fresh.partition("\n")[0] == KEPT.partition("\n")[0]:
        assert fresh.splitlines() == KEPT.splitlines(), "run: declop stubs aten"
    (kept_head, kept), (fresh_head, fresh) = parts(KEPT), parts(fresh)
    assert kept_head.splitlines()[1:] == fresh_head.splitlines()[1:]
    schemas = re.compile('"""(.*)"""').findall
    unchanged = [name for name in kept.keys() & fresh.keys() if schemas(kept[name]) == schemas(fresh[name])]
    assert len(unchanged) > 0.9 * len(fresh)
    assert [name for name in unchanged if kept[name] != fresh[name]] == []
    assert sorted(fresh) == declop.ops.aten.__all__


def test_the_package_finds_the_same_stub():
    assert (ROOT / "declop/ops/aten.pyi").read_text() == KEPT


@pytest.fixture
def library(request):
    with torch.library._scoped_library(re.sub(r"\W", "_", request.node.name), "FRAGMENT") as made:
        yield made


SIGNATURES = {
    "(Tensor x, Tensor? w=None, *, float eps=0.5) -> Tensor": (
        "_, /, x: torch.Tensor, w: torch.Tensor | None = None, *, eps: _float = 0.5) -> torch.Tensor"
    ),
    "(Tensor(a!)[] xs, int[2] size=1) -> ()": (
        "_, /, xs: typing.Sequence[torch.Tensor], size: _int | typing.Sequence[_int] = ...) -> None"
    ),
    "(Tensor self, int from, int from_) -> (Tensor[], int)": (
        "_, self: torch.Tensor, from__: _int, /, from_: _int) -> tuple[list[torch.Tensor], int]"
    ),
    "(int _, *, float lambda) -> Tensor?": "_, __: _int, /, **keywords: object) -> torch.Tensor | None",
    "(ScalarType dtype=float, str s='a\"\\\\b', Device? d=None) -> Scalar": (
        "_, /, dtype: torch.dtype = ..., s: str = 'a\"\\\\b', d: _device | None = None) -> bool | int | float | complex"
    ),
    "(Dict(str, Tensor) named, Any other) -> (Any)": "_, /, named: dict[str, torch.Tensor], other: object) -> object",
}


@pytest.mark.parametrize("schema", SIGNATURES, ids=map(str, range(len(SIGNATURES))))
def test_signatures(schema, library):
    library.define("op" + schema)
    stub = render(library.ns)
    assert f"    def forward({SIGNATURES[schema]}: ...\n" in stub
    compile(stub, "stub", "exec")
    assert ast.get_docstring(ast.parse(stub).body[-2]) == str(getattr(torch.ops, library.ns).op.default._schema)


def test_results_have_the_types_that_the_stub_gives():
    """The dispatcher hands back a dtype as a number, for one."""
    x, kept = torch.ones(2), parts(KEPT)[1]
    quantized = torch.quantize_per_tensor(x, 1.0, 0, torch.quint8)
    for name, args in [("PromoteTypes", (x.dtype, x.dtype)), ("Qscheme", (quantized,)), ("Numel", (x,))]:
        result = getattr(declop.ops.aten, name).apply(*args)
        assert kept[name].count(f") -> {type(result).__name__}: ...") == 1


def test_a_class_that_declop_defined_is_re_exported(tmp_path, monkeypatch, capsys):
    (tmp_path / "stubbed.py").write_text(
        "from torch import Tensor\nfrom declop import Op\n"
        "class RMSNorm(Op):\n    def forward(self, x: Tensor) -> Tensor: return x + 1\n"
        "def make():\n    class Local(RMSNorm): pass\n    return Local\nlocal = make()\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    command, stub = (
        ["stubs", "stubbed", "--import", "stubbed", "--out", "types"],
        tmp_path / "types/declop/ops/stubbed.pyi",
    )
    assert main([*command, "--check"]) == 1
    assert not (tmp_path / "types").exists()
    assert main(command) == 0
    assert [path for path in (tmp_path / "types").rglob("*") if path.is_file()] == [stub]
    lines = stub.read_text().splitlines()
    assert "from stubbed import RMSNorm as RMSNorm" in lines
    assert {"import stubbed as _module0", "RmsNorm = _module0.RMSNorm"} <= set(lines)
    assert any(line.startswith("Local: builtins.type[_op]") for line in lines)
    assert main([*command, "--check"]) == 0
    declop.unregister(importlib.import_module("stubbed").local)
    assert main([*command, "--check"]) == 1
    assert "is out of date" in capsys.readouterr().out
    declop.unregister(importlib.import_module("stubbed").RMSNorm)


def test_a_wrong_namespace_is_a_message(tmp_path, capsys):
    assert main(["stubs", "prims", "atten", "--out", str(tmp_path)]) == 2
    assert "Did you mean aten" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
