"""Saving a call for its backward pass, as its plan says.

A node saves the tensors at `plan.saved`, and after them those that `save` returned. `save_call` is the general way to
do so. A generated node does the first half in its own code, and shares `split_saved` and `make_record`.
"""

from __future__ import annotations

import enum
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._dtensor import sharding
from .._errors import ContractError
from .._lower.signature import Flat, map_slots, pick, tensors_in
from .._markers import Needs
from .._read.definition import Definition, Source
from .._torch import autograd, keys, writes
from .._types import kept_objects, tree
from .._types.kind import Mismatch
from .call_record import CallRecord, TensorMeta
from .plan import NodePlan

DISCRETE = (
    *(int, str, bytes, slice, range, type, enum.Enum, type(None), torch.SymInt, torch.SymBool, Needs),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
"""Values that have no derivative, however they were computed."""


class FromSave(NamedTuple):
    """What `save` returned, without its tensors."""

    tree: Any = None
    argument_indices: Sequence[int | None] = ()
    """For each tensor among the arguments that the plan does not save, its saved index if `save` returned it."""
    takes_untracked: bool = False
    has_anchor: bool = False
    """The last saved tensor stands for untracked numbers."""


def flatten_saved(definition: Definition, saved: object) -> Any:
    """What `save` returned; as slots, where a backward kernel takes it."""
    try:
        return saved if definition.saved is None else definition.saved.flatten(saved)
    except Mismatch as error:
        raise ContractError(
            f"{definition.title}.save did not return what it declares: {error}.\nCorrect the method, or its annotation."
        ) from None


def _may_be_computed(leaves: Iterable[object], given: object) -> bool:
    """Whether any leaf is a float, an array or another object that may come from tensors, and is not a `given` one."""
    unknown = [leaf for leaf in leaves if not isinstance(leaf, (Tensor, *DISCRETE))]
    return bool(unknown) and not set(map(id, tree.leaves(given))).issuperset(map(id, unknown))


def split_saved(
    plan: NodePlan,
    value: object,
    unsaved: Sequence[object],
    tracked: Sequence[object],
    given: object,
    outputs: Sequence[Tensor | None],
    has_numbers: bool = False,
) -> tuple[FromSave, list[Tensor], list[Tensor]]:
    """Take apart what `save` returned. Also gives the tensors to save, and those that must be extra outputs.

    `unsaved` are the tensor arguments that the plan does not save, `tracked` the other tensors that autograd follows,
    and `given` holds the arguments that are no tensors. With no `outputs`, the node can have no extra ones.
    """
    metas: dict[int, TensorMeta] = {}
    tensors: list[Tensor] = []
    others: list[object] = []

    def replace(leaf: object) -> object:
        if not isinstance(leaf, Tensor):
            others.append(leaf)
            return leaf
        if id(leaf) not in metas:
            metas[id(leaf)] = TensorMeta()
            tensors.append(leaf)
        return metas[id(leaf)]

    skeleton = tree.map_leaves(replace, value)
    unknown = metas.keys() - map(id, (*unsaved, *tracked))
    untracked = [i for i, t in enumerate(tensors) if id(t) in unknown and autograd.is_inexact(t)] if unknown else []
    has_numbers |= bool(others and plan.read_by_save) and _may_be_computed(others, given)
    found = [metas.get(id(tensor)) for tensor in unsaved if tensor is not None]
    extra: list[Tensor] = []
    if (untracked or has_numbers) and outputs and plan.needs_extra_outputs(None not in found):
        for index in untracked:
            tensors[index] = tensors[index].detach()
            extra.append(tensors[index])
        if has_numbers:
            tensors.append(next(output for output in outputs if output is not None).new_zeros(()).detach())
            extra.append(tensors[-1])
    for index, meta in enumerate(metas.values(), -len(tensors)):
        meta.saved_index = index
    indices = [None if meta is None else meta.saved_index for meta in found]
    return FromSave(skeleton, indices, bool(untracked) or has_numbers, len(tensors) > len(metas)), tensors, extra


def make_record(plan: NodePlan, values: Flat, needs: Sequence[bool], from_save: FromSave) -> CallRecord:
    """Given a `TensorMeta` for each tensor of a call, note which saved tensor and which output each one is."""
    record = CallRecord(plan, values, needs, from_save.tree, from_save.takes_untracked)
    for index, meta in enumerate(record.metas(plan.saved)):
        meta.saved_index = index
    for index, meta in enumerate(filter(autograd.is_inexact, record.metas(plan.outputs))):
        meta.output_index = index
    if from_save.argument_indices:
        for meta, found in zip(record.metas(plan.unsaved_arguments), from_save.argument_indices):
            meta.saved_index = found
    if plan.untracked:
        record.takes_untracked |= any(map(autograd.is_inexact, record.metas(plan.untracked)))
    if from_save.has_anchor:
        record.anchors = [-1]
    return record


def save_call(call: CallRecord, outputs: Sequence[Tensor]) -> tuple[CallRecord, list[Tensor], list[Tensor]]:
    """From a record that holds tensors: one that does not, the tensors to save, and the extra outputs of the node.

    `outputs` are the node's, or are empty if it can have no extra ones.
    """
    plan, values = call.plan, call.values
    metas = map_slots(TensorMeta.of, values)
    for meta, tensor in zip(pick(metas, plan.inputs, TensorMeta), pick(values, plan.inputs)):
        meta.requires_grad = tensor.requires_grad
    from_save, more, extra = FromSave(), list[Tensor](), list[Tensor]()
    if plan.takes_saved or plan.takes_numbers or plan.takes_objects:
        from_save, more, extra = _run_save(call, outputs)
    record = make_record(plan, metas, call.needs, from_save)
    if plan.extra_outputs and outputs and plan.needs_extra_outputs(record.saves_all_arguments()):
        values = map_slots(lambda t: t.detach() if autograd.is_inexact(t) else t, values, plan.extra_outputs)
        extra += filter(autograd.is_inexact, pick(values, plan.extra_outputs))
    tensors, first = pick(values, plan.saved), dict[int, int]()
    for meta, tensor in zip(record.metas(plan.saved), tensors):  # `x is y` must still hold after saved-tensor hooks
        meta.saved_index = first.setdefault(id(tensor), meta.saved_index or 0)
    record.is_first_call, record.first_run = call.is_first_call, call.first_run
    if plan.handles and writes.hooks_may_copy():
        record.kept = [kept_objects.owners(handle) for handle in pick(values, plan.handles)]
    return record, tensors + more, extra


def _run_save(call: CallRecord, outputs: Sequence[Tensor]) -> tuple[FromSave, list[Tensor], list[Tensor]]:
    plan, definition = call.plan, call.operator.definition
    assert plan.rule is not None

    def run(values: Flat) -> object:
        assert definition.save is not None
        return flatten_saved(definition, CallRecord(plan, values, call.needs).call(definition.save))

    value = None
    if plan.takes_saved:
        with autograd.modes(False, False), keys.without_autocast():
            value = sharding.save(run, call.values)
    sources = (Source.RESULT,) if plan.handles else (Source.RESULT, Source.RESIDUALS)
    returned = [call.value(source) for source in sources if plan.rule.takes(source)]
    has_numbers = plan.takes_objects or (plan.takes_numbers and _may_be_computed(tree.leaves(returned), call.flat))
    # An argument that was written in place is the same object as its new value, but is not that value.
    overwritten = [slot for slot in plan.new if slot not in plan.read_before_write]
    before = map_slots(TensorMeta.of, call.flat, overwritten)
    unsaved = pick(before, plan.unsaved_arguments, (Tensor, TensorMeta))  # type: ignore[arg-type]
    tracked = tensors_in(before) + pick(call.values, plan.outputs)
    return split_saved(plan, value, unsaved, tracked, before, outputs, has_numbers)
