"""Instances, and modules that hold them, in pickles, checkpoints and copies."""

import copy
import enum
import io
import pickle
import sys
import textwrap

import attrs
import pytest
import torch
from torch import Tensor

import declop
from declop import DeclopError, Op, Opaque
from declop.ops.aten import Add, Addmm, Random_, op_Size
from tests.support import run_python


class Mode(enum.Enum):
    UP = 1
    DOWN = 2


class Scale(Op, namespace="imports_pickling"):
    factor: float = attrs.field(default=1.0, converter=lambda value: value * 2, validator=attrs.validators.gt(0))
    dims: tuple[int, ...] = ()
    dtype: torch.dtype | None = None

    def forward(self, x: Tensor) -> Tensor:
        return x * self.factor


class Step(Op, namespace="imports_pickling"):
    mode: Mode = Mode.UP

    def forward(self, x: Tensor) -> Tensor:
        return x + self.mode.value


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.add = Scale(factor=3), Add.Scalar()

    def forward(self, x):
        return self.add(self.scale(x), 1)


def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    return io.BytesIO(file.getvalue())


class Stored:
    """Pickles as an instance would have, in another release of the class."""

    def __init__(self, qualname="imports_pickling::scale", module=__name__, title="Scale", **fields):
        self.arguments = qualname, module, title, fields

    def __reduce__(self):
        return declop._pickling.restore, self.arguments


INSTANCES = [Scale(factor=3, dims=(0, 1), dtype=torch.half), Add(), Addmm.default(), Random_.from_(), op_Size()]


@pytest.mark.parametrize("op", INSTANCES, ids=repr)
def test_round_trips(op):
    twins = [pickle.loads(pickle.dumps(op, protocol)) for protocol in range(pickle.HIGHEST_PROTOCOL + 1)]
    twins += [copy.copy(op), copy.deepcopy(op), torch.load(saved(op)), torch.load(saved(op), weights_only=False)]
    for twin in twins:
        assert (type(twin), twin, hash(twin)) == (type(op), op, hash(op))
    assert pickle.loads(pickle.dumps(type(op))) is type(op)


def test_bytes_that_the_first_release_wrote_still_load():
    """Never write these anew: they stand for the checkpoints that users keep."""
    own = (
        b"\x80\x02cdeclop._pickling\nrestore\n(X\x17\x00\x00\x00imports_pickling::scale"
        b"X\x1b\x00\x00\x00tests.imports.test_picklingX\x05\x00\x00\x00Scale"
        b"}(X\x06\x00\x00\x00factorG@\x18\x00\x00\x00\x00\x00\x00X\x04\x00\x00\x00dimsK\x00K\x01\x86"
        b"X\x05\x00\x00\x00dtypectorch\nfloat16\nutR."
    )
    imported = (
        b"\x80\x02cdeclop._pickling\nrestore\n(X\x0b\x00\x00\x00aten::addmm"
        b"X\x0f\x00\x00\x00declop.ops.atenX\r\x00\x00\x00Addmm.default}tR."
    )
    for stored, op in ((own, INSTANCES[0]), (imported, Addmm.default())):
        assert pickle.loads(stored) == op
        assert torch._weights_only_unpickler.load(io.BytesIO(stored)) == op


def test_a_module_that_holds_ops():
    with torch.serialization.safe_globals([Layer]):
        twins = [copy.deepcopy(Layer()), pickle.loads(pickle.dumps(Layer())), torch.load(saved(Layer()))]
    assert [twin(torch.ones(())).item() for twin in twins] == [7, 7, 7]


def test_weights_only_leaves_the_classes_of_fields_to_the_user():
    with pytest.raises(pickle.UnpicklingError, match="Mode"):
        torch.load(saved(Step(mode=Mode.DOWN)))
    with torch.serialization.safe_globals([Mode]):
        assert torch.load(saved(Step(mode=Mode.DOWN))).mode is Mode.DOWN


def test_another_process_and_weights_only_imports_nothing(tmp_path, monkeypatch):
    source = """
        import torch, declop
        from declop.ops.aten import Relu

        class Shift(declop.Op):
            by: int = 0
            def forward(self, x: torch.Tensor) -> torch.Tensor:
                return x + self.by

        class Model(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.shift, self.relu = Shift(by=-2), Relu()
            def forward(self, x):
                return self.relu(self.shift(x))
    """
    (tmp_path / "pickled_library.py").write_text(textwrap.dedent(source))
    run_python(
        cwd=tmp_path,
        source="""
        import torch, pickled_library as library
        torch.save({"op": library.Shift(by=5), "weight": torch.ones(2)}, "op.pt")
        torch.save(library.Model(), "model.pt")
        """,
    )
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(DeclopError, match="it was the class Shift in pickled_library"):
        torch.load(tmp_path / "op.pt")
    assert "pickled_library" not in sys.modules
    for weights_only in (False, True):  # the first imports the module
        checkpoint = torch.load(tmp_path / "op.pt", weights_only=weights_only)
        assert checkpoint["op"](checkpoint["weight"]).tolist() == [6, 6]
    assert torch.load(tmp_path / "model.pt", weights_only=False)(torch.tensor([1, 3])).tolist() == [0, 1]
    declop.unregister(sys.modules.pop("pickled_library").Shift)


@pytest.mark.parametrize("weights_only", [False, True])
def test_the_class_may_have_changed(weights_only):
    def load(stored):
        return torch.load(saved(stored), weights_only=weights_only)

    assert load(Stored(dims=[1])) == Scale(dims=(1,)), "a new field gets its default, through its converter"
    assert load(Stored(module="gone.module", title="Old")) == Scale(), "the class moved"
    assert load(Stored(qualname="old::name")) == Scale(), "the op was renamed"
    assert load(Stored(title="Step")) == Scale(), "the op's name counts"
    with pytest.raises(DeclopError, match="field gamma, which the class no longer has"):
        load(Stored(gamma=1))
    with pytest.raises(declop.ArgumentError, match="factor"):
        load(Stored(factor="2"))
    with pytest.raises(ValueError, match="'factor' must be > 0"):
        load(Stored(factor=-1.0))
    for stored in (Stored("old::name", "torch", "Tensor"), Stored("aten::nope", "declop.ops.aten", "Nope")):
        with pytest.raises(DeclopError, match="is not defined"):
            load(stored)


def define(offset):
    class Local(Op, namespace="imports_pickling"):
        by: int

        def forward(self, x: Tensor) -> Tensor:
            return x + self.by + offset

    return Local


def test_a_local_class_pickles_until_it_is_replaced():
    op = define(1)(by=1)
    assert pickle.loads(pickle.dumps(op)) == op
    with pytest.raises(DeclopError, match="without the field by"):
        pickle.loads(pickle.dumps(Stored("imports_pickling::local", title="Local")))
    define(2)
    with pytest.raises(DeclopError, match="name="):
        pickle.dumps(op)


def test_a_copy_keeps_the_identity_of_an_opaque_field():
    class Logged(Op, namespace="imports_pickling"):
        log: Opaque[list]

        def forward(self, x: Tensor) -> Tensor:
            return x + 1

    op = Logged(log=[])
    assert copy.deepcopy(op).log is op.log


def test_equal_instances_hash_alike():
    class Named(Op, namespace="imports_pickling"):
        label: str = attrs.field(eq=str.lower)
        sizes: list[int] = attrs.field(factory=list)

        def forward(self, x: Tensor) -> Tensor:
            return x + 1

    assert len({Named(label="a", sizes=[1]), Named(label="A", sizes=[1]), Named(label="a")}) == 2
