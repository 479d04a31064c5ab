"""Running a Function on example arguments, to learn what its op has to declare.

A Function says what it writes, saves and leaves without a gradient only while it runs, but a schema says so once. So
`adapter.py` checks each later call against what was seen here. The runs leave no trace: they work on copies, and
generators and the variables that the Function reaches are put back.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence
from numbers import Number
from typing import Any

import attrs
import torch
from torch import Tensor

from .._dispatch import escape_detection, extra_runs, numerics, random_state
from .._errors import DefinitionError
from .._torch import autograd, keys, memory
from .._types import tree
from .context import CannotCarry, Packer, map_tensors, tensors_of
from .running import ForwardRun, FunctionInfo, has_changed, positions_of, versions_of

_READS_DATA = {
    getattr(Tensor, name) for name in ("item", "tolist", "numpy", "__array__", "__float__", "__int__", "__bool__")
}


@attrs.frozen
class Behaviour:
    """Arguments and results are given by their positions. The defaults stand where there are no examples."""

    dirty: dict[int, int] = attrs.Factory(dict)
    """For each result that is marked dirty, the argument that it is."""
    written: frozenset[int] = frozenset()
    """The arguments that are written without a mark, such as running statistics."""
    changed_containers: frozenset[int] = frozenset()
    """The arguments, such as lists, that either pass changes."""
    non_differentiable: frozenset[int] = frozenset()
    views: frozenset[int] = frozenset()
    saved_arguments: frozenset[int] | None = None
    saves_result: bool = False
    is_random: bool = False
    draws_numbers: bool = False
    """It draws from a generator of Python's or NumPy's."""
    changes_state: bool = False
    reuses_tensors: bool = False
    """A tensor that it returns or saves outlives the call, as one from a cache does."""
    keeps_objects: bool = False
    """It puts an object on `ctx` that cannot be taken apart, or a number that may come from data or a draw."""
    backward_writes: bool = False
    """`backward` writes to a gradient or to a saved tensor."""
    backward_updates: str | None = None
    """Describes one of those that looks like state: it outlives the call, and gets no gradient."""


def probe(info: FunctionInfo, examples: Sequence[Any]) -> tuple[Behaviour, ForwardRun]:
    tensors = tensors_of(examples)
    roots = info.cls, info.cls.forward, *(value for value in examples if not tensors_of(value))
    contents = list(map(tree.leaves, examples))

    def run(needs_gradients: bool = True) -> ForwardRun:
        copies = [map_tensors(lambda tensor: tensor.detach().clone(), value) for value in examples]
        needs = [needs_gradients and autograd.is_inexact(x) if isinstance(x, Tensor) else None for x in copies]
        try:
            return info.run_forward(info.cls.forward, copies, needs)
        except Exception as error:
            raise DefinitionError(
                f"from_function: {info.title}.forward fails on the example arguments.\n"
                f"  {type(error).__name__}: {error}\nPass arguments on which {info.title}.apply works."
            ) from error

    with (
        torch.inference_mode(False),
        keys.without_autocast(),
        random_state.restored(tensors),
        extra_runs.undone(*roots),
    ):
        with escape_detection.watching() as watcher:
            first = run()  # This one fills the Function's caches.
        generators = random_state.current(tensors)
        with extra_runs.undone(*roots) as state:
            second = run()
            changes_state, draws_numbers = state.has_stored() or state.has_written(), state.undo_draws()
        is_random = draws_numbers or generators != random_state.current(tensors)
        if info.reads_requires_grad and not (is_random or changes_state):
            _refuse_other_values(info, second, run(needs_gradients=False))
        written = _written(second, examples) - set(second.dirty.values())
        kept = _kept(second)
        results = [result for at, result in enumerate(second.results) if at not in second.dirty]
        behaviour = Behaviour(
            dirty=second.dirty,
            written=written,
            non_differentiable=second.non_differentiable,
            views=positions_of(_sharing(tensors_of(results), tensors_of(second.arguments)), second.results),
            saved_arguments=positions_of(kept, second.arguments) - written - set(second.dirty.values()),
            saves_result=bool(positions_of(kept, second.results) - _returned_arguments(second)),
            is_random=is_random,
            draws_numbers=draws_numbers,
            changes_state=changes_state,
            reuses_tensors=bool(_sharing(kept + tensors_of(results), _kept(first) + tensors_of(first.results))),
        )
        if _keeps_objects(second, reads_data=draws_numbers or not _READS_DATA.isdisjoint(watcher.called)):
            behaviour = attrs.evolve(behaviour, keeps_objects=True, views=frozenset())
        gradients, overwritten = _try_backward(info, first)
        changed = frozenset(index for index, value in enumerate(examples) if has_changed(value, contents[index]))
    if any(tensor.is_leaf and tensor.grad is not None for tensor in tensors_of(first.arguments)):
        raise DefinitionError(
            f"from_function: {info.title}.backward sets `grad` of an argument, but in a graph and under torch.func it "
            "gets another tensor with the same values.\nReturn that gradient instead."
        )
    for index in written:
        if index < len(gradients) and gradients[index] is not None:
            raise DefinitionError(
                f"from_function: {info.title}.forward writes to its argument {index}, which gets a gradient, but does "
                "not call ctx.mark_dirty.\nAn op cannot hide such a write from autograd. Mark the tensor and return "
                "it, or write to a copy."
            )
    updates = _state_among(overwritten, first, gradients, kept)
    behaviour = attrs.evolve(behaviour, backward_writes=bool(overwritten), backward_updates=updates)
    return attrs.evolve(behaviour, changed_containers=changed), second


def _state_among(
    overwritten: Sequence[Tensor], run: ForwardRun, gradients: Sequence[object], kept_by_other_run: Sequence[Tensor]
) -> str | None:
    """An argument that gets a gradient is overwritten to save memory, and nobody reads it afterwards."""
    for index, argument in enumerate(run.arguments):
        has_gradient = index < len(gradients) and gradients[index] is not None
        if not has_gradient and _sharing(overwritten, tensors_of(argument)):
            return f"its argument {index}"
    return "a tensor that outlives the call" if _sharing(overwritten, kept_by_other_run) else None


def with_decision(info: FunctionInfo, behaviour: Behaviour, effects: bool | None) -> Behaviour:
    """Only the author knows whether a change of state matters, so it takes the keyword `effects`."""
    if behaviour.changes_state and effects is None:
        raise DefinitionError(
            f"from_function: {info.title}.forward changes state outside its arguments and ctx, and a compiler may "
            "drop, merge or reorder the calls of an op.\nPass effects=True to keep them in order, or effects=False if "
            "nothing depends on that state."
        )
    if behaviour.backward_updates and effects is not False:
        raise DefinitionError(
            f"from_function: {info.title}.backward writes to {behaviour.backward_updates}, but the backward pass of "
            "an op gets a copy, so the write would be lost.\nPass effects=False if nothing reads that tensor "
            "afterwards. Otherwise keep it outside ctx, as an attribute of an object that is an argument."
        )
    return attrs.evolve(behaviour, changes_state=behaviour.changes_state or bool(effects))


def _kept(run: ForwardRun) -> list[Tensor]:
    return [leaf for leaf in tree.leaves([vars(run.ctx), list(run.ctx.to_save)]) if isinstance(leaf, Tensor)]


def _keeps_objects(run: ForwardRun, reads_data: bool) -> bool:
    packer = Packer(tensors_of(run.arguments), lambda _: False, keeps_objects=False)
    packer.known = {id(value): ("argument", index) for index, value in enumerate(run.arguments)}
    try:
        packer.pack([vars(run.ctx), run.ctx.to_save])
    except CannotCarry:
        return True
    given = [*tree.leaves(run.arguments), *(size for tensor in tensors_of(run.arguments) for size in tensor.shape)]
    numbers = (leaf for leaf in tree.leaves(vars(run.ctx)) if isinstance(leaf, Number))
    return reads_data and any(not any(type(x) is type(number) and x == number for x in given) for number in numbers)


def _returned_arguments(run: ForwardRun) -> frozenset[int]:
    return positions_of(run.arguments, run.results) - run.dirty.keys()


def _sharing(tensors: Iterable[Tensor], others: Iterable[Tensor]) -> list[Tensor]:
    storages = set(map(memory.storage_identity, others)) - {None}
    return [tensor for tensor in tensors if memory.storage_identity(tensor) in storages]


def _is_unchanged(tensor: Tensor, before: Tensor) -> bool:
    """A write through NumPy, `data` or a kernel moves no version counter."""
    if tensor.is_meta or tensor.layout is not torch.strided or tensor.is_nested:
        return True
    return tensor.shape == before.shape and bool(((tensor == before) | (before != before)).all())


def _written(run: ForwardRun, examples: Sequence[Any]) -> frozenset[int]:
    pairs = enumerate(zip(run.arguments, examples))
    return run.written | {
        at for at, (new, old) in pairs if not all(map(_is_unchanged, tensors_of(new), tensors_of(old)))
    }


def _refuse_other_values(info: FunctionInfo, with_gradients: ForwardRun, without: ForwardRun) -> None:
    if not numerics.are_close(tensors_of(with_gradients.results), tensors_of(without.results)):
        raise DefinitionError(
            f"from_function: the result of {info.title}.forward depends on `requires_grad` of an argument, which a "
            "graph does not preserve.\nPass a flag as an argument instead."
        )


def _try_backward(info: FunctionInfo, run: ForwardRun) -> tuple[Sequence[object], list[Tensor]]:
    """The gradients, and the tensors that it got and wrote to. If it fails, it will do so again when it is used."""
    grads = [_some_gradient(result) if isinstance(result, Tensor) else None for result in run.results]
    given = tensors_of(grads) + _kept(run)
    versions, before = versions_of(given), [tensor.detach().clone() for tensor in given]
    parameters = {leaf: leaf.grad for leaf in info.parameters_in_reach(run.arguments)}
    gradients: Sequence[object] = ()
    for parameter in parameters:
        parameter.grad = None
    with contextlib.suppress(Exception), autograd.modes(False, False):
        gradients = info.run_backward(getattr(info.cls, info.backward_name), run.ctx, grads)
    for parameter, grad in parameters.items():
        parameter.grad = grad
    states = zip(given, before, versions, versions_of(given))
    return gradients, [now for now, copy, old, new in states if old != new or not _is_unchanged(now, copy)]


def _some_gradient(result: Tensor) -> Tensor:
    return torch.full_like(result, 0.75) if autograd.is_inexact(result) else torch.zeros_like(result)
