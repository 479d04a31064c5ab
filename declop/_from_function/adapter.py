"""What the methods of the op do: run those of the Function, with its `ctx` carried in the residuals."""

from __future__ import annotations

import types
from collections.abc import Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from .._autograd.attach_derivative import attach_derivative, refusing, to_front
from .._autograd.call_record import cloned
from .._autograd.function import may_differentiate
from .._dispatch.escape_detection import LeftTorch, summary
from .._dispatch.operator import Operator
from .._errors import ContractError, DeclopError, MissingRuleError
from .._lower.signature import Flat
from .._markers import ByArgument, Needs, WithResiduals
from .._op import operator_of
from .._torch import autograd, tracing, transforms, writes
from .._types import tree
from . import context, plain_tensors
from .context import Context, Layout, Residuals, map_tensors, tensors_of
from .parameters import FunctionParameter
from .probing import Behaviour
from .running import (
    ForwardRun,
    FunctionInfo,
    Method,
    autocast_block,
    has_changed,
    is_once_differentiable,
    versions_of,
)

Returned = WithResiduals[Any, Residuals]


@attrs.define(eq=False)
class Adapter:
    """Its methods take the arguments as the Function does, in one sequence with `*args` spread out."""

    info: FunctionInfo
    parameters: Sequence[FunctionParameter]
    behaviour: Behaviour
    examples: Sequence[object]
    effects: bool | None
    """The keyword, if it was given."""
    returns_tuple: bool
    is_traced: bool = False

    @property
    def takes_result(self) -> bool:
        """Whether `backward` does. An object may refer to any tensor, and a later write to a saved one raises."""
        return self.behaviour.saves_result or self.behaviour.keeps_objects

    @property
    def _copies_for_objects(self) -> bool:
        """Compiled code reuses the memory of a tensor that it is done with, though an object may still refer to it."""
        return self.behaviour.keeps_objects and self.is_traced

    def parameter_at(self, index: int) -> FunctionParameter:
        return self.parameters[min(index, len(self.parameters) - 1)]

    def is_named(self, index: int, rule: str) -> bool:
        """Whether `backward` or `jvp` takes the parameter at this position, so that it needs no residual.

        What `backward` takes is saved. But only an argument that it takes can pass on a second derivative.
        """
        behaviour, parameter = self.behaviour, self.parameter_at(index)
        if index in behaviour.written or index in behaviour.dirty.values():
            return False
        if rule == "jvp" or behaviour.saved_arguments is None or behaviour.keeps_objects:
            return parameter.is_opaque or parameter.may_be_tensor
        return parameter.is_opaque or any(self.parameter_at(at) is parameter for at in behaviour.saved_arguments)

    def _for_each(self, values: ByArgument[Any], count: int) -> list[Any]:
        return [getattr(values, self.parameter_at(index).name) for index in range(count)]

    # The forward pass

    def forward(self, forward: Method, arguments: Sequence[Any], needs: Needs, autocast: str | None) -> Returned:
        flags = [
            need and autograd.is_inexact(value) if isinstance(value, Tensor) else None
            for value, need in zip(arguments, self._for_each(needs, len(arguments)))
        ]
        given = arguments
        if self._copies_for_objects:
            given = [
                map_tensors(_copy, value) if self.is_named(index, "backward") else value
                for index, value in enumerate(arguments)
            ]
        contents = {index: tree.leaves(value) for index, value in enumerate(given) if self._is_copy(index, value)}
        run = self.info.run_forward(forward, given, flags, autocast)
        self.check_declared(run)
        if changed := [index for index, before in contents.items() if has_changed(given[index], before)]:
            raise self.undeclared(f"forward changes {self._names(changed)}, of which the op gives it only a copy")
        tensors, *others = self.pack(run, flags)
        dirty = self.behaviour.dirty
        results = [
            arguments[dirty[at]] if at in dirty else map_tensors(self._as_output, result)
            for at, result in enumerate(run.results)
        ]
        return WithResiduals(
            tuple(results) if run.is_tuple else results[0], (list(map(self._as_output, tensors)), *others)
        )

    def _is_copy(self, index: int, value: object) -> bool:
        """Whether this argument is a container that is passed by value."""
        return tree.children(value) is not None and not self.parameter_at(index).is_opaque

    def _as_output(self, tensor: Tensor) -> Tensor:
        """Compiled code overwrites an op's outputs once it is done with them."""
        if self.behaviour.reuses_tensors or self._copies_for_objects:
            return _copy(tensor)
        return tensor.detach() if tensor.requires_grad else tensor

    def check_declared(self, run: ForwardRun) -> None:
        behaviour = self.behaviour
        for index, value in enumerate(run.arguments):
            if isinstance(value, Tensor) and not self.parameter_at(index).may_be_tensor and autograd.is_inexact(value):
                raise self.undeclared(
                    f"forward gets a tensor as {self._names([index])}, which the op gives no gradient"
                )
        if len(run.dirty) < len(set(map(id, run.ctx.dirty_tensors))):
            raise ContractError(
                f"{self.info.title}.forward marks a tensor dirty that is not both an argument and a result.\n"
                "Mark only arguments, and return each of them."
            )
        if run.dirty != behaviour.dirty:
            marked, declared = (self._names(dirty.values()) for dirty in (run.dirty, behaviour.dirty))
            raise self.undeclared(f"forward marks {marked} as dirty, but the op was made for {declared}")
        declared_writes = [run.arguments[index] for index in (*behaviour.written, *behaviour.dirty.values())]
        bases = [writes.base_of(tensor) for tensor in tensors_of(declared_writes)]
        for index in run.written:  # Views of one tensor share a version counter.
            if not all(any(writes.base_of(t) is base for base in bases) for t in tensors_of(run.arguments[index])):
                raise self.undeclared(f"forward writes to {self._names([index])}, which the op only reads")
        floating = {
            at for at, value in enumerate(run.results) if isinstance(value, Tensor) and autograd.is_inexact(value)
        }
        if run.non_differentiable != behaviour.non_differentiable & floating:
            raise self.undeclared(
                f"forward marks the results {sorted(run.non_differentiable)} as not differentiable, but the op was "
                f"made for {sorted(behaviour.non_differentiable)}"
            )

    def _names(self, positions: Any) -> str:
        return ", ".join(self.parameter_at(index).name for index in positions) or "nothing"

    def undeclared(self, problem: str) -> ContractError:
        return ContractError(
            f"{self.info.title}.{problem}.\nGive from_function example arguments on which it does the same. If that "
            "differs between calls, make one op for each case, with its own name=."
        )

    def pack(self, run: ForwardRun, needs: Sequence[bool | None]) -> Residuals:
        ctx, title = run.ctx, self.info.title
        differentiable = [
            result
            for at, result in enumerate(run.results)
            if isinstance(result, Tensor) and autograd.is_inexact(result) and at not in run.non_differentiable
        ]

        def requires_grad(tensor: Tensor) -> bool:
            is_result = any(needs) and any(tensor is result for result in differentiable)
            return self.info.reads_requires_grad and (tensor.requires_grad or is_result)

        packer = context.Packer(tensors_of(run.arguments), requires_grad, self.behaviour.keeps_objects)

        def pack(name: str, value: object) -> context.Place:
            try:
                return packer.pack_attribute(value)
            except context.CannotCarry as error:
                raise self.undeclared(f"forward keeps {error} in ctx.{name}, for which the op has no place") from None

        packer.known = self._known(run, "backward")
        if self.behaviour.keeps_objects:
            packer.keep_arguments(run.arguments)
        written = tensors_of([run.arguments[index] for index in self.behaviour.written])
        attributes = []
        for name, value in vars(ctx).items():
            if any(tensor is other for tensor in tensors_of(value) for other in written):
                raise ContractError(
                    f"{title}.forward writes to an argument and keeps it in ctx.{name}, so backward would see what "
                    "later calls write.\nKeep a clone, or use ctx.save_for_backward."
                )
            attributes.append(("container", tuple, packer.pack(name), pack(name, value)))
        if self.behaviour.draws_numbers and (packer.tensors or packer.objects) and autograd.is_recomputing():
            raise ContractError(
                f"{title}.forward draws from a generator that a checkpoint does not rewind, so backward would find "
                "another draw on ctx than forward used.\nDraw from torch's generator, or do without the checkpoint."
            )
        saved = pack("saved_tensors", tuple(ctx.to_save))
        shapes = [
            (tuple(result.shape), result.dtype, result.device)
            if isinstance(result, Tensor) and not any(result is other for other in differentiable)
            else None
            for result in run.results
        ]
        without_gradient = packer.pack(shapes)
        packer.known = self._known(run, "jvp")
        for_jvp = pack("saved_for_forward", tuple(ctx.saved_for_forward) if self.info.defines("jvp") else ())
        contents = "container", tuple, ("container", dict, *attributes), saved, without_gradient, for_jvp
        copies = {id(value) for index, value in enumerate(run.arguments) if self._is_copy(index, value)}
        copied = tuple(name for name, value in vars(ctx).items() if id(value) in copies and type(value) is not tuple)
        layout = Layout(tuple(needs), bool(ctx.materialize_grads), contents, copied, run.repeated)
        return packer.residuals(layout)

    def _known(self, run: ForwardRun, rule: str) -> dict[int, context.Place]:
        known: dict[int, context.Place] = {}
        if rule == "jvp" or self.takes_result:
            known |= {id(value): ("result", at) for at, value in enumerate(run.results) if isinstance(value, Tensor)}
        for index, value in enumerate(run.arguments):
            has_identity = isinstance(value, Tensor) or self.parameter_at(index).is_opaque
            if has_identity and self.is_named(index, rule):
                known[id(value)] = "argument", index
        return known

    def flatten(self, op: object, arguments: Sequence[Any], needs: Needs, autocast: str | None) -> Flat:
        signature, count = operator_of(op).signature, sum(not parameter.is_variadic for parameter in self.parameters)
        values = list(arguments) if count == len(self.parameters) else [*arguments[:count], tuple(arguments[count:])]
        flat = signature.flatten(op, [*values, autocast])
        assert signature.needs is not None
        flat[signature.needs] = [getattr(needs, argument.parameter.name) for argument in signature.arguments]
        return flat

    def under_autocast(self, op: object, device: str, arguments: Sequence[Any], needs: Needs) -> Returned:
        """Autocast acts inside a Function, but never inside a kernel. So its setting becomes an argument."""
        dtype = str(torch.get_autocast_dtype(device)).removeprefix("torch.")
        operator, flat = operator_of(op), self.flatten(op, arguments, needs, f"{device}:{dtype}")
        return unflatten(operator, operator.call(flat), flat)

    # Derivatives

    def backward(
        self, op: object, backward: Method, grad: Any, arguments: Sequence[Any], result: Any, residuals: Residuals
    ) -> tuple[Any, ...]:
        grads, results = (
            list(value) if self.returns_tuple and value is not None else [value] for value in (grad, result)
        )
        groups = [grads, list(arguments), results, residuals[0]]
        tensors = [_resolved(value) for group in groups for value in group if isinstance(value, Tensor)]
        if self.behaviour.changes_state and tracing.has_no_data(tensors):
            raise LeftTorch("it may read state that forward changes")

        def run(*given: Tensor) -> Sequence[Any]:
            remaining = iter(cloned(list(given), given) if self.behaviour.backward_writes else given)
            grads, arguments, results, kept = (
                [next(remaining) if isinstance(value, Tensor) else value for value in group] for group in groups
            )
            return self._run_backward(backward, grads, arguments, results, (kept, *residuals[1:]))

        if is_once_differentiable(backward):
            with autograd.modes(False, False):
                found = self._run_somehow(run, tensors)
            found = self._without_derivative(found, tensors)
        else:
            found = self._run_somehow(run, tensors)
        return self._by_parameter(operator_of(op), found, context.layout_of(residuals))

    def _run_somehow(self, run: Method, tensors: Sequence[Tensor]) -> Sequence[Any]:
        try:
            found: Sequence[Any] = run(*tensors)
            return found
        except Exception as error:
            is_final = isinstance(error, DeclopError) or autograd.stops_recomputation(error)
            is_wrapped = transforms.active() or any(map(transforms.is_legacy_batched, tensors))
            is_traced = tracing.has_no_data(tensors)
            if is_final or not (is_wrapped or torch.is_grad_enabled()) or (is_traced and not transforms.active()):
                raise
            if is_traced or "Functionalize" in transforms.kinds():
                where = "a compiled torch.func transform" if is_traced else "torch.func.functionalize"
                raise MissingRuleError(
                    f"{self.info.title}.backward fails under {where}, where tensors have no memory of their own "
                    f"({summary(error)}).\nWrite it in plain torch code, or take the gradient outside."
                ) from error
        return plain_tensors.call(self.info.title, run, tensors)  # If it is wrong as well, it fails again there.

    def _run_backward(
        self, backward: Method, grads: list[Any], arguments: Sequence[Any], results: Sequence[Any], residuals: Residuals
    ) -> Sequence[Any]:
        layout = context.layout_of(residuals)
        if not (torch.is_grad_enabled() or transforms.active()):
            residuals = (list(map(_as_leaf, residuals[0])), *residuals[1:])
        attributes, saved, without_gradient, _ = context.unpack(residuals, arguments, results)
        ctx = _restored(layout, attributes, saved)
        grads = [
            grad if isinstance(grad, Tensor) and meta is None else None for grad, meta in zip(grads, without_gradient)
        ]
        for at, last in layout.repeated:  # To torch they are one tensor, whose gradient arrives in its last place.
            grad, other = grads[at], grads[last]
            if grad is not None:
                grads[at], grads[last] = torch.zeros_like(grad), grad if other is None else grad + other
        if layout.materialize_grads:
            grads = [
                grad if meta is None else torch.zeros(meta[0], dtype=meta[1], device=meta[2])
                for grad, meta in zip(grads, without_gradient)
            ]
        else:
            grads = _none_for_zeros(grads)
        given = [] if self.behaviour.backward_writes else [grads, saved, list(attributes.values())]
        before, contents = versions_of(given), {name: tree.leaves(attributes[name]) for name in layout.copied}
        found = self.info.run_backward(backward, ctx, grads)
        for name in (name for name in contents if has_changed(attributes[name], contents[name])):
            raise self.undeclared(f"backward changes the argument in ctx.{name}, of which the op gives it only a copy")
        if versions_of(given) != before:
            raise self.undeclared("backward writes to a gradient or a saved tensor, and the op gives it no copies")
        for name, value in vars(ctx).items():
            if value is not None and value is not attributes.get(name):
                raise ContractError(
                    f"{self.info.title}.backward assigns to ctx.{name}, but each backward pass of an op gets ctx as "
                    "forward left it.\nUse a local variable."
                )
        return found

    def _without_derivative(self, found: Sequence[Any], tensors: Sequence[Tensor]) -> Sequence[Any]:
        present = [value for value in found if isinstance(value, Tensor)]
        if not (present and may_differentiate(tensors)):
            return found
        problem = f"{self.info.title}.backward is once_differentiable, so it gives no higher derivative and no tangent"
        error = f"{problem}.\nWrite it in differentiable torch code and remove the decorator; for tangents, write jvp."
        attached = iter(attach_derivative(present, refusing(lambda: MissingRuleError(error)), tensors))
        return [next(attached) if isinstance(value, Tensor) else value for value in found]

    def _by_parameter(self, operator: Operator, found: Sequence[Any], layout: Layout) -> tuple[Any, ...]:
        """Like torch, it takes extra Nones. It does without those for defaults, which the call may have left out."""
        count, title = len(layout.needs), self.info.title
        missing = range(len(found), count)
        if any(value is not None for value in found[count:]) or any(
            layout.needs[index] is not None or not self.parameter_at(index).has_default for index in missing
        ):
            raise ContractError(
                f"{title}.backward returned {len(found)} gradients, but forward has {count} arguments.\n"
                "Return one for each, and None for those that are no tensors."
            )
        grads = [*found[:count], *(None for _ in missing)]
        for index, grad in enumerate(grads):
            if grad is not None and index in self.behaviour.written:
                raise self.undeclared(f"backward gives a gradient for {self._names([index])}, which forward overwrites")
            if grad is not None and layout.needs[index] is None:
                problem = f"{title}.backward returned a gradient for {self._names([index])}, which is no tensor"
                raise ContractError(f"{problem}.\nReturn None in its place.")
        pairs = enumerate(zip(self.parameters, operator.definition.parameters))
        return tuple(
            tuple(grads[index:]) if parameter.is_variadic else grads[index]
            for index, (parameter, declared) in pairs
            if declared.kind.differentiable
        )

    def jvp(
        self, jvp: Method, tangents: Sequence[Any], arguments: Sequence[Any], result: Any, residuals: Residuals
    ) -> Any:
        layout, results = context.layout_of(residuals), result if self.returns_tuple else [result]
        attributes, _, without_gradient, saved = context.unpack(residuals, arguments, results)
        given = [tangent if isinstance(tangent, Tensor) else None for tangent in tangents]
        for index in self.behaviour.dirty.values():  # The Function updates that tangent in place.
            given[index] = cloned(given[index], tensors_of(given) + tensors_of(arguments) + tensors_of(results))
        found = jvp(_restored(layout, attributes, saved), *given)
        if not self.returns_tuple:
            return found
        found = found if isinstance(found, tuple) else (found,)
        return tuple(tangent if meta is None else None for tangent, meta in zip(found, without_gradient, strict=True))

    def vmap(self, vmap: Method, dims: ByArgument[bool], arguments: Sequence[Any], autocast: str | None) -> Any:
        batched = self._for_each(dims, len(arguments))
        in_dims = tuple(
            map_tensors(lambda _: 0, value) if is_batched and tensors_of(value) else None
            for value, is_batched in zip(arguments, batched)
        )
        size = tensors_of([value for value, is_batched in zip(arguments, batched) if is_batched])[0].shape[0]
        # declop has seen to the other two kinds of randomness before it calls a rule.
        with autocast_block(autocast):
            result, out_dims = vmap(types.SimpleNamespace(batch_size=size, randomness="different"), in_dims, *arguments)
        if not self.returns_tuple:
            return to_front(result, out_dims[0] if isinstance(out_dims, tuple) else out_dims, size)
        out_dims = out_dims if isinstance(out_dims, tuple) else [out_dims] * len(result)
        return tuple(to_front(x, dim, size) if isinstance(x, Tensor) else x for x, dim in zip(result, out_dims))


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()


def _as_leaf(residual: Tensor) -> Tensor:
    """A residual is an output of the op's node. To the Function it is a leaf, on which it may set `requires_grad`."""
    return residual.detach() if residual.requires_grad and not autograd.has_any_tangent(residual) else residual


def _resolved(tensor: Tensor) -> Tensor:
    """NumPy and raw kernels cannot read a conjugate or negative view."""
    return tensor.resolve_conj().resolve_neg() if tensor.is_conj() or tensor.is_neg() else tensor


def unflatten(operator: Operator, returns: Flat, flat: Flat) -> Returned:
    return WithResiduals(operator.signature.unpack(returns, flat), operator.signature.unpack_residuals(returns))


def _restored(layout: Layout, attributes: dict[str, object], saved: Sequence[Tensor | None]) -> Context:
    ctx = Context(layout.needs)
    ctx.to_save = saved
    vars(ctx).update(attributes)
    return ctx


def _none_for_zeros(grads: list[Tensor | None]) -> list[Tensor | None]:
    """For `set_materialize_grads(False)`. An op gets zeros for an unused result, and only their values can tell."""
    if len(tensors_of(grads)) < 2:
        return grads
    is_tracked = autograd.is_tracked if torch.is_grad_enabled() else autograd.has_any_tangent
    kept = [None if g is None or not (is_tracked(g) or g.any()) else g for g in grads]
    return kept if tensors_of(kept) else grads
