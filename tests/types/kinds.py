"""One example of each kind of type, and ops that pass a value through."""

import dataclasses
import enum
import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Generic, Literal, NamedTuple, NewType, TypeVar

import attrs
import torch
from torch import Tensor
from typing_extensions import NotRequired, TypeAliasType, TypedDict

from declop import Op
from declop._types import tree

T = TypeVar("T")
Bounded = TypeVar("Bounded", bound=Tensor)
Heads = NewType("Heads", int)
Pair = TypeAliasType("Pair", tuple[T, T], type_params=(T,))


class Mode(enum.Enum):
    FLOOR = "floor"
    CEIL = "ceil"


class Level(enum.IntEnum):
    LOW = 0
    HIGH = 7


class Access(enum.Flag):
    READ = 1
    WRITE = 2


class Scaled(NamedTuple):
    data: Tensor
    scale: Tensor | None
    block: int


@dataclasses.dataclass
class Meta:
    lengths: Tensor
    longest: int
    mode: Mode = Mode.FLOOR
    bias: Tensor | None = None


@dataclasses.dataclass(frozen=True, slots=True)
class Tiling:
    sizes: tuple[int, int]
    slope: float
    name: str


@attrs.frozen
class Cache:
    keys: list[Tensor]
    tiling: Tiling | None


@dataclasses.dataclass(frozen=True)
class Box(Generic[T]):
    content: T


class Options(TypedDict):
    weight: Tensor
    steps: NotRequired[int]
    bias: NotRequired[Tensor | None]


def t(*shape):
    return torch.randn(shape or (3,), dtype=torch.float64)


TILING = Tiling((2, -3), 0.5, 'it\'s "ünï"')

# For each kind: its annotation, and a function that makes some values.
KINDS = {
    "int": (int, lambda: [3, -2]),
    "float": (float, lambda: [0.5, -math.inf]),
    "bool": (bool, lambda: [True, False]),
    "str": (str, lambda: ["a string that is longer than any rank that a tensor is likely to have", ""]),
    "number": (torch.types.Number, lambda: [2, 2.5, True]),
    "settings": (
        tuple[torch.dtype, torch.device, torch.layout, torch.memory_format],
        lambda: [(torch.bfloat16, torch.device("cpu"), torch.strided, torch.channels_last)],
    ),
    "lists_of_settings": (
        tuple[list[torch.dtype], list[torch.device], list[str], list[float], list[bool]],
        lambda: [([torch.int8], [torch.device("cpu")], ["a", "b"], [0.5], [True, False]), ([], [], [], [], [])],
    ),
    "enums": (tuple[Mode, Level, Access], lambda: [(Mode.CEIL, Level.HIGH, Access.READ | Access.WRITE)]),
    "literals": (
        tuple[Literal["sum", "mean"], Literal[1, 2], Literal["auto", 0, None]],
        lambda: [("mean", 2, 0), ("sum", 1, None)],
    ),
    "names": (tuple[Heads, Annotated[int, "doc"], Bounded, Pair[Tensor]], lambda: [(4, 5, t(), (t(), t(2)))]),
    "size": (torch.Size, lambda: [torch.Size([2, 3]), torch.Size([])]),
    "variadic": (tuple[Tensor, ...], lambda: [(t(), t(2)), (t(),)]),
    "holes": (list[Tensor | None], lambda: [[t(), None], [None]]),
    "nested_lists": (list[list[Tensor]], lambda: [[[t()], [], [t(), t(2)]], []]),
    "mixed_numbers": (list[int | float], lambda: [[1, 2.5]]),
    "optional": (Tensor | None, lambda: [t(), None]),
    "optional_list": (Sequence[Tensor] | None, lambda: [[t()], [], None]),
    "optional_ints": (list[int] | None, lambda: [[4, 5], [], None]),
    "optional_pair": (tuple[int, int] | None, lambda: [(4, 5), None]),
    "int_or_tensor": (int | Tensor, lambda: [5, t()]),
    "one_or_two": (Tensor | tuple[Tensor, Tensor], lambda: [t(), (t(), t(2))]),
    "one_or_many": (Tensor | list[Tensor] | None, lambda: [t(), [t()], None]),
    "sections": (int | list[int] | tuple[int], lambda: [2, [2], (2,)]),
    "named_tuple": (Scaled, lambda: [Scaled(t(), t(1), 32), Scaled(t(), None, 16)]),
    "dataclass": (Meta, lambda: [Meta(torch.arange(3), 9, Mode.CEIL, t())]),
    "optional_dataclass": (Meta | None, lambda: [Meta(torch.arange(3), 9, Mode.CEIL, t()), None]),
    "frozen": (Tiling, lambda: [TILING]),
    "attrs": (Cache, lambda: [Cache([t(), t()], TILING), Cache([], None)]),
    "generic": (Box[Box[list[Tensor]]], lambda: [Box(Box([t()]))]),
    "typed_dict": (Options, lambda: [{"weight": t()}, {"weight": t(), "steps": 3, "bias": None}]),
    "dict": (dict[str, Tensor], lambda: [{"b": t(), "a": t(2)}, {}]),
    "dict_of_records": (Mapping[Mode, Scaled], lambda: [{Mode.CEIL: Scaled(t(), None, 4)}]),
    "list_of_records": (list[Meta], lambda: [[Meta(t(), 2), Meta(t(), 3, Mode.CEIL, t())]]),
}


def squared(value):
    return tree.map_leaves(lambda leaf: leaf * leaf if isinstance(leaf, Tensor) else leaf, value)


def define(name, forward, namespace, annotations, **body):
    """An op whose annotations are given as objects."""
    forward.__annotations__ = annotations
    qualname = f"define.<locals>.{name}"
    return type(Op)(name, (Op,), {"forward": forward, "__qualname__": qualname, **body}, namespace=namespace, name=name)


def squaring(name, annotation, namespace):
    """An op that gives its argument back, with every tensor squared."""

    def forward(self, x, value):
        return x.sin(), squared(value)

    return define(name, forward, namespace, {"x": Tensor, "value": annotation, "return": tuple[Tensor, annotation]})


def tensors(value):
    return [leaf for leaf in tree.leaves(value) if isinstance(leaf, Tensor)]


def compiled(function, backend="aot_eager", **options):
    return torch.compile(lambda *args, **kwargs: function(*args, **kwargs), fullgraph=True, backend=backend, **options)


def with_gradients(function, *arguments):
    """The result, and the gradient of a weighted sum of it for each floating tensor in the arguments."""

    def tracked(leaf):
        return leaf.detach().requires_grad_() if isinstance(leaf, Tensor) and leaf.is_floating_point() else leaf

    arguments = tree.map_leaves(tracked, arguments)
    inputs, result = [tensor for tensor in tensors(arguments) if tensor.requires_grad], function(*arguments)
    loss = sum(weight * tensor.sum() for weight, tensor in enumerate(tensors(result) + inputs, start=1))
    return result, torch.autograd.grad(loss, inputs)


def assert_same(actual, expected):
    """Equal in value, and in type at every level."""
    assert type(actual) is type(expected), f"{actual!r} is not {expected!r}"
    parts = tree.children(expected)
    if isinstance(expected, Tensor):
        torch.testing.assert_close(actual, expected)
    elif parts is None:
        assert actual == expected
    else:
        assert list(tree.children(actual)) == list(parts)
        for key, part in tree.children(actual).items():
            assert_same(part, parts[key])
