"""What `inspect` and `help` show for an op."""

import inspect
import pydoc

import pytest
import torch
from torch import Tensor

from declop import Needs, Op, WithResiduals


@pytest.mark.parametrize("quote", [lambda annotation: annotation, lambda _: "WithResiduals[Tensor, Tensor]"])
def test_a_call_has_the_signature_and_the_docstring_of_forward(quote):
    class Scale(Op):
        """The class."""

        by: float = 2.0

        def forward(self, x: Tensor, /, shift: float = 0.0, *, needs: Needs = Needs()) -> quote(
            WithResiduals[Tensor, Tensor]
        ):
            """Scale and shift."""
            return WithResiduals(x * self.by + shift, x + 1)

    expected = "(x: torch.Tensor, /, shift: float = 0.0) -> torch.Tensor"
    for _ in range(2):  # before and after the code is generated
        for call in (Scale.apply, Scale(), Scale().__call__):
            assert str(inspect.signature(call)) == expected
        assert Scale.apply.__doc__ == Scale.__call__.__doc__ == "Scale and shift."
        assert f"apply{expected}\n    Scale and shift." in pydoc.plain(pydoc.render_doc(Scale.apply))
        page = pydoc.plain(pydoc.render_doc(Scale))
        assert f"__call__(self, {expected[1:]}" in page and "__init__(self, *, by: float = 2.0)" in page
        assert f"apply{expected}" in page
        Scale.apply(torch.ones(1)), Scale()(torch.ones(1))
    assert "apply" in dir(Scale)


def test_without_a_docstring_of_forward_that_of_the_class_is_shown():
    class Total(Op):
        """Add them up."""

        @staticmethod
        def forward(*xs: Tensor) -> Tensor:
            return sum(xs)

    assert (
        str(inspect.signature(Total.apply)) == str(inspect.signature(Total())) == "(*xs: torch.Tensor) -> torch.Tensor"
    )
    assert Total.apply.__doc__ == "Add them up."


def test_a_call_of_an_imported_op_shows_its_schemas():
    from declop.ops.aten import Add

    tensor, scalar = (str(overload._schema) for overload in (torch.ops.aten.add.Tensor, torch.ops.aten.add.Scalar))
    assert tensor in Add.apply.__doc__ and scalar in Add().__call__.__doc__
    assert tensor in Add.Tensor.apply.__doc__ and scalar not in Add.Tensor.apply.__doc__
