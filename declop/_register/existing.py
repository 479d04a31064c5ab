"""A class that attaches to an op which somebody else has defined.

What the class writes is registered, and so is what the op lacks. All else stays the op's own.
"""

from __future__ import annotations

import functools
import threading
from typing import Any

import attrs
import torch

from .._compile import fake, functional_variant, invalidation, shape_annotations
from .._dispatch import backend_kernel, check_outputs, forcing, kernels
from .._dispatch.operator import Operator
from .._dtensor import sharding
from .._errors import DefinitionError, MissingRuleError, Place
from .._lower.signature import Flat, tensors_in
from .._read.definition import Method, Rule
from .._read.keywords import TORCH_NAMESPACES
from .._torch import autograd, compilers, keys, library, tables, transforms
from .._torch.keys import KeySet
from . import borrowed, handlers, table
from .table import KeyRule

_AUTOGRAD_KEYS = sorted({keys.autograd_key(backend) for backend in keys.BACKENDS})
_RIVALS = {
    "Meta": (library.IMPLICIT,),
    "Autograd": (library.IMPLICIT, *_AUTOGRAD_KEYS),
    "FuncTorchBatched": ("FuncTorchBatchedDecomposition",),
    **dict.fromkeys(_AUTOGRAD_KEYS, (library.IMPLICIT, "Autograd")),
    **dict.fromkeys((*keys.COMPOSITES, library.IMPLICIT), (*keys.COMPOSITES, library.IMPLICIT)),
}
"""Other keys whose kernels do the same job."""


class Attachment:
    def __init__(self, operator: Operator, origin: tuple[str, str]) -> None:
        self.operator, self.origin = operator, origin
        self.library = library.Library(operator.qualname, *operator.definition.place)
        self.overload = operator.overload = self.library.attach()
        self.own: dict[str, tables.Served] = {}
        """The op's own kernels, with those that the class overrides."""
        self._own_python = tables.python_rules(operator.qualname)
        self._composite = handlers.previous_rule(operator.qualname, _composite_key(operator.qualname))
        self._has_fake = self._has_variant = self._checks_outputs = False
        was_traced = tables.was_traced(self.overload)
        self._has_older_graphs = was_traced and is_signature_alone(operator)
        """Compiled code from before now, which has no guard on this class, is still right and is kept."""
        try:
            self.update_keys()
            self.library.implement_python(self._in_python, first=operator.definition.identity.override)
            if operator.definition.options.effects:
                self.library.declare_effects()
            self.library.add_tags(table.declared_tags(operator))
        except BaseException:
            self.library.destroy()
            raise
        if was_traced and not self._has_older_graphs:  # Nothing tells which functions hold the op.
            compilers.reset_dynamo()

    def swap(self, operator: Operator) -> bool:
        """What the op lacks can be seen only once this class has let go of it."""
        return operator is self.operator

    def update_keys(self) -> None:
        operator, qualname = self.operator, self.operator.qualname
        ignored = self.library.keys | tables.placeholders(qualname)
        self.own |= {key: served for key, served in tables.registered(qualname).items() if key not in ignored}
        self._check()
        wanted = self._wanted()
        # A kernel at one key changes what serves others, so all are looked at before any is registered.
        rules = {key: self._rule_at(key) for key in wanted if key not in self.library.keys}
        for key, rule in rules.items():
            self.library.implement(key, handlers.at_key(self, key, rule), removable=True)
        if "Meta" in rules and not self._has_fake:
            self._has_fake = True
            self.library.implement_fake(handlers.for_fake_tensors(self, functools.partial(self._traced, rules["Meta"])))
        if self._supplies() and not self._has_variant:
            self.library.own(functional_variant.define(operator))
            self._has_variant = True
        self.library.withdraw(keep=[*wanted, "Meta"] if self._has_fake else wanted)
        operator.existing_keys = {key for key in self.own if key not in self.library.keys}
        if operator.existing_keys.intersection(_AUTOGRAD_KEYS) and not operator.definition.has_written_derivative:
            operator.existing_keys.add("Autograd")
        # Tracers decompose a composite before any rule of the class sees it.
        if not is_signature_alone(operator) and (library.IMPLICIT in self.own or self._has_older_graphs):
            invalidation.note_unguarded(operator)

    def has_own(self, key: str) -> bool:
        """Whether the op serves a key by itself, directly or through an alias."""
        return key in self.own or any(alias in self.own and keys.covers(alias, key) for alias in library.ALIASES)

    def _written(self) -> list[tuple[str | type, str, Place]]:
        """Each key for which the class says what to do, with the method that says it."""
        definition = self.operator.definition
        methods: list[tuple[str | type, Method | Rule | None]] = [
            *((kernel.target, kernel.method) for kernel in self.operator.kernels),
            ("Meta", definition.fake),
            ("Autograd", definition.backward),
            ("Autograd", definition.jvp),
            ("FuncTorchBatched", definition.vmap),
            *((keys.autograd_key(backend), rule) for backend, rule in definition.backward_kernels.items()),
        ]
        written = [(key, method.name, method.place) for key, method in methods if method is not None]
        return written + [(key, "autocast=", definition.place) for key in keys.AUTOCAST if definition.options.autocast]

    def _check(self) -> None:
        operator = self.operator
        if self.overload.is_view and not is_signature_alone(operator):
            problem = f"{operator.qualname} returns a view, which declop can give a signature and nothing more"
            remedy = "Remove the other methods, and the body of forward."
            raise DefinitionError(f"{operator.title} ({operator.definition.place}): {problem}.\n{remedy}")
        for key, name, place in () if operator.definition.identity.override else self._written():
            if isinstance(key, type):
                held = "register_torch_dispatch" if key in self._own_python else None
            else:
                rivals = (rival for rival in (key, *_RIVALS.get(key, ())) if rival in self.own)
                held = next((f"{rival} ({self.own[rival].place})" for rival in rivals), None)
            if held:
                raise DefinitionError(
                    f"{operator.title}: {operator.qualname} already has a kernel for {getattr(key, '__name__', key)}.\n"
                    f"  its own: {held}\n  again:   {name} ({place})\n"
                    f"Remove {name}, or give {operator.title} override=True to replace that kernel."
                )

    def _wanted(self) -> list[str]:
        operator = self.operator
        wanted = [key for target, _, _ in self._written() if isinstance(target, str) for key in self._keys_for(target)]
        if self._supplies():
            wanted += [key for key in table.keys_of(operator) if self._lacks(key)]
        if check_outputs.of(operator).is_traced or (operator.definition.has_body and forcing.was_named(operator)):
            wanted += [key for key in self._backends() if self.has_own(key)]
        if library.IMPLICIT in self.own:  # it stops serving autograd for a backend that gets a kernel
            backends = [key for key in wanted if key in keys.BACKENDS and key not in self.own]
            wanted += [key for key in map(keys.autograd_key, backends) if key not in self.own]
        if any(key.startswith("Autograd") for key in wanted):
            wanted.append(keys.TRANSFORMS)
        return list(dict.fromkeys(wanted))

    def _keys_for(self, target: str) -> list[str]:
        """An alias gives way to the keys that it stands for, and the op may have kernels for those."""
        if target == "Autograd":
            return _AUTOGRAD_KEYS if any(map(self.has_own, _AUTOGRAD_KEYS)) else [target]
        if target not in library.ALIASES:
            return [target]
        served = {keys.autograd_key(key) for key in self.own if key in keys.BACKENDS}
        every = (*sorted(keys.BACKENDS - {"Meta"}), *_AUTOGRAD_KEYS, "FuncTorchBatched")
        return [key for key in every if keys.covers(target, key) and key not in self.own and key not in served]

    def _is_complete(self) -> bool:
        """A composite gets every rule from the ops that it calls, and torch's own ops have what they should have."""
        return library.IMPLICIT in self.own or self.library.namespace in TORCH_NAMESPACES

    def _supplies(self) -> bool:
        """Whether the class gives the op what it lacks."""
        return not (is_signature_alone(self.operator) or self._is_complete())

    def _lacks(self, key: str) -> bool:
        has_body = self.operator.definition.has_body
        if key == keys.DEFAULT:
            return has_body and self.own.keys().isdisjoint(keys.COMPOSITES)
        if key == "Meta":  # a kernel for every backend may well need data
            is_empty = "Meta" in tables.placeholders(self.operator.qualname)
            can_derive = has_body or shape_annotations.describes(self.operator.signature)
            return key not in self.own and (can_derive or is_empty or not self.has_own(key))
        if key == "Autograd":
            return key not in self.own
        return not self.has_own(key) and (has_body or not table.is_backend(key))

    def _backends(self) -> list[str]:
        """Those that a call can reach on this machine, and those for which the op has a kernel."""
        accelerator = torch.accelerator.current_accelerator()
        present = ["CPU", *([keys.of_device(accelerator)] if accelerator else [])]
        return present + [key for key in self.own if table.is_backend(key) and key != keys.DEFAULT]

    def _rule_at(self, key: str) -> KeyRule:
        qualname = self.operator.qualname
        ours = handlers.rule_at(qualname, key)
        if key == keys.TRANSFORMS:
            return functools.partial(self._at_transforms, ours, handlers.previous_rule(qualname, key))
        if key.startswith("Autograd"):
            theirs = handlers.previous_rule(qualname, key) if key != "Autograd" and self.has_own(key) else ours
            return functools.partial(self._at_autograd, ours, theirs)
        if key == keys.DEFAULT or not self.has_own(key):
            return ours
        theirs = handlers.previous_rule(qualname, key)
        if key == "Meta":
            return functools.partial(self._at_meta, theirs)
        if table.is_backend(key):
            return functools.partial(_at_backend, key, theirs)
        definition = self.operator.definition
        if key == "FuncTorchBatched":
            return ours if definition.vmap else theirs
        return ours if key in keys.AUTOCAST and definition.options.autocast else theirs

    def differentiator(self, backend: str, is_dual: bool) -> Operator | None:
        """The definition whose rules differentiate this call. None where the op's own kernel does."""
        operator, definition = self.operator, self.operator.definition
        key = keys.autograd_key(backend)
        if definition.backward or backend in definition.backward_kernels or (definition.jvp and is_dual):
            return operator
        if not self.has_own(key):
            if operator.qualname in _running.forwards and torch.is_grad_enabled():
                raise _calls_itself(operator)
            return operator
        if key in self.own or library.IMPLICIT not in self.own or backend in self.own:
            return None if key in self.own or "Autograd" in self.own else operator
        has_kernel = kernels.candidates(operator, backend) or forcing.asks_for_forward(operator)
        return borrowed.with_composite(operator, self._composite) if has_kernel else None

    def _at_autograd(self, ours: KeyRule, theirs: KeyRule, operator: Operator, key_set: KeySet, flat: Flat) -> Flat:
        found = self.differentiator(keys.backend_of(tensors_in(flat)), _asks_for_jvp(operator, flat))
        return (ours if found else theirs)(found or operator, key_set, flat)

    def _at_transforms(self, ours: KeyRule, theirs: KeyRule, operator: Operator, key_set: KeySet, flat: Flat) -> Flat:
        kind = transforms.TransformLevel().kind
        if kind in ("Grad", "Jvp"):
            is_dual = kind == "Jvp" or _asks_for_jvp(operator, flat)
            found = self.differentiator(keys.backend_of(tensors_in(flat)), is_dual)
        else:
            found = None if self._is_complete() and not operator.definition.vmap else operator
        return (ours if found else theirs)(found or operator, key_set, flat)

    def _at_meta(self, theirs: KeyRule, operator: Operator, key_set: KeySet, flat: Flat) -> Flat:
        if operator.definition.fake is None and ("Meta" in self.own or self._is_complete()):
            return theirs(operator, key_set, flat)
        try:
            return fake.fake(operator, flat)
        except MissingRuleError:
            if operator.definition.fake or "Meta" in tables.placeholders(operator.qualname):
                raise
        return theirs(operator, key_set, flat)

    def _traced(self, rule: KeyRule, operator: Operator, flat: Flat) -> Flat:
        returns = rule(operator, keys.key_set("Meta"), flat)
        if check_outputs.of(operator).is_traced and not self._checks_outputs:
            self._checks_outputs = True  # from now on, the op's own kernels must keep to the class's fake
            self.update_keys()
        return returns

    def _in_python(self, kind: type) -> library.Handler | None:
        operator, definition = self.operator, self.operator.definition
        if issubclass(kind, compilers.FakeMode):  # The op's own fake would not say that it is traced.
            invalidation.note_traced(operator)
        counts_flops = definition.flops and compilers.is_flop_mode(kind)
        shards = definition.sharding and sharding.serves(kind)
        is_written = kernels.candidates(operator, kind) or counts_flops or shards
        is_lacking = self._supplies() and kind not in self._own_python
        return handlers.in_python(operator, kind) if is_written or is_lacking else None


def is_signature_alone(operator: Operator) -> bool:
    definition = operator.definition
    rules = definition.fake, definition.vmap, definition.flops, definition.sharding, definition.options.autocast
    is_written = operator.kernels or definition.has_written_derivative or any(rules)
    return not (definition.has_body or is_written or shape_annotations.describes(operator.signature))


def _at_backend(key: str, theirs: KeyRule, operator: Operator, key_set: KeySet, flat: Flat) -> Flat:
    method = kernels.choose(operator, key, flat)
    if method is not None or forcing.asks_for_forward(operator):
        return backend_kernel.run(operator, key, flat, method)
    return check_outputs.checked_for_any_caller(operator, flat, theirs(operator, key_set, flat))


def _composite_key(qualname: str) -> str:
    """A key that the op's implicit composite serves, if it has one. The alias itself cannot be asked for."""
    served = tables.resolved(qualname).items()
    return next((key for key, by in served if by.source == library.IMPLICIT and key != "Undefined"), library.IMPLICIT)


class _RunningForwards(threading.local):
    def __init__(self) -> None:
        self.forwards: set[str] = set()


_running = _RunningForwards()


def _asks_for_jvp(operator: Operator, flat: Flat) -> bool:
    return bool(operator.definition.jvp) and any(map(autograd.has_tangent, tensors_in(flat)))


def _calls_itself(operator: Operator) -> MissingRuleError:
    reason = "forward calls the op itself, so nothing can be derived from it"
    remedy = "Write forward in other ops, or give it the body `raise NotImplementedError` and write the rules"
    return operator.missing("has no reference", reason, remedy)


def guard_forward(operator: Operator) -> None:
    """A `forward` that only calls the op would send each rule that is derived from it round in a circle."""
    method = operator.definition.forward

    @functools.wraps(method.function)
    def forward(*args: object, **kwargs: object) -> Any:
        if operator.qualname in _running.forwards:
            raise _calls_itself(operator)
        _running.forwards.add(operator.qualname)
        try:
            return method.function(*args, **kwargs)
        finally:
            _running.forwards.remove(operator.qualname)

    operator.definition = attrs.evolve(operator.definition, forward=attrs.evolve(method, function=forward))
