"""The generated `__init__` does what that of attrs does, in eager mode and under Dynamo."""

import pickle

import attrs
import pytest
import torch
from torch import Tensor

from declop import Op

SEEN = []


def positive(op, field, value):
    if value <= 0:
        raise ValueError(f"{field.name} must be positive")


class Scale(Op, namespace="core_init"):
    by: float = attrs.field(default=1.0, validator=positive)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.by


def test_validators_can_be_disabled():
    with attrs.validators.disabled():
        stored = pickle.dumps(Scale(by=-2))
        assert pickle.loads(stored)(torch.ones(1)) == -2
    for make in (lambda: Scale(by=-2), lambda: pickle.loads(stored)):
        with pytest.raises(ValueError, match="by must be positive"):
            make()


def test_compiled_code_follows_the_switch_for_validators():
    def scale(x):
        try:
            return Scale(by=-2.0)(x)
        except ValueError:
            return x * 0

    compiled, x = torch.compile(scale, backend="eager", fullgraph=True), torch.ones(1)
    with attrs.validators.disabled():
        assert compiled(x) == -2
    assert compiled(x) == 0


@pytest.mark.parametrize("run", [lambda f: f, lambda f: torch.compile(f, backend="eager", fullgraph=True)])
@pytest.mark.parametrize("given", [{"by": "2"}, {"by": 2, "shift": 3.0, "dims": (0,)}])
def test_pre_init_gets_the_arguments_that_attrs_gives_it(run, given):
    SEEN.clear()

    def body(cls):
        class Affine(cls):
            by: float = attrs.field(converter=float)
            _shift: float = 0.5
            dims: tuple[int, ...] = attrs.Factory(tuple)
            hidden: int = attrs.field(default=1, init=False)

            def __attrs_pre_init__(self, *, by, shift, dims):
                SEEN.append((by, shift, dims))

            def forward(self, x: Tensor) -> Tensor:
                return x * self.by + self._shift + len(self.dims)

        return Affine

    plain, op, x = attrs.define(body(object), kw_only=True, slots=False), body(Op), torch.ones(1)
    assert plain(**given).forward(x) == run(lambda x: op(**given)(x))(x)
    assert len(SEEN) == 2 and SEEN[0] == SEEN[1]


def test_pre_init_may_take_no_arguments():
    seen = []

    class Noted(Scale):
        def __attrs_pre_init__(self):
            seen.append(dict(vars(self)))

    assert Noted(by=3).by == 3 and seen[-1] == {}
