"""Where `torch.library.infer_schema` takes a signature, declop infers the same schema."""

import typing
from collections.abc import Sequence  # noqa: F401 (annotations that are strings use it)

import pytest
import torch
from torch import Tensor
from torch._library.infer_schema import SUPPORTED_PARAM_TYPES, SUPPORTED_RETURN_TYPES
from torch.types import Number  # noqa: F401

import declop
from declop import Mut, Op

from .kinds import Level, define

# The dispatcher does not look at the tensors in an optional list, so such an op would get no gradients.
PARAMETERS = [
    kind for kind, text in SUPPORTED_PARAM_TYPES.items() if not text.startswith("Tensor") or text[-2:] != "]?"
]


def ours(parameters, result="Tensor", names=None, **keywords):
    scope = {**globals(), **(names or {})}
    exec(f"def forward(self, {parameters}) -> {result}: ...", scope)
    body = {"forward": scope["forward"], "__qualname__": "ours.<locals>.F"}
    op = type(Op)("F", (Op,), body, namespace="inferred", **keywords)
    schema = declop.info(op).schema.removeprefix("inferred::f")
    declop.unregister(op)
    return schema


def torchs(parameters, result="Tensor", names=None, mutates=()):
    scope = {**globals(), **(names or {})}
    exec(f"def forward({parameters}) -> {result}: ...", scope)
    return torch.library.infer_schema(scope["forward"], mutates_args=mutates)


@pytest.mark.parametrize("form", ["x: Tensor, v: K", "x: Tensor, *, v: K", "x: 'Tensor', v: 'K'"])
def test_parameters(form):
    assert len(PARAMETERS) > 50
    for kind in PARAMETERS:
        assert ours(form, names={"K": kind}) == torchs(form, names={"K": kind})


def test_results():
    kinds = list(SUPPORTED_RETURN_TYPES)
    pairs = [tuple[first, second] for first in kinds for second in kinds]
    for kind in [*kinds, *pairs, typing.Tuple[Tensor, int, list[Tensor]]]:  # noqa: UP006
        assert ours("x: Tensor", "K", {"K": kind}) == torchs("x: Tensor", "K", {"K": kind})


@pytest.mark.parametrize(
    "parameters",
    [
        "a: int = -3, b: float = 1e-06, c: bool = True, d: str = 'mean', e: str = ''",
        "a: float = 1, b: float = -0.0, c: float = 1e20, d: bool = 0, e: int = True, f: int = 60 * 60",
        "a: Number = 1, b: Number = 2.5, c: Number = False, d: Number | None = None",
        "a: torch.dtype = torch.float32, b: torch.dtype | None = torch.bfloat16, c: torch.dtype = torch.int64",
        "a: torch.device = torch.device('cpu'), b: torch.device = 'cuda:1', c: torch.device | None = None",
        "a: Tensor | None = None, b: list[int] | None = None, c: typing.Optional[float] = 0.5, d: str | None = 'a'",
        "a: int = 1, *, b: int, c: Tensor | None = None, d: float",
        "a: 'list[Tensor]', b: list['Tensor'], c: 'Sequence[Tensor | None]', d: 'int | None' = None",
    ],
)
def test_defaults_and_keywords(parameters):
    assert ours("x: Tensor, " + parameters) == torchs("x: Tensor, " + parameters)


def test_an_int_enum_as_the_default_of_an_int():
    assert ours("x: Tensor, level: int = Level.HIGH") == f"(Tensor x, SymInt level={Level.HIGH.value}) -> Tensor"


def test_every_dtype_is_a_default_that_arrives():
    for dtype in {value for value in vars(torch).values() if isinstance(value, torch.dtype)}:

        def forward(self, dtype=dtype):
            return str(dtype)

        op = define("any_dtype", forward, "inferred", {"dtype": torch.dtype, "return": str})
        assert op._declop.signature.result.unpack([declop.info(op).overload()]) == str(dtype)
        declop.unregister(op)


def test_written_arguments():
    form = "a: {0}[Tensor], n: int, b: {0}[list[Tensor]], c: {0}[Tensor | None], *, d: {0}[list[Tensor | None]]"
    names = {"Mut": Mut, "Same": typing.Union}
    expected = torchs(form.format("Same"), "None", names, mutates=("a", "b", "c", "d"))
    assert ours(form.format("Mut"), "None", names) == expected
    assert ours(form.format("Same"), "None", names, mutates="unknown") == expected
    assert torchs(form.format("Same"), "None", names, mutates="unknown") == expected
