"""One sample of one op, and the ways in which a check can run it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import attrs
import torch
from torch import Tensor

from .._autograd import derived
from .._compare import named
from .._compare.closeness import EPS32, EPS64, Reference, Tolerance, eps_of
from .._compare.named import Outputs, Point, Run
from .._compare.tensors import copies, is_dense, is_inexact, show
from .._dispatch import aliasing, kernels
from .._dispatch.operator import Operator
from .._functions import use
from .._lower.signature import Flat, fill, tensors_in
from .._op import Op
from .._read.definition import Method, Style
from .._torch import autograd, keys
from .._types import tree
from ._errors import first_line, raised
from ._guard import Guard
from ._report import Failed, Finding
from ._state import seed_devices


@attrs.frozen
class Settings:
    rtol: float = 0.0
    atol: float = 0.0
    backend: Any = "aot_eager"


class Way(NamedTuple):
    """One piece of code that can compute the op."""

    name: str
    method: Method | None
    """None for a kernel that only the dispatcher knows, as that of an existing op."""


class Trial:
    def __init__(self, operator: Operator, op: Op, flat: Flat, settings: Settings) -> None:
        self.operator, self.op, self.flat, self.settings = operator, op, flat, settings
        self.definition, self.signature = operator.definition, operator.signature
        given = named.arguments(self.signature, flat)
        self.point: Point = dict(zip(given, copies(list(given.values()))))
        self.values = [binding.rebuild(flat) for binding in self.signature.arguments + self.signature.fields]
        leaves = tree.leaves(self.values)
        self.generators = [leaf for leaf in leaves if isinstance(leaf, torch.Generator)]
        asked = [leaf for leaf in leaves if isinstance(leaf, torch.device)]
        self.devices = [tensor.device for tensor in given.values()] or asked or [torch.get_default_device()]
        self.backend = keys.backend_of(given.values()) if given else keys.of_device(self.devices[0])
        self.mutable = list(named.arguments(self.signature, flat, self.signature.mutable))
        """The names of the tensors that the op may write."""
        inputs = named.arguments(self.signature, flat, self.signature.differentiable)
        self.differentiable = [name for name, tensor in inputs.items() if is_inexact(tensor) and is_dense(tensor)]
        self.with_gradients: set[str] = set()
        """The names of the outputs that may have gradients, of those seen so far."""
        self.unguarded: str | None = None
        """Why some code had to run with no guard, if any had to."""
        self._found: dict[object, list[Finding]] = {}

    def __str__(self) -> str:
        def show_part(value: object) -> object:
            return _Text(show(value)) if isinstance(value, Tensor) else value

        words = [
            f"{parameter.name}={_shortened(repr(_rendered(value, show_part)))}"
            for parameter, value in zip(self.definition.parameters, self.values)
            if parameter.style is not Style.VAR_KEYWORD or value
        ]
        return f"{self.op!r}({', '.join(words)})"

    def findings(self, check: Callable[[Trial], Iterable[Finding]]) -> list[Finding]:
        """Each check runs once, whether it is asked for or another one depends on it."""
        if check not in self._found:
            found: list[Finding] = []
            try:
                found.extend(check(self))
            except Exception as error:
                found.append(Failed("", raised(error), "the check could not go on; the error says where it arose"))
            self._found[check] = found
        return self._found[check]

    def blamed(self, *checks: Callable[[Trial], Iterable[Finding]]) -> dict[str, str]:
        """The methods that these checks find fault with, each with the name of the first such check."""
        found = [(finding, check) for check in checks[::-1] for finding in self.findings(check)]
        return {finding.method: check.__name__ for finding, check in found if isinstance(finding, Failed)}

    # Which code can run

    @functools.cached_property
    def ways(self) -> list[Way]:
        """Every kernel that takes this sample, with the one that a plain call reaches first, and `forward` last."""
        return self.ways_at(self.point)

    def ways_at(self, point: Point) -> list[Way]:
        operator, definition = self.operator, self.definition
        targets: list[str | type] = [*dict.fromkeys(type(t) for t in point.values() if not is_dense(t)), self.backend]
        flat = self.flat_of(self.fresh(point))
        ways = [
            Way(kernel.method.name, kernel.method)
            for target in targets
            for kernel in kernels.accepting(operator, kernels.candidates(operator, target), flat)
        ]
        if operator.is_foreign(self.backend) or (definition.identity.existing and not ways):
            ways.insert(0, Way(operator.qualname, None))
        return [*dict.fromkeys(ways), *[Way("forward", definition.forward)] * definition.has_body]

    @property
    def reference(self) -> Way:
        """What the op means: `forward`, or where that has no body, the most general kernel."""
        return self.ways[-1]

    @functools.cached_property
    def needs_patterns(self) -> list[list[bool]]:
        """The values of `needs` that a kernel can meet: all that may be true, none, and each alone."""
        if self.signature.needs is None:
            return [[]]
        own = [named.arguments(self.signature, self.flat, argument.slots) for argument in self.signature.arguments]
        every = [any(name in self.differentiable for name in tensors) for tensors in own]
        alone = [[other == index for other in range(len(every))] for index, flag in enumerate(every) if flag]
        return [every, *[[False] * len(every)] * any(every), *(alone if len(alone) > 1 else ())]

    def under(self, needs: Sequence[bool]) -> str:
        return f"With {self.signature.read_needs(needs)}: " if needs else ""

    # Running it

    def seed(self, seed: int = 0) -> None:
        seed_devices(self.devices, seed)
        for generator in self.generators:
            generator.manual_seed(seed)

    def fresh(self, point: Point, together: bool = True) -> Point:
        return dict(zip(point, copies(list(point.values()), together)))

    def flat_of(self, point: Point, needs: Sequence[bool] | None = None) -> Flat:
        flat = fill(self.flat, [point[name] for name in self.point])
        if needs is not None and self.signature.needs is not None:
            flat[self.signature.needs] = list(needs)
        return flat

    def run_on(self, way: Way, point: Point, needs: Sequence[bool] | None = None, seed: int = 0) -> Outputs:
        """Run a kernel on these very tensors. Residuals count only where every gradient is needed."""
        every = self.needs_patterns[0]
        flat = self.flat_of(point, every if needs is None else needs)
        self.seed(seed)
        with autograd.modes(False, False):
            returns = self.operator.call(flat) if way.method is None else self.operator.run(way.method, flat)
            returns = aliasing.clone_if_aliased(returns, tensors_in(flat))
        return named.returned(self.signature, returns, needs in (None, every)) | named.written(self.signature, flat)

    def runner(self, way: Way, needs: Sequence[bool] | None = None, seed: int = 0, poison: bool = False) -> Run:
        return lambda point: self.guarded(lambda own: self.run_on(way, own, needs, seed), point, Guard(poison))

    def guarded(self, run: Run, point: Point, guard: Guard | None = None, together: bool = True) -> Outputs:
        """Run on copies, under a guard if the code allows one."""
        own = self.fresh(point, together)
        try:
            with guard or Guard():
                return run(own)
        except Exception as error:  # Without the guard either it works, or its traceback is the author's own.
            reason = first_line(error)
        outputs = run(self.fresh(point, together))
        self.unguarded = reason
        return outputs

    def outputs_of(self, result: object, flat: Flat) -> Outputs:
        """What a caller sees of a call."""
        kind, signature = self.definition.result, self.signature
        found = list(named.columns("result", kind.columns, kind.flatten(result)))
        self.with_gradients.update(name for name, column, _ in found if column.differentiable)
        self.with_gradients.update(named.after_call(name) for name in self.mutable if name in self.differentiable)
        return {name: value for name, _, value in found} | named.written(signature, flat)

    def _writable(self, point: Point) -> Flat:
        """Autograd forbids writing to a leaf."""
        return self.flat_of(point | {name: point[name].clone() for name in self.mutable if point[name].requires_grad})

    def call(self, point: Point, forced: str | None = None, op: Callable[..., Any] | None = None) -> Outputs:
        """Call the op on these very tensors as its users do, under whatever autograd and transforms are active."""
        if forced is not None:
            with use(self.op, forced):
                return self.call(point, None, op)
        flat = self._writable(point)
        args, kwargs = self.signature.rebuild(flat)
        function: Any = op or self.op
        return self.outputs_of(function(*args, **kwargs), flat)

    def caller(self, way: Way) -> Run:
        """`call`, from the same seed each time."""
        forced = None if way == self.ways[0] else way.name

        def call(point: Point) -> Outputs:
            self.seed()
            return self.call(point, forced)

        return call

    def plainly(self, point: Point) -> Outputs:
        """`forward` as plain PyTorch code, which autograd sees through."""
        flat = self._writable(point)
        if self.signature.needs is not None:
            flat[self.signature.needs] = self.needs_patterns[0]
        self.seed()
        return self.outputs_of(self.signature.unpack(derived.run_forward(self.operator, flat), flat), flat)

    # Judging it

    @functools.cached_property
    def inner_eps(self) -> float:
        """The coarsest precision in which the reference computes, when it is given float64."""
        guard = Guard()
        wide = {name: t.double() if is_dense(t) and t.is_floating_point() else t for name, t in self.point.items()}
        try:
            self.guarded(lambda own: self.run_on(self.reference, own), wide, guard)
        except Exception:
            return EPS64
        return max((torch.finfo(dtype).eps for dtype in guard.dtypes if dtype.is_floating_point), default=EPS64)

    def against(
        self, whose: str, run: Run, point: Point | None = None, slack: float = 1, lenient: bool = False
    ) -> Reference:
        eps = eps_of(self.point.values())
        if eps < EPS32:
            eps = max(eps, min(self.inner_eps, EPS32))
        tolerance = Tolerance(self.settings.rtol, self.settings.atol, eps, slack, lenient)
        return Reference(whose, run, self.point if point is None else point, tolerance)


class _Text(str):
    def __repr__(self) -> str:
        return str(self)


def _rendered(value: object, function: Callable[[object], object]) -> object:
    try:
        return tree.map_leaves(function, value)
    except Exception:  # a container that checks what it holds
        return _Text(f"{type(value).__name__}(...)")


def _shortened(text: str) -> str:
    return text if len(text) <= 200 else text[:197] + "..."
