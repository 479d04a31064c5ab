"""The copies of whole tensors that declop makes for one eager call, and what would remove each.

The answers come from the functions with which the rules themselves decide. No kernel runs: what the results share with
the arguments is read from a run of `fake` or `forward` on tensors that have no data.

Besides the old value of a `Mut` argument, these are copied:

- its new value, if `backward` names that and a later declop op writes to the same storage;
- the argument itself, there and back, in forward mode, under `torch.func`, for a Tensor subclass, or if a checkpoint
  saves its new value;
- a residual that is a view of an argument, in compiled code, for callers of `torch.ops`, under a saved-tensor hook, or
  if `backward` may overwrite it;
- a residual that is a view of a result or of a `Mut` argument, and any return that lies in a workspace.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from .._autograd import in_place, single_run
from .._autograd.plan import NodePlan, choose_rule, plan_for
from .._compare import named
from .._dispatch import aliasing, escape_detection, kernel_options, kernels, mutation, shared_results, subclasses
from .._dispatch.operator import Operator
from .._errors import ContractError
from .._lower.signature import Flat, map_distinct, pick, tensors_in
from .._torch import autograd, compilers, keys, transforms
from .may_alias import may_return_alias

Copy = tuple[str, str]
"""What is copied and why, and the declaration that removes it."""


def copies_in(operator: Operator, flat: Flat) -> list[Copy]:
    signature = operator.signature
    tensors = pick(flat, signature.differentiable + signature.updated)
    is_dual = autograd.in_dual_level() and any(map(autograd.has_tangent, tensors))
    plan = None
    if is_dual or (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)):
        plan = plan_for(operator, choose_rule(operator, keys.backend_of(tensors_in(flat))))
    found = list(_of_returns(operator, flat, plan, is_dual))
    if plan is None and torch.is_grad_enabled() and single_run.skips_recompute(operator, flat):
        plan = plan_for(operator, None)  # `forward` may use parameters that are no arguments
    if plan is None:
        return [*_for_kernel(operator, flat), *found]
    if _runs_once(plan, flat):
        return [*_for_single_run(plan, flat), *found]
    return [*_for_kernel(operator, flat), *_of_arguments(plan, flat, is_dual), *found, *_in_backward(plan, flat)]


def _runs_once(plan: NodePlan, flat: Flat) -> bool:
    definition = plan.operator.definition
    is_impure = definition.is_random or definition.options.effects
    is_derived = plan.rule is None and definition.has_body and not definition.options.surrogate
    return is_derived and (is_impure or single_run.skips_recompute(plan.operator, flat))


def _for_kernel(operator: Operator, flat: Flat) -> Iterator[Copy]:
    arguments = named.arguments(operator.signature, flat)
    for name, tensor in arguments.items():
        if tensor.is_conj() or tensor.is_neg():
            yield f"{name} is copied, since it is a conjugate or negative view", "Conjugate or negate inside the op"
    chosen = kernels.choose(operator, kernels.backend_for(operator, flat), flat)
    if chosen and any(kernel.declared.contiguous for kernel in operator.kernels if kernel.method is chosen):
        yield from _made_contiguous(chosen.name, arguments)


def _made_contiguous(method: str, arguments: Mapping[str, Tensor]) -> Iterator[Copy]:
    for name, tensor in arguments.items():
        if kernel_options.needs_copy(tensor):
            yield f"{name} is copied, since {method} has contiguous=True", "Pass a contiguous tensor"


def _for_single_run(plan: NodePlan, flat: Flat) -> Iterator[Copy]:
    signature = plan.operator.signature
    for name, tensor in named.arguments(signature, flat, [slot for slot in plan.new if slot in plan.inputs]).items():
        if autograd.is_tracked(tensor):
            yield f"{name} is copied, to see whether autograd follows the write to it", "Write `backward`"
    for name in named.arguments(signature, flat, signature.scratch):
        yield f"forward gets a new tensor in place of {name}, since autograd may save it", "Write `backward`"


def _of_arguments(plan: NodePlan, flat: Flat, is_dual: bool) -> Iterator[Copy]:
    operator, signature = plan.operator, plan.operator.signature
    if not signature.mutable:
        return
    try:
        flags = mutation.tracked(operator, flat, is_dual)
        shared = mutation.sharing_with_writes(operator, flat, plan.saved_or_read)
    except ContractError:  # The call is refused.
        return
    written = named.arguments(signature, flat, plan.new)
    tracked = {name: tensor for (name, tensor), flag in zip(written.items(), flags) if flag}
    if tracked and (why := in_place.why_copied(plan, flat, list(tracked.values()), is_dual)):
        yield from ((f"{name} is copied there and back, since {why[0]}", why[1]) for name in tracked)
    rules = [] if plan.rule is None else [kernel.method for kernel in plan.rule.kernels] or [plan.rule]
    taken = {slot for rule in rules if rule.name != "forward" for slot in plan.tensors_named_by(rule)}
    for slot in plan.read_before_write:
        for name in named.arguments(signature, flat, [slot]):
            old = f"the old value of {name} is copied"
            if slot in taken or slot in plan.read_by_save:
                yield f"{old}, since a rule names it", "Name its new value, or return residuals"
            else:
                yield f"{old}, to run forward again", "Write a `backward` that does not name it"
    for name, tensor in named.arguments(signature, flat, signature.read_only).items():
        if id(tensor) in shared:
            yield f"{name} is copied, since it is saved and has the storage of a written one", "Give it its own storage"


def _of_returns(operator: Operator, flat: Flat, plan: NodePlan | None, is_dual: bool) -> Iterator[Copy]:
    signature, definition = operator.signature, operator.definition
    method = definition.forward if definition.has_body and not definition.options.effects else definition.fake
    if method is None or transforms.active() or not may_return_alias(operator.cls, method.function):
        return
    try:
        with compilers.apart_from_modes() as to_fake, subclasses.as_kernel(), escape_detection.watching():
            fakes = map_distinct(to_fake, flat)
            returns = signature.pack(operator.invoke(method, fakes), None, method.name)
            aliased: list[tuple[int, Tensor]] = []

            def note(position: int, tensor: Tensor) -> Tensor:
                aliased.append((position, tensor))
                return tensor

            aliasing.clone_if_aliased(returns, tensors_in(fakes), note)
    except Exception:  # It needs data, so only a real run would tell.
        return
    names = {id(value): name for name, value in reversed(named.returned(signature, returns).items())}
    for position, tensor in aliased:
        name, is_argument = names[id(tensor)], bool(shared_results.sources(operator, fakes, tensor))
        if position >= len(signature.result.columns):
            is_saved = plan is not None and plan.residuals_may_be_saved
            if is_saved and (why := shared_results.why_residual_is_copied(operator, fakes, tensor)):
                yield f"a residual is copied, since {why[0]}", why[1]
        elif not is_argument:
            remedy = "Return it once; or, if it is a written argument, annotate it Mut[Tensor]"
            yield f"{name} is copied, since it shares memory with another result or a written argument", remedy
        elif position not in signature.views:
            yield f"{name} is copied, since it shares memory with an argument", "Annotate it View[Tensor]"
        elif is_dual:
            yield f"{name} is copied, since in forward mode a view has its base's tangent", "Use reverse mode"


def _in_backward(plan: NodePlan, flat: Flat) -> Iterator[Copy]:
    operator, rule = plan.operator, plan.rule
    if rule is None:
        return
    for name in sorted(rule.overwrites):
        yield f"{rule.name} gets a copy of {name or 'its gradient'}, which it may overwrite", "Drop Mut there"
    for kernel in rule.kernels or [k for k in operator.definition.own_backward_kernels if k.method.name == rule.name]:
        if kernel.declared.contiguous:
            slots = [slot for slot in plan.tensors_named_by(kernel.method) if slot in plan.tensor_arguments]
            yield from _made_contiguous(kernel.method.name, named.arguments(operator.signature, flat, slots))
