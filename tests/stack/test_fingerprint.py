"""Whatever a rule reads changes the fingerprint, and nothing else does."""

import sys
import textwrap
import types

import pytest

import declop
from declop._compile import caches
from declop._dispatch import registry

HELPERS = """
FACTOR = 2
def deep(x): return x * FACTOR
def helper(x): return deep(x)
def late(x): return x * 2.5
def unused(x): return x * 100
"""

LIBRARY = """
import collections, dataclasses, enum, functools, os, threading, typing
import attrs, numpy, torch
from torch import Tensor
from declop import Mut, NoGrad, Op
import print_helpers

SCALE = 2
SETTINGS = {"gain": [1, 2], "names": {"a", "b", "c"}}
TABLE = torch.tensor([1.0, 2.0])
ARRAY = numpy.array([3.0, 4.0])
LOG = []
WORKSPACE = {"size": 10}
LOCK = threading.Lock()
ACTIVATION = torch.relu
partial = functools.partial(torch.add, alpha=2)

class Mode(enum.Enum):
    FAST = 2

@dataclasses.dataclass
class Settings:
    level: int = 2

@attrs.frozen
class Slotted:
    depth: int

settings, slotted = Settings(level=7), Slotted(11)

class Function(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, grad: grad * 12)

def closing(value):
    return lambda x: x * value

closed = closing(13)

@functools.cache
def cached(): return 14

@torch.no_grad()
def decorated(x, power=15, *, shift=16): return x * 17

def recursive(n): return recursive(n - 1) if n else 18

class Inner(Op):
    def forward(self, x: Tensor) -> Tensor: return x * 19

class ByName(Op):
    def forward(self, x: Tensor) -> Tensor: return x * 20

class Unrelated(Op):
    def forward(self, x: Tensor) -> Tensor: return x * 21

class Base(Op):
    def twice(self, x): return x * 22

class Main(Base, inline=True):
    LIMIT: typing.ClassVar[int] = 23

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        LOG.append(x)
        with LOCK:
            return ACTIVATION(partial(x, y)) * 24

    def cuda(self, x, y):
        return x * WORKSPACE["size"] * 25

    def fake(self, x, y):
        return x.new_empty(26)

    def twice(self, x): return super().twice(x)

    def pick(self, name): return getattr(self, "by_" + name)()

    def by_getattr(self): return 27

    def backward(self, grad):
        from print_helpers import late
        parts = [SCALE, SETTINGS, TABLE, ARRAY, Mode.FAST, settings.level, slotted, self.LIMIT, cached(), recursive(1)]
        parts += [os.environ.get("PRINT_GAIN"), self.pick(parts[0]), [28 * n for n in parts]]
        for step in (print_helpers.helper, late, closed, decorated, self.twice, Function.apply, Inner.apply):
            grad = step(grad)
        return torch.ops.print_library.by_name(grad), grad * 29
"""


@pytest.fixture
def key(monkeypatch):
    def key(old="", new=""):
        assert not old or (HELPERS + LIBRARY).count(old) == 1
        try:
            for name, source in [("print_helpers", HELPERS), ("print_library", LIBRARY)]:
                monkeypatch.setitem(sys.modules, name, types.ModuleType(name))
                exec(textwrap.dedent(source.replace(old, new)), vars(sys.modules[name]))
            return caches.describe({"print_library::main"})
        finally:
            for operator in registry.operators():
                if operator.cls.__module__ == "print_library":
                    declop.unregister(operator.cls)

    return key


NUMBERS = [(f"{number}", "99") for number in (11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 22, 23, 24, 25, 26, 27, 28, 29)]
EDITS = [
    *NUMBERS,
    ("FACTOR = 2", "FACTOR = 3"),
    ("2.5", "3.5"),
    ("SCALE = 2", "SCALE = 2.0"),
    ("[1, 2]", "[1, 3]"),
    ('"c"}', '"d"}'),
    ("[1.0, 2.0]", "[1.0, 3.0]"),
    ("[3.0, 4.0]", "[3.0, 5.0]"),
    ("torch.relu", "torch.tanh"),
    ("alpha=2", "alpha=3"),
    ("FAST = 2", "FAST = 3"),
    ("level=7", "level=8"),
    ("inline=True", "inline=False"),
    ("y: Tensor", "y: Mut[Tensor]"),
    ("y: Tensor", "y: NoGrad[Tensor]"),
    ("def cuda", "def cpu"),
]


def test_an_edit_changes_the_key(key):
    before = key()
    assert [edit for edit in EDITS if key(*edit) == before] == []


def test_the_environment_changes_the_key_where_a_rule_reads_it(key, monkeypatch):
    before = key()
    monkeypatch.setenv("PRINT_OTHER", "1")
    assert key() == before
    monkeypatch.setenv("PRINT_GAIN", "1")
    assert key() != before


@pytest.mark.parametrize(
    "edit",
    [
        ("", ""),
        ("SCALE = 2\n", "\n\n# a comment\nSCALE = 2\n"),
        ("x * 100", "x * 101"),
        ("x * 21", "x * 99"),
        ("LOG = []", "LOG = [object()]"),
        ('{"size": 10}', '{"size": 30}'),
        ('{"a", "b", "c"}', '{"c", "b", "a"}'),
    ],
    ids=["nothing", "lines", "unused helper", "another op", "a log", "a kernel's state", "order of a set"],
)
def test_what_is_no_part_of_the_graph_leaves_the_key(key, edit):
    assert key(*edit) == key()


def test_a_graph_without_these_ops_keeps_torchs_key():
    assert caches.describe({"aten::add"}) == []
