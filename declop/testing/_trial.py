"""One sample of one op, and all that a check can do with it.

The checks share these terms:

- *inputs*: the tensors of a call, by name. A check varies them, and keeps the other arguments of the sample.
- a *run*: a function from inputs to named outputs, such as one kernel, a compiled call or a gradient.
- an *impl*: one implementation of the op, which is a kernel or `forward`.
- the *reference*: the impl that defines what the op means. The others are compared with it.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import attrs
import torch
from torch import Tensor

from .._autograd import derived
from .._compare import named
from .._compare.closeness import EPS32, EPS64, Reference, Tolerance, eps_of, widened
from .._compare.named import Inputs, Outputs, Run
from .._compare.tensors import copies, is_dense, is_inexact, show
from .._dispatch import aliasing, kernels, random_state
from .._dispatch.operator import Operator
from .._functions import use
from .._lower.signature import Flat, fill, tensors_in
from .._op import Op
from .._read.definition import Method, Style
from .._torch import autograd, keys
from .._types import tree
from ._errors import first_line, raised
from ._guard import MemoryGuard
from ._report import Failed, Finding
from ._state import seed_devices

_Kept = TypeVar("_Kept")


@attrs.frozen
class Settings:
    rtol: float = 0.0
    atol: float = 0.0
    backend: Any = "aot_eager"
    nonfinite: bool = False
    asked: Collection[str] | None = None
    """The checks that will be reported, or None for all. A fault may be left only to one of these."""


class Impl(NamedTuple):
    """One implementation of the op: a kernel, or `forward`."""

    name: str
    method: Method | None
    """None for a kernel that only the dispatcher knows, as that of an existing op."""


class Trial:
    def __init__(self, operator: Operator, op: Op, flat: Flat, settings: Settings) -> None:
        self.operator, self.op, self.flat, self.settings = operator, op, flat, settings
        self.definition, self.signature = operator.definition, operator.signature
        given = named.arguments(self.signature, flat)
        self.inputs: Inputs = dict(zip(given, copies(list(given.values()))))
        self.values = [binding.rebuild(flat) for binding in self.signature.arguments + self.signature.fields]
        leaves = tree.leaves(self.values)
        self.generators = [leaf for leaf in leaves if isinstance(leaf, torch.Generator)]
        asked = [leaf for leaf in leaves if isinstance(leaf, torch.device)]
        self.devices = [tensor.device for tensor in given.values()] or asked or [torch.get_default_device()]
        self.backend = keys.backend_of(given.values()) if given else keys.of_device(self.devices[0])
        self.mutable = list(named.arguments(self.signature, flat, self.signature.mutable))
        """The names of the tensors that the op may write."""
        self.updated = list(named.arguments(self.signature, flat, self.signature.updated))
        """Those whose new values mean something: all but the `Scratch` ones."""
        self.scratch = [name for name in self.mutable if name not in self.updated]
        tracked = named.arguments(self.signature, flat, self.signature.differentiable)
        self.differentiable = [name for name, tensor in tracked.items() if is_inexact(tensor) and is_dense(tensor)]
        self.with_gradients: set[str] = set()
        """The names of the outputs that may have gradients, of those seen so far."""
        self.unguarded: str | None = None
        """Why some code had to run with no guard, if any had to."""
        self.stand_in: Trial | None = None
        """For a recorded call, a small one of the same kind. The checks that run the op many times use that."""
        self._found: dict[object, list[Finding]] = {}
        self._kept: dict[object, Any] = {}

    def derive(self, inputs: Inputs) -> Trial:
        """The same call with other tensors."""
        return self._like(self.op, self.flat_of(self.inputs | inputs))

    def derive_with(self, position: int, value: object) -> Trial:
        """The same call with another value at one position of `values`. Raises if the op's types or validators do."""
        op, values, count = self.op, list(self.values), len(self.signature.arguments)
        if position < count:
            values[position] = value
        else:
            field = attrs.fields_dict(type(op))[self.signature.fields[position - count].parameter.name]
            op = attrs.evolve(op, **{field.alias or field.name: value})  # type: ignore[misc]
        return self._like(op, self.signature.flatten(op, values[:count]))

    def _like(self, op: Op, flat: Flat) -> Trial:
        other = Trial(self.operator, op, flat, self.settings)
        other.with_gradients = self.with_gradients
        if "inner_eps" in vars(self):
            other.inner_eps = self.inner_eps
        return other

    def kept(self, make: Callable[..., _Kept], *args: object) -> _Kept:
        """`make(self, *args)`, which is worked out once for this sample."""
        key = (make, *args)
        if key not in self._kept:
            self._kept[key] = make(self, *args)
        made: _Kept = self._kept[key]
        return made

    @property
    def elements(self) -> int:
        return sum(tensor.numel() for tensor in self.inputs.values() if is_dense(tensor))

    def __str__(self) -> str:
        given = zip(self.definition.parameters, self.values)
        words = [f"{p.name}={_abbreviated(value)}" for p, value in given if p.style is not Style.VAR_KEYWORD or value]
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
        found = [(finding, check) for check in checks[::-1] for finding in (self.stand_in or self).findings(check)]
        return {finding.method: check.__name__ for finding, check in found if isinstance(finding, Failed)}

    # Which code can run

    @functools.cached_property
    def impls(self) -> list[Impl]:
        """Every kernel that takes this sample, with the one that a plain call reaches first, and `forward` last."""
        return self.impls_for(self.inputs)

    def impls_for(self, inputs: Inputs) -> list[Impl]:
        operator, definition = self.operator, self.definition
        targets: list[str | type] = [*dict.fromkeys(type(t) for t in inputs.values() if not is_dense(t)), self.backend]
        flat = self.flat_of(self.copied(inputs)) if operator.kernels else []
        found = (kernels.accepting(operator, kernels.candidates(operator, target), flat) for target in targets)
        impls = [Impl(kernel.method.name, kernel.method) for accepted in found for kernel in accepted]
        if operator.is_foreign(self.backend) or (definition.identity.existing and not impls):
            impls.insert(0, Impl(operator.qualname, None))
        if definition.has_body:
            impls.append(Impl("forward", definition.forward))
        return list(dict.fromkeys(impls))

    @property
    def reference(self) -> Impl:
        """What the op means: `forward`, or where that has no body, the most general kernel."""
        return self.impls[-1]

    @functools.cached_property
    def needs_patterns(self) -> list[list[bool]]:
        """The values of `needs` that a kernel can meet: all that may be true, none, and each alone."""
        if self.signature.needs is None:
            return [[]]
        own = [named.arguments(self.signature, self.flat, argument.slots) for argument in self.signature.arguments]
        every = [any(name in self.differentiable for name in tensors) for tensors in own]
        alone = [[other == index for other in range(len(every))] for index, flag in enumerate(every) if flag]
        if not alone:
            return [every]
        return [every, [False] * len(every), *(alone if len(alone) > 1 else ())]

    def needs_label(self, needs: Sequence[bool]) -> str:
        return f"With {self.signature.read_needs(needs)}: " if needs else ""

    # Running it

    def seed(self, seed: int = 0) -> None:
        seed_devices(self.devices, seed)
        for generator in self.generators:
            generator.manual_seed(seed)

    def copied(self, inputs: Inputs, aliased: bool = True) -> Inputs:
        """Copies of the inputs. With `aliased`, those that share memory still do; autograd needs them apart."""
        return dict(zip(inputs, copies(list(inputs.values()), aliased)))

    def on_copies(self, run: Run) -> Run:
        return lambda inputs: run(self.copied(inputs, aliased=False))

    def flat_of(self, inputs: Inputs, needs: Sequence[bool] | None = None) -> Flat:
        flat = fill(self.flat, [inputs[name] for name in self.inputs])
        if needs is not None and self.signature.needs is not None:
            flat[self.signature.needs] = list(needs)
        return flat

    def run_on(self, impl: Impl, inputs: Inputs, needs: Sequence[bool] | None = None, seed: int = 0) -> Outputs:
        """Run a kernel on these very tensors. Residuals count only where every gradient is needed."""
        every = self.needs_patterns[0]
        flat = self.flat_of(inputs, every if needs is None else needs)
        self.seed(seed)
        with autograd.modes(False, False):
            returns = self.operator.call(flat) if impl.method is None else self.operator.run(impl.method, flat)
            returns = aliasing.clone_if_aliased(returns, tensors_in(flat))
        return named.returned(self.signature, returns, needs in (None, every)) | named.written(self.signature, flat)

    def runner(self, impl: Impl, needs: Sequence[bool] | None = None, seed: int = 0, poison: bool = False) -> Run:
        return lambda inputs: self.guarded(lambda own: self.run_on(impl, own, needs, seed), inputs, MemoryGuard(poison))

    def error_from(self, impl: Impl, inputs: Inputs | None = None) -> Exception | None:
        """What an impl raises on these inputs, or on those of the sample."""
        try:
            self.runner(impl)(self.inputs if inputs is None else inputs)
        except Exception as error:
            return error
        return None

    def runnable(self) -> list[Impl]:
        """The impls that do not raise on the sample. The check `kernels` reports the others."""
        return [impl for impl in self.impls if self.kept(Trial.error_from, impl) is None]

    def draws(self, impl: Impl) -> bool:
        """Whether an impl uses random numbers on this sample. One with a dropout of 0 does not."""
        if not self.definition.is_random or self.generators:
            return self.definition.is_random
        self.seed()
        before = random_state.current(list(self.inputs.values()))
        self.run_on(impl, self.copied(self.inputs))
        return bool(random_state.current(list(self.inputs.values())) != before)

    def guarded(self, run: Run, inputs: Inputs, guard: MemoryGuard | None = None, aliased: bool = True) -> Outputs:
        """Run on copies, under a guard if the code allows one."""
        own = self.copied(inputs, aliased)
        try:
            with guard or MemoryGuard():
                return run(own)
        except Exception as error:  # Run it again unguarded: either that works, or it gives a traceback without ours.
            reason = first_line(error)
        outputs = run(self.copied(inputs, aliased))
        self.unguarded = reason
        return outputs

    def outputs_of(self, result: object, flat: Flat) -> Outputs:
        """What a caller sees of a call."""
        kind, signature = self.definition.result, self.signature
        found = list(named.columns("result", kind.columns, kind.flatten(result)))
        self.with_gradients.update(name for name, column, _ in found if column.differentiable)
        self.with_gradients.update(named.after_call(name) for name in self.mutable if name in self.differentiable)
        return {name: value for name, _, value in found} | named.written(signature, flat)

    def _writable(self, inputs: Inputs) -> Flat:
        """The call's slots, with clones of the Mut inputs that require grad, since a leaf may not be written to."""
        clones = {name: inputs[name].clone() for name in self.mutable if inputs[name].requires_grad}
        return self.flat_of(inputs | clones)

    def call(self, inputs: Inputs, op: Callable[..., Any] | None = None) -> Outputs:
        """Call the op on these very tensors as its users do, under whatever autograd and transforms are active."""
        flat = self._writable(inputs)
        args, kwargs = self.signature.rebuild(flat)
        function: Any = op or self.op
        return self.outputs_of(function(*args, **kwargs), flat)

    def reaching(self, impl: Impl, force: bool = False) -> contextlib.AbstractContextManager[object]:
        """A block in which calls run this impl. It is forced if a plain call would not reach it."""
        return use(self.op, impl.name) if force or impl != self.impls[0] else contextlib.nullcontext()

    def caller(self, impl: Impl, force: bool = False, op: Callable[..., Any] | None = None) -> Run:
        """`call` of one impl, from the same seed each time."""

        def call(inputs: Inputs) -> Outputs:
            self.seed()
            with self.reaching(impl, force):
                return self.call(inputs, op)

        return call

    def plain_forward(self, inputs: Inputs) -> Outputs:
        """`forward` as plain PyTorch code, which autograd sees through."""
        flat = self._writable(inputs)
        if self.signature.needs is not None:
            flat[self.signature.needs] = self.needs_patterns[0]
        self.seed()
        return self.outputs_of(self.signature.unpack(derived.run_forward(self.operator, flat), flat), flat)

    # Comparing results

    @functools.cached_property
    def inner_eps(self) -> float:
        """The coarsest precision in which the reference computes, when it is given float64."""
        guard = MemoryGuard()
        wide = self.inputs | widened({name: t for name, t in self.inputs.items() if t.is_floating_point()})
        try:
            self.guarded(lambda own: self.run_on(self.reference, own), wide, guard)
        except Exception:
            return EPS64
        return max((torch.finfo(dtype).eps for dtype in guard.dtypes if dtype.is_floating_point), default=EPS64)

    @property
    def eps(self) -> float:
        """The precision to which the op can be expected to compute on this sample."""
        eps = eps_of(self.inputs.values())
        return eps if eps >= EPS32 else max(eps, min(self.inner_eps, EPS32))

    def against(
        self, whose: str, run: Run, inputs: Inputs | None = None, slack: float = 1, lenient: bool = False
    ) -> Reference:
        """The results of a run, with the tolerance within which others must match them. `whose` names it in reports."""
        tolerance = Tolerance(self.settings.rtol, self.settings.atol, self.eps, slack, lenient)
        return Reference(whose, run, self.inputs if inputs is None else inputs, tolerance)


class Verbatim(str):
    """Text whose repr has no quotes."""

    def __repr__(self) -> str:
        return str(self)


def _abbreviated(value: object) -> str:
    """The repr of an argument, with each tensor shown by its dtype and shape."""
    try:
        text = repr(tree.map_leaves(lambda leaf: Verbatim(show(leaf)) if isinstance(leaf, Tensor) else leaf, value))
    except Exception:  # a container that checks what it holds
        text = f"{type(value).__name__}(...)"
    return text if len(text) <= 200 else text[:197] + "..."
