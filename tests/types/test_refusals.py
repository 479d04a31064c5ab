"""Annotations that cannot be lowered, and values that do not fit theirs."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Optional, TypeVar, Union

import pytest
import torch
from torch import Tensor
from typing_extensions import TypeAliasType

import declop
from declop import ArgumentError, ContractError, DefinitionError, Mut, Op, Opaque
from tests.support import every_path

from .kinds import Level, Meta, Mode, Options, Scaled, Tiling, compiled, define, t


@dataclasses.dataclass
class Config:
    width: int
    router: Callable


@dataclasses.dataclass
class Node:
    value: Tensor
    children: "list[Node]"


class Link(NamedTuple):
    value: int
    following: Optional["Link"]


Tree = Union[Tensor, list["Tree"]]  # noqa: UP007
Loop = Union[int, "Loop"]
Nest = TypeAliasType("Nest", "int | tuple[Nest, Nest]")


def doubled(annotation, times):
    for _ in range(times):
        annotation = tuple[annotation, annotation]
    return annotation


def taking(annotation, result=Tensor):
    return define("f", lambda self, x, config: x + 1, "refusals", {"x": Tensor, "config": annotation, "return": result})


@pytest.mark.parametrize(
    ("annotation", "message"),
    [
        (Config, r"config\.router: Callable is not a type.*Write Opaque\[Callable\].*register_type"),
        (list[Config | None], r"config\[i\]\.router: Callable"),
        (dict[str, tuple[int, Any]], r"config\[key\]\[1\]: Any"),
        (list, r"config: list is not.*Say what it holds"),
        (set[int], r"config: set\[int\]"),
        (dict[Tensor, int], "the keys of a dict must be"),
        (TypeVar("Free"), "Free could be anything. Give it a bound"),
        ("Missing", "the name Missing is not defined"),
        ("list[", "cannot be evaluated"),
        (Mut[int], "only tensors can be written"),
        (Mut[Tensor] | Tensor, "differ only in a mark"),
        (Node, r"config\.children\[i\]: Node is recursive"),
        (Link, "Link is recursive"),
        (Tree, "Tree is recursive"),
        (Loop, "Loop is recursive"),
        (Nest, "Nest is recursive"),
        (doubled(int, 30), "the dispatcher takes 64"),
        (doubled(None, 30), "too many parts"),
        (doubled(int, 6), "needs 65 schema arguments.*config alone needs 64"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_an_annotation_is_refused_with_its_path(annotation, message):
    with pytest.raises(DefinitionError, match=message):
        taking(annotation)
    assert not hasattr(torch.ops.refusals, "f")


def test_an_opaque_object_cannot_be_returned():
    with pytest.raises(DefinitionError, match=r"result\[1\]: an object that is passed by identity"):
        taking(int, tuple[Tensor, Opaque[object]])


def test_a_default_must_fit():
    with pytest.raises(DefinitionError, match="default of the wrong type: mode must be one of 'a', 'b', but is 'c'"):

        class Bad(Op, namespace="refusals"):
            def forward(self, x: Tensor, mode: Literal["a", "b"] = "c") -> Tensor: ...


@every_path
@pytest.mark.parametrize(
    ("annotation", "value", "message"),
    [
        (Literal["sum", "mean"], "max", "config must be one of 'sum', 'mean', but is 'max'"),
        (Literal[0, 1], True, "config must be one of 0, 1"),
        (Mode, "floor", r"config must be a Mode \(FLOOR, CEIL\), but is 'floor'"),
        (Mode, Level.LOW, "config must be a Mode"),
        (int, 2.5, "config must be an int"),
        (tuple[int, int], (1, 2, 3), "config must be a tuple of length 2, but is a tuple of length 3"),
        (list[Tensor], [t(), 3], r"config\[i\] must be a Tensor"),
        (list[int], "12", "config must be a list"),
        (int | Tensor, "a", "config must be a Tensor or an int"),
        (Meta | None, Meta(t(), "far"), r"config\.longest must be an int"),
        (Tiling, Scaled(t(), None, 1), "config must be a Tiling"),
        (Options, {"steps": 1}, r"config must be a dict with the keys weight, \[steps\], \[bias\]"),
        (Options, {"weight": t(), "step": 1}, "config must be a dict with the keys"),
        (dict[str, int], {1: 1}, r"config\.keys\(\) must be a str"),
    ],
)
def test_a_value_is_refused_by_name(annotation, value, message, path):
    op = taking(annotation)
    with path(), pytest.raises(ArgumentError, match=message):
        op.apply(t(), value)


@pytest.mark.parametrize("annotation", [Literal["sum", "mean"], Mode])
def test_a_caller_of_torch_ops_is_refused_too(annotation):
    with pytest.raises(ArgumentError, match=r"config must be .*but is 'max'"):
        declop.info(taking(annotation)).overload(t(), "max")


def test_slots_that_make_no_value_are_refused():
    overload = declop.info(taking(int | Tensor)).overload
    with pytest.raises(ArgumentError, match="the slots of config hold more than a Tensor or an int"):
        overload(t(), t(), 3)
    with pytest.raises(ArgumentError, match="the slots of config do not make"):
        overload(t(), None, None)


def test_compiled_code_refuses_by_name():
    with pytest.raises(Exception, match=r"config must be one of .*sum.*but is .*max"):
        compiled(taking(Literal["sum", "mean"]).apply, "eager")(t(), "max")


@every_path
def test_a_wrong_result_is_the_kernels_fault(path):
    op = taking(int, Scaled)
    with path(), pytest.raises(ContractError, match="result must be a Scaled of length 3, but is a Tensor"):
        op.apply(t(), 1)
