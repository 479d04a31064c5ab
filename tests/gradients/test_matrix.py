"""Every kind of op under every transform: the plain function's values, or a `MissingRuleError`."""

import re

import pytest
import torch

from declop import MissingRuleError

from ..support import ROOT
from . import uses
from .kinds import KINDS, plain
from .tools import compiled

X = torch.tensor([0.3, 0.7, 1.1], dtype=torch.float64)
W = torch.tensor([0.9, -0.4, 1.3], dtype=torch.float64)
GROUP_OF = {use: group for group, members in uses.GROUPS.items() for use in members}


def documented():
    """The table in the manual is what these tests expect."""
    text = (ROOT / "docs" / "testing.md").read_text().partition("## What works with what")[2]
    table = re.search(r"(\|.*\n)+", text).group()
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
    return {
        row[0]: {group: {"yes": True, "raises": False}[cell] for group, cell in zip(header[2:], row[2:])}
        for row in rows
    }


WORKS = documented()


def test_the_manual_has_every_cell():
    assert list(WORKS) == list(KINDS)
    assert all(list(row) == list(uses.GROUPS) for row in WORKS.values())


def assert_as_documented(use, x, w):
    """Each kind gives the plain function's values where the manual says so, and raises elsewhere."""
    expected, works = use(plain, x, w), {}
    for kind, f in KINDS.items():
        try:
            found = use(f, x.clone(), w.clone())
        except MissingRuleError:
            works[kind] = False
        else:
            torch.testing.assert_close(found, expected, msg=lambda message, kind=kind: f"{kind}: {message}")
            works[kind] = True
    assert works == {kind: row[GROUP_OF[use]] for kind, row in WORKS.items()}


@pytest.mark.parametrize("use", GROUP_OF, ids=lambda use: use.__name__)
def test_eager(use):
    assert_as_documented(use, X, W)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if WORKS[kind]["reverse"]])
def test_finite_differences(kind):
    works, arguments = WORKS[kind], uses.leaves(X, W)
    assert torch.autograd.gradcheck(KINDS[kind], arguments, check_forward_ad=works["forward"], check_batched_grad=True)
    if works["reverse twice"]:
        assert torch.autograd.gradgradcheck(KINDS[kind], arguments, check_fwd_over_rev=works["forward over reverse"])


def together(kinds):
    """One graph for many ops is much quicker to compile than one each. Distinct weights keep errors from cancelling."""
    return lambda x, w: sum(KINDS[kind](x, w) / (index + 1) for index, kind in enumerate(kinds))


def plainly(kinds):
    return lambda x, w: plain(x, w) * sum(1 / (index + 1) for index in range(len(kinds)))


def working(group):
    return [kind for kind in KINDS if WORKS[kind][group]]


@pytest.mark.parametrize(
    ("backend", "dynamic", "wrap"),
    [
        ("aot_eager", True, lambda f: f),
        ("aot_eager", False, uses.checkpointed),
        ("aot_eager", False, uses.selectively),
        ("inductor", False, lambda f: f),
    ],
    ids=["dynamic", "checkpoint", "selective", "inductor"],
)
def test_training_a_compiled_function(backend, dynamic, wrap):
    kinds = [kind for kind in working("reverse") if wrap is not uses.selectively or "in place" not in kind]
    f = torch.compile(wrap(together(kinds)), backend=backend, fullgraph=True, dynamic=dynamic)
    for size in (3, 2)[: 1 + dynamic]:
        x, w = X[:size].clone(), W[:size].clone()
        torch.testing.assert_close(uses.backward(f, x, w), uses.backward(plainly(kinds), x, w))


TRACED = [uses.vmap, uses.grad, uses.per_sample, uses.jvp, uses.dual_tensors, uses.grad_of_grad, uses.jvp_of_grad]


@pytest.mark.parametrize("use", TRACED, ids=lambda use: use.__name__)
def test_compiled_transform(use):
    kinds = working(GROUP_OF[use])
    f = together(kinds)
    torch.testing.assert_close(compiled(lambda x, w: use(f, x, w))(X, W), use(plainly(kinds), X, W))


@pytest.mark.parametrize(
    ("use", "kind"),
    [(use, kind) for use in TRACED for kind in KINDS if not WORKS[kind][GROUP_OF[use]]],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_compiled_transform_raises(use, kind):
    f = KINDS[kind]
    with pytest.raises(Exception, match=r"cannot be differentiated|has no (forward-mode|higher) derivative"):
        compiled(lambda x, w: use(f, x, w))(X, W)


def test_compiled_autograd():
    kinds = ["kernel", "all opaque", "residuals alone", "saved", "opaque in place", "lists", "several"]
    f, graphs = together(kinds), []

    def backend(graph):
        graphs.append(graph)
        return compiled(graph)

    for scale in (1, 2):
        with torch._dynamo.compiled_autograd._enable(backend):
            found = uses.backward(f, X * scale, W)
        torch.testing.assert_close(found, uses.backward(plainly(kinds), X * scale, W))
    assert len(graphs) == 1
