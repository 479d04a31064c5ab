import json

import pytest

from declop._cli.main import COMMANDS, main

from ..support import run_python
from .support import write

OPS = """
    print("loading")

    class Base(Op): ...

    class Shift(Base):
        def forward(self, x: Tensor) -> Tensor:
            return x + 1

        def cuda(self, x): ...

    class Other(Shift, name="second"): ...

    instance = Shift()
"""


@pytest.fixture
def declop(project, monkeypatch, capsys):
    """Runs a command in a folder that has the package `shop`, and is not on the path."""
    folder = project / "work"
    write(folder / "shop/__init__.py", "from .ops import Shift")
    write(folder / "shop/ops.py", OPS)
    monkeypatch.chdir(folder)

    def run(*words):
        status = main(list(map(str, words)))
        return status, *capsys.readouterr()

    return run


@pytest.mark.parametrize("target", ["shop", "shop.ops", "shop/ops.py", "./shop"])
def test_list_finds_a_module_by_name_or_by_path(declop, target):
    status, out, _ = declop("list", target, "--json")
    assert status == 0
    assert json.loads(out) == [
        {
            "class": f"shop.ops:{cls}",
            "qualname": name,
            "schema": f"{name}(Tensor x) -> Tensor",
            "kernels": ["cuda", "forward"],
        }
        for cls, name in (("Shift", "shop::shift"), ("Other", "shop::second"))
    ]


def test_list_as_text(declop):
    assert (
        declop("list", "shop:Shift")[1]
        == "shop.ops:Shift\n  shop::shift(Tensor x) -> Tensor\n  kernels: cuda, forward\n"
    )


def test_a_file_whose_name_is_taken_is_still_the_one_loaded(declop, project):
    assert "Shift" in declop("list", write(project / "elsewhere/json.py", OPS))[1]


@pytest.mark.parametrize("target", ["shop:Shift", "shop.ops:instance", "shop/ops.py:Shift", "shop::shift"])
def test_explain_finds_an_op(declop, target):
    status, out, _ = declop("explain", target, "--json")
    report = json.loads(out)
    cuda = next(row for row in report["table"] if row["key"] == "CUDA")
    assert (status, report["qualname"], cuda["serves"], cuda["origin"], cuda["line"]) == (
        0,
        "shop::shift",
        "cuda",
        "written",
        14,
    )
    assert cuda["file"].endswith("ops.py")


def test_import_loads_plugins_first(declop, project):
    write(project / "vendor.py", "import shop\n@declop.kernel('xpu', of=shop.Shift)\ndef fast(op, x): ...")
    assert "XPU fast plug-in" in " ".join(declop("explain", "shop::second", "--import", "vendor")[1].split())


def test_explain_takes_any_op_of_torch(declop):
    assert "aten::addmm(Tensor self" in declop("explain", "aten::addmm")[1]
    assert len(json.loads(declop("explain", "aten::add", "--json")[1])["other_overloads"]) > 2


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("list nowhere", "there is no module nowhere"),
        ("list shop.nowhere", "there is no module shop.nowhere"),
        ("list nowhere.py", "there is no file nowhere.py"),
        ("list .relative", "not the name of a module"),
        ("list json", "json has no ops"),
        ("list broken", "broken.py:5.\nModuleNotFoundError: No module named 'absent'"),
        ("list invalid", "invalid.py:5.\nDefinitionError"),
        ("list garbled", "SyntaxError"),
        ("list exits", "SystemExit"),
        ("explain shop", "shop has: Shift, Other"),
        ("explain shop:Shfit", "Did you mean Shift"),
        ("explain shop.ops:Base", "abstract"),
        ("explain shop.ops:torch", "no subclass of declop.Op"),
        ("explain shop::shfit", "Did you mean shop::shift"),
        ("explain unknown::op", "--import MODULE"),
        ("explain ::", "namespace::name"),
    ],
)
def test_a_wrong_name_gives_a_message(declop, project, words, message):
    write(project / "broken.py", "import absent")
    write(project / "invalid.py", "class Bad(Op):\n def forward(self, x): ...")
    write(project / "garbled.py", "def")
    write(project / "exits.py", "raise SystemExit(0)")
    status, out, err = declop(*words.split())
    assert (status, out) == (2, "")
    assert message in err and "Traceback" not in err


def test_traceback_lets_the_error_out(declop):
    with pytest.raises(Exception, match="no module nowhere"):
        declop("--traceback", "list", "nowhere")


@pytest.mark.parametrize("command", [[], *([name] for name in COMMANDS)], ids=str)
def test_help(command, capsys):
    with pytest.raises(SystemExit) as stop:
        main([*command, "--help"])
    out = capsys.readouterr().out
    assert stop.value.code == 0 and out.startswith(" ".join(["usage: declop", *command]))
    assert command or all(name in out for name in COMMANDS)


def test_python_dash_m_passes_the_status_on():
    done = run_python("-m", "declop", "list", "nowhere", check=False)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.endswith("declop list: there is no module nowhere. Install it, or pass the path of its file.\n")
