"""`vmap`: the written rule, or one call that broadcasts, or `forward` batched, or a loop over the op."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from .._autograd import derived
from .._autograd.attach_derivative import attach_derivative, to_front
from .._autograd.call_record import TensorMeta
from .._autograd.function import may_differentiate
from .._dispatch import aliasing, escape_detection, kernels, mutation, random_state
from .._dispatch.operator import Operator
from .._errors import ContractError, DeclopError
from .._lower.signature import Flat, fill, map_slots, pick, tensors_in
from .._markers import Dims, WithResiduals
from .._torch import autograd, guards, keys, memory, tracing, transforms
from .._types.kind import Arity, Column
from . import attempts, batch_dims, batched_backward, batched_views


class _Awaiting(threading.local):
    operator: Operator | None = None
    """The op whose call a transform is recording, while the transforms further out work on it."""


awaiting = _Awaiting()


@attrs.frozen
class Batch:
    """One call on a batch. Its results are batched in front, but for the outlines, which all samples share."""

    operator: Operator
    flat: Flat
    batched: Sequence[bool]
    """For each tensor in `flat`, whether its first dimension is the batch."""
    size: int
    randomness: str = "error"

    @property
    def stacked(self) -> list[int]:
        return [i for i, column in enumerate(self.operator.signature.returns) if not column.structural]

    @property
    def writes(self) -> bool:
        """A module has a slot for the buffers that it updates, which is mostly empty."""
        signature = self.operator.signature
        return any(slot not in signature.in_modules or self.flat[slot] for slot in signature.mutable)

    def on(self, tensors: Sequence[Tensor]) -> Batch:
        return attrs.evolve(self, flat=fill(self.flat, tensors, kind=(Tensor, TensorMeta)))  # type: ignore[arg-type]

    def sample(self, index: int) -> Flat:
        return batch_dims.as_samples(self.flat, self.batched, lambda tensor: tensor[index])

    def loop(self) -> Flat:
        operator, tensors = self.operator, tensors_in(self.flat)
        if self.size == 0:
            return self._empty()
        replayed = []
        if operator.definition.is_random and self.randomness == "same":
            replayed = random_state.generators(tensors) + tensors_in(self.flat, torch.Generator)
        if replayed and tracing.has_no_data(tensors):
            raise operator.missing(
                "cannot be traced under vmap(randomness='same')", "a loop would draw anew each time", "Write `vmap`"
            )
        with tracing.real_tensors():
            states = [generator.get_state() for generator in replayed]
        samples, written, copied = [], [], self._written_as_clones()
        for index in range(self.size):
            for generator, state in zip(replayed, states):
                generator.set_state(state)
            sample = mutation.with_copies(operator, self.sample(index), copied)
            samples.append(operator.call(sample))
            written.append(pick(sample, operator.signature.updated))
        if any(copied):
            new = fill(self.flat, map(torch.stack, zip(*written)), operator.signature.updated)
            mutation.write_back(operator, self.flat, new, copied)
        shapes = [repr(map_slots(lambda tensor: tensor.shape, sample)) for sample in samples]
        if len(set(shapes)) > 1:
            raise ContractError(
                f"{operator.title} cannot be batched: its samples differ in shape, or in a result that is no tensor.\n"
                "Call it once for each sample."
            )
        handles, returns = operator.signature.handles, samples[0]
        for index in self.stacked:
            stack = torch.ops.declop.stack_handles.default if index in handles else torch.stack
            if index in operator.signature.views:
                stack = functools.partial(batched_views.stack, operator, self.flat, self.sample(0))
            returns = fill(returns, map(stack, zip(*(pick(sample, [index]) for sample in samples))), [index])
        return returns

    def _written_as_clones(self) -> list[bool]:
        """For each `Mut` tensor, whether the samples of a loop write to clones, which then replace it.

        Autograd may save what `forward` writes, and the samples share a version counter. Under `functionalize`, a write
        to one sample is a `select_scatter`, which has no complex derivative.
        """
        operator, tensors = self.operator, tensors_in(self.flat)
        if not (self.writes and (operator.definition.may_run_once or "Functionalize" in transforms.kinds())):
            return []
        storages = [memory.storage_identity(transforms.innermost(tensor)) for tensor in tensors]
        alone = {id(tensor) for tensor, storage in zip(tensors, storages) if storages.count(storage) == 1}
        written = pick(self.flat, operator.signature.updated) if may_differentiate(tensors) else []
        return [autograd.is_inexact(tensor) and id(tensor) in alone for tensor in written]

    def _empty(self) -> Flat:
        """With no sample to run, one of zeros shows the shapes."""
        if self.writes or self.operator.definition.options.effects:
            if not self.operator.signature.returns:
                return []
            raise self.operator.missing("cannot run on an empty batch", "no sample shows its shapes", "Write `vmap`")
        tensors = zip(tensors_in(self.flat), self.batched)
        sample = fill(self.flat, [t.sum(0, dtype=t.dtype) if flag else t for t, flag in tensors])
        return map_slots(lambda tensor: tensor[None][:0], self.operator.call(sample), self.stacked)

    def forward(self, differentiated: bool) -> Flat:
        """`forward` under `vmap`."""
        operator = self.operator
        with transforms.entering_vmap(self.size, self.randomness) as level, escape_detection.watching():
            returns = derived.run_forward(operator, batch_dims.as_samples(self.flat, self.batched, level.batch))
            unbatched = [level.unbatch(result) for result in pick(returns, self.stacked)]
        positions = [position for position in self.stacked for _ in pick(returns, [position])]
        results = [result.movedim(dim, 0) if dim else result for result, dim in unbatched]
        views = [batched_views.of_argument(operator, self.flat, *pair) for pair in zip(positions, results)]
        others = iter(self._writable([result for result, view in zip(results, views) if view is None], differentiated))
        for index, (position, view, (_, dim)) in enumerate(zip(positions, views, unbatched)):
            results[index] = result = next(others) if view is None else view
            if dim is None:  # All samples have the same. They share one tensor where they can, as for a weight.
                is_residual = position >= len(operator.signature.result.columns)
                can_share = view is not None or (is_residual and not operator.definition.may_overwrite_residuals)
                repeated = result.expand(self.size, *result.shape)
                results[index] = repeated if can_share else repeated.clone(memory_format=torch.contiguous_format)
        return fill(returns, results, self.stacked)

    def _writable(self, results: list[Tensor], differentiated: bool) -> list[Tensor]:
        """The caller may write to a result, so it must be neither an argument nor something that autograd has saved."""
        tensors = tensors_in(self.flat)
        if differentiated or not guards.are_plain(tensors + results):
            return [result.clone() for result in results]
        return aliasing.clone_if_aliased([t.clone() if 0 in t.stride() else t for t in results], tensors)

    def written(self) -> Flat:
        operator, signature = self.operator, self.operator.signature
        assert operator.definition.vmap is not None
        flags = fill(self.flat, self.batched)
        dims, flat = {}, list(self.flat)
        for argument in signature.arguments:
            slots = [slot for slot in argument.slots if signature.slots[slot].column.is_tensor]
            dims[argument.parameter.name] = any(pick(flags, slots, bool))
            if dims[argument.parameter.name]:  # a structure is batched as a whole
                pairs = zip(pick(flat, slots), pick(flags, slots, bool))
                flat = fill(flat, [to_front(t, 0 if flag else None, self.size) for t, flag in pairs], slots)
        with keys.without_autocast():
            value = operator.invoke(operator.definition.vmap, flat, Dims(**dims))
        if signature.handles and isinstance(value, WithResiduals):  # an object for the batch is of no use to a sample
            value = value.result
        if signature.residuals and not isinstance(value, WithResiduals):  # as from a rule that calls the op
            attempts.of(operator).rule_drops_residuals = True
            returns = self._pack_result(value) + [self._no_residual(column) for column in signature.residuals.columns]
        else:
            returns = signature.pack(value, None, "vmap")
        for tensor in pick(returns, self.stacked):
            if tensor.dim() == 0 or tensor.shape[0] != self.size:
                raise ContractError(
                    f"{operator.title}.vmap returned a tensor of shape {tuple(tensor.shape)}, for a batch of "
                    f"{self.size}.\nReturn every result with the batch dimension first."
                )
        shared = {id(tensor) for tensor in tensors_in(flat)}
        own = [index for index in range(len(returns)) if index not in signature.views]
        return map_slots(lambda tensor: tensor.clone() if id(tensor) in shared else tensor, returns, own)

    def _pack_result(self, value: object) -> Flat:
        return attrs.evolve(self.operator.signature, residuals=None).pack(value, None, "vmap")

    def _no_residual(self, column: Column) -> object:
        if column.arity is not Arity.ONE:
            return [] if column.arity is Arity.MANY else None
        if not column.is_tensor:
            return {"bool": False, "float": 0.0}.get(column.base, 0)
        return tensors_in(self.flat)[0].new_empty((self.size, 0)).detach()

    def with_derivative_of(self, returns: Flat, source: Callable[[Batch], Flat]) -> Flat:
        bare = attrs.evolve(self, flat=map_slots(TensorMeta.of, self.flat))

        def outputs(*tensors: Tensor) -> list[Tensor]:
            return derived.outputs_of(self.operator, source(bare.on(tensors)), bare.flat)

        values = derived.outputs_of(self.operator, returns, bare.flat)
        tied = dict(zip(map(id, values), attach_derivative(values, outputs, tensors_in(self.flat)) if values else ()))
        return map_slots(lambda tensor: tied[id(tensor)] if id(tensor) in tied else tensor.detach(), returns)

    def why_loops(self, differentiated: bool, needs_residuals: bool) -> str | None:
        """Why the op must run once for each sample, as far as is known before any of its code is tried."""
        operator, definition = self.operator, self.operator.definition
        if keys.is_autocasting() and any(kernel.target in keys.AUTOCAST for kernel in operator.kernels):
            return "it has a kernel for autocast, which a batched call would bypass"
        impurity = "it writes" if self.writes else "it has effects" if definition.options.effects else None
        if operator.signature.handles and (needs_residuals or (differentiated and self._batches_forward())):
            return "each sample needs an Opaque residual of its own"
        if definition.vmap is not None:
            if definition.is_random and self.randomness == "same":
                return "its vmap is not told that all samples are to draw alike"
            # A transform further in waits for residuals, which a rule that calls the op neither asks for nor gets.
            needs_residuals = needs_residuals and operator.signature.residuals is not None
            if needs_residuals and attempts.of(operator).rule_drops_residuals:
                return "its vmap does not return the residuals"
            impurity = impurity or ("it draws random numbers" if definition.is_random else None)
            is_tried = needs_residuals or differentiated
            return f"{impurity}, so its vmap cannot be tried for a derivative" if impurity and is_tried else None
        if self.broadcasts():
            return None
        if impurity is None and differentiated and self._bypasses_derivative():
            return batched_backward.obstacle(operator, self.flat)
        return impurity

    def _batches_forward(self) -> bool:
        return self.operator.definition.vmap is None and not self.broadcasts()

    def _bypasses_derivative(self) -> bool:
        """Whether autograd, if it followed a batched `forward`, would pass over a derivative that somebody wrote."""
        backend = keys.backend_of(tensors_in(self.flat))
        return self.operator.definition.has_written_derivative or kernels.replaces_autograd(self.operator, backend)

    def run(self) -> Flat:
        self.check_writes()
        operator, differentiated = self.operator, may_differentiate(tensors_in(self.flat))
        needs_residuals = awaiting.operator is operator
        if operator.forward_op is not None:
            return self.broadcast_or_loop()
        if self.why_loops(differentiated, needs_residuals):
            return self.loop()
        if operator.definition.vmap is not None:
            returns = self._by_written(differentiated)
            return self.loop() if self.why_loops(differentiated, needs_residuals) else returns  # it may know more now
        if self.broadcasts():
            return self.broadcast_or_loop()
        if differentiated and self._bypasses_derivative():
            return self._with_batched_backward(lambda batch: batch._forward_or_loop(False)) or self.loop()
        return self._forward_or_loop(differentiated)

    def broadcasts(self) -> bool:
        """Whether `gufunc=` lets the batch be a leading dimension of one call."""
        definition = (self.operator.forward_op or self.operator).definition
        if definition.options.gufunc is None or self.operator.signature.scratch:  # that has room for one sample only
            return False
        from .._gufunc import vmap

        is_replayed = definition.is_random and self.randomness == "same"
        return self.operator.forward_op is not None or not (is_replayed or vmap.changes_dtype(self.flat, self.batched))

    def broadcast_or_loop(self) -> Flat:
        if not self.broadcasts():
            return self.loop()
        from .._gufunc import backward, vmap

        if self.operator.forward_op is not None:
            return backward.call(self.operator, self.flat, self.batched, self.size) or self.loop()
        return vmap.call(self.operator, self.flat, self.batched, self.size, awaiting.operator is self.operator)

    def _forward_or_loop(self, differentiated: bool) -> Flat:
        definition = self.operator.definition
        if definition.has_body and self.size != 0:
            tensors, generators = tensors_in(self.flat), tensors_in(self.flat, torch.Generator)
            rewinding = random_state.restored(tensors, generators, always=False)
            try:
                with rewinding if definition.is_random else contextlib.nullcontext():
                    returns = self.forward(differentiated)
                    outputs = derived.outputs_of(self.operator, returns, [None] * len(self.flat))
                    if differentiated and not all(map(autograd.is_tracked, outputs)):
                        raise NotImplementedError("autograd may have lost track")
                    attempts.of(self.operator).failures.pop("forward", None)
                    return returns
            except Exception as error:  # forward is no code that vmap takes. If it is wrong as well, the loop says so.
                if autograd.stops_recomputation(error):
                    raise
                if not definition.is_random and "randomness error mode" in str(error):
                    raise ContractError(
                        f"vmap: {self.operator.title} draws random numbers, but does not say so.\n"
                        "Pass random=True as a class keyword."
                    ) from error
                attempts.of(self.operator).failures["forward"] = escape_detection.summary(error)
        return self.loop()

    def _with_batched_backward(self, compute: Callable[[Batch], Flat]) -> Flat | None:
        if self.size == 0 or batched_backward.obstacle(self.operator, self.flat):
            return None
        return batched_backward.run(
            self.operator, self.flat, self.batched, self.size, lambda flat: compute(attrs.evolve(self, flat=flat))
        )

    def _by_written(self, differentiated: bool) -> Flat:
        """The rule gives the values. Derivatives are the op's own, unless the rule gets them by calling the op."""
        operator = self.operator
        if not differentiated:
            return self.written()
        try:
            with escape_detection.watching() as watcher:
                returns = self.written()
        except Exception as error:
            if isinstance(error, DeclopError) or not escape_detection.leaves_torch(error):
                raise
            return self._beside_rule(Batch._written_or_loop) or self.loop()
        if operator.overload in watcher.called:
            return returns
        return self._beside_rule(lambda _: returns) or self.with_derivative_of(returns, Batch.loop)

    def _written_or_loop(self) -> Flat:
        """With autograd off, NumPy takes plain tensors, but still none of a transform or a tracer."""
        return self.written() if guards.are_plain(tensors_in(self.flat)) else self.loop()

    def _beside_rule(self, compute: Callable[[Batch], Flat]) -> Flat | None:
        """A written `vmap` need not give the residuals that `backward` takes."""
        return None if self.operator.signature.residuals else self._with_batched_backward(compute)

    def check_writes(self) -> None:
        signature, flags = self.operator.signature, fill(self.flat, self.batched)
        for argument in signature.arguments:
            if not all(pick(flags, [slot for slot in argument.slots if slot in signature.updated], bool)):
                name = argument.parameter.name
                raise ContractError(
                    f"vmap: {self.operator.title} writes to {name}, which is not batched, so every sample would write "
                    f"to the same place.\nGive {name} a batch dimension too."
                )


def at_batched(operator: Operator, key_set: keys.KeySet, flat: Flat) -> Flat:
    level = transforms.TransformLevel()
    draws = operator.definition.is_random
    with level.lowered():
        flat, flags = batch_dims.in_front(flat, level.unbatch)
        batch = Batch(operator, flat, flags, level.batch_size, level.randomness)
        with _without_draws(batch) if draws and batch.randomness == "error" else contextlib.nullcontext():
            if not any(flags) and not (draws and batch.randomness == "different"):
                return operator.call(flat)
            if draws and not any(flags):
                batch.check_writes()
                returns = batch.broadcast_or_loop()
            else:
                returns = batch.run()
    return map_slots(level.batch, returns, batch.stacked)


@contextlib.contextmanager
def _without_draws(batch: Batch) -> Iterator[None]:
    """As with dropout at p=0, a call that draws nothing is fine."""
    operator, tensors = batch.operator, tensors_in(batch.flat)
    error = ContractError(
        f"vmap: {operator.title} draws random numbers, and randomness='error'.\n"
        "Pass randomness='same' or randomness='different' to vmap."
    )
    own = tensors_in(batch.flat, torch.Generator)
    if not tracing.has_no_data(tensors):
        state = random_state.current(tensors, own)
        yield
        if state != random_state.current(tensors, own):
            raise error
        return
    if own or not operator.definition.has_body or operator.definition.options.effects:
        raise error
    try:
        with escape_detection.watching(), random_state.RandomOpMode() as draws:
            derived.run_forward(operator, map_slots(torch.clone, batch.sample(0), operator.signature.mutable))
    except Exception as cause:
        raise error from cause
    if draws.drew:
        raise error
    yield


def stack_batched_handles(handles: Sequence[Tensor]) -> Tensor:
    """`declop::stack_handles` under a further `vmap`. It takes only views, which keep the objects alive."""
    level = transforms.TransformLevel()
    with level.lowered():
        inner, flags = batch_dims.in_front(handles, level.unbatch)
        stacked: Tensor = torch.ops.declop.stack_handles.default(inner)
        if not any(flags):
            return stacked
        stacked = stacked.movedim(1, 0)
    return level.batch(stacked)


def loop_over_backward(
    level: transforms.TransformLevel | transforms.LegacyVmapLevel, grads: list[Tensor], saved: list[Tensor], *rest: Any
) -> list[Tensor]:
    """`declop::opaque_backward` on batched tensors."""
    backward = torch.ops.declop.opaque_backward.default
    with level.lowered() if isinstance(level, transforms.TransformLevel) else contextlib.nullcontext():
        inner, flags = batch_dims.in_front([grads, saved], level.unbatch)
        if not any(flags):
            return list(backward(*inner, *rest))
        size = next(len(tensor) for tensor, flag in zip(tensors_in(inner), flags) if flag)
        if size == 0:  # one sample of zeros shows the shapes
            found = backward(*batch_dims.as_samples(inner, flags, lambda t: t.sum(0, dtype=t.dtype)), *rest)
            stacked = [grad[None][:0] for grad in found]
        else:
            picks = (functools.partial(Tensor.select, dim=0, index=index) for index in range(size))
            samples = [backward(*batch_dims.as_samples(inner, flags, sample), *rest) for sample in picks]
            stacked = [torch.stack(column) for column in zip(*samples)]
    return list(map(level.batch, stacked))


def at_legacy_batched(operator: Operator, key_set: keys.KeySet, flat: Flat) -> Flat:
    """The vmap behind `is_grads_batched`, whose own fallback takes neither lists nor writes."""
    level = transforms.LegacyVmapLevel()
    flat, flags = batch_dims.in_front(flat, level.unbatch)
    batch = Batch(operator, flat, flags, next(len(tensor) for tensor, flag in zip(tensors_in(flat), flags) if flag))
    batch.check_writes()
    return map_slots(level.batch, batch.broadcast_or_loop(), batch.stacked)
