"""What serves each dispatch key of an op. It reads the dispatcher's table, and the class for declop's entries."""

from __future__ import annotations

import inspect
from typing import NamedTuple

import torch

from .._autograd.plan import choose_rule, why_not_rerun
from .._compile import shape_annotations
from .._dispatch import declarations, kernels, registry
from .._dispatch.operator import Operator
from .._errors import Place, place_of
from .._read.definition import BackwardKernel, Kernel, Method, Rule
from .._register import borrowed, table
from .._register.existing import Attachment
from .._torch import keys, library, tables

_UNLISTED = (keys.TRANSFORMS, "Tracer")
_DERIVED = {
    "BackendSelect": "picks the backend from the device, where no argument is a tensor",
    "ADInplaceOrView": "counts the writes to Mut arguments",
}


class Row(NamedTuple):
    key: str
    serves: str
    """The name of a method, or a few words."""
    origin: str
    """written, inherited, plug-in, derived, missing; or for what is not declop's: torch.library, C++, fallback."""
    place: Place | None = None
    note: str = ""


def name_of(target: str | type) -> str:
    return target if isinstance(target, str) else target.__name__


def _conditions(kernel: Kernel | BackwardKernel) -> list[str]:
    notes = [f"priority {kernel.priority}"] if kernel.priority else []
    notes += declarations.describe(kernel.declared)
    return [*notes, f"when {getattr(kernel.when, '__name__', kernel.when)}"] if kernel.when else notes


def registered_row(key: str, served: tables.Served | None) -> Row:
    """The row for a kernel that somebody other than declop registered."""
    if served is None:
        return Row(key, "nothing", "missing")
    if served.source is None or served.falls_through:
        return Row(key, "passes on" if served.falls_through else "torch's fallback", "fallback", served.place)
    origin = "torch.library" if served.place.file.endswith(".py") else "C++"
    return Row(key, f"its {served.source} kernel", origin, served.place)


class Table:
    """An op as the dispatcher sees it."""

    def __init__(self, qualname: str) -> None:
        self.qualname = qualname
        self.registered, self.resolved = tables.registered(qualname), tables.resolved(qualname)

    def at(self, key: str) -> list[Row]:
        """What is tried at a key, in order."""
        if ("Autograd" if key.startswith("Autograd") else key) in tables.placeholders(self.qualname):
            return [Row(key, "nothing", "missing", note="custom_op was given none")]
        return [registered_row(key, self.resolved.get(key))]

    def mentioned(self) -> list[str]:
        return [key for key in self.registered if key not in library.ALIASES and key not in _UNLISTED]

    def rows(self) -> list[Row]:
        accelerator = torch.accelerator.current_accelerator()
        usual = ["CPU", "CUDA", *([keys.of_device(accelerator)] if accelerator else [])]
        named = list(dict.fromkeys([*usual, *self.mentioned()]))
        # The row for "other devices" is that of any one device for which the op registers nothing.
        spare = next((key for key in keys.DEVICES if not any(name.endswith(key) for name in [*named, "Meta"])), None)
        rows = [row for key in named if table.is_backend(key) for row in self.at(key)]
        general = []
        if spare is not None:
            rows += [row._replace(key="other devices") for row in self.at(spare)]
            general = [row._replace(key="Autograd") for row in self.at("Autograd" + spare)]
        rows += self.at("Meta") + general
        for key in dict.fromkeys(keys.autograd_key(key) if key in keys.BACKENDS else key for key in named):
            if key.startswith("Autograd") and [row._replace(key="Autograd") for row in self.at(key)] != general:
                rows += self.at(key)
        others = [key for key in named if key not in keys.BACKENDS and not key.startswith("Autograd")]
        rows += [row for key in dict.fromkeys(["FuncTorchBatched", *others]) for row in self.at(key)]
        python = tables.python_rules(self.qualname).items()
        return rows + [Row(kind.__name__, rule.__name__, "torch.library", place_of(rule)) for kind, rule in python]


class ClassTable(Table):
    """An op that has a class."""

    def __init__(self, operator: Operator) -> None:
        super().__init__(operator.qualname)
        self.operator, self.entry = operator, registry.registrations[operator.qualname]

    def is_ours(self, key: str) -> bool:
        served, own = self.resolved.get(key), self.entry.library
        return served is not None and served.source in own.keys and served.place == own.place

    def beneath(self, key: str) -> tables.Served | None:
        """The existing op's own kernel for a key at which the class has put itself."""
        own = self.entry.own if isinstance(self.entry, Attachment) else {}
        return next((own[name] for name in (key, *library.ALIASES) if name in own and keys.covers(name, key)), None)

    def mentioned(self) -> list[str]:
        operator = self.operator
        theirs = [key for key in super().mentioned() if not self.is_ours(key) or self.beneath(key) or key in _DERIVED]
        autocast = ["AutocastCPU", "AutocastCUDA"] if operator.definition.options.autocast else []
        backward = map(keys.autograd_key, operator.definition.backward_kernels)
        return [*table.targets_of(operator.kernels), *backward, *autocast, *theirs]

    def written(self, key: str, method: Method | Rule, *notes: str) -> Row:
        operator, cls, function = self.operator, self.operator.cls, inspect.unwrap(method.function)
        own = {*operator.definition.kernels, *operator.definition.own_backward_kernels}
        is_plugin = any(kernel.method is method and kernel not in own for kernel in operator.all_kernels())
        if is_plugin and getattr(function, "__module__", None) == borrowed.__name__:
            origin, notes = "inherited", ("calls the op of the parent",)
        elif is_plugin:
            origin, notes = "plug-in", (*notes, f"from {getattr(function, '__module__', 'outside')}")
        elif method.name in vars(cls):
            origin = "written"
        else:
            owners = [base for base in cls.__mro__ if method.name in vars(base)]
            owner = next((base for base in owners if vars(base)[method.name] is method.function), owners[0])
            origin, notes = "inherited", (*notes, f"from {owner.__name__}")
        return Row(key, method.name, origin, method.place, ", ".join(notes))

    def kernel_rows(self, key: str | type) -> tuple[list[Row], bool]:
        """The rows of the written kernels for a key, and whether one of them takes every call."""
        rows, is_closed = [], False
        for kernel in kernels.candidates(self.operator, key):
            notes = [
                *_conditions(kernel),
                f"for {name_of(kernel.target)}" if kernel.target != key else "",
                "only if forced" if is_closed else "",
            ]
            rows.append(self.written(name_of(key), kernel.method, *filter(None, notes)))
            is_closed |= kernels.takes_every_call(kernel)
        return rows, is_closed

    def at(self, key: str) -> list[Row]:
        if not self.is_ours(key):
            rows = super().at(key)
            has_fake = key == "Meta" and tables.fake_source(self.qualname) not in (None, "declop")
            return [r._replace(serves="register_fake") if has_fake and r.origin != "missing" else r for r in rows]
        rows, is_closed = self.kernel_rows(key)
        return rows if is_closed else [*rows, *(self._backward_kernel_rows(key) or [self.otherwise(key)])]

    def _backward_kernel_rows(self, key: str) -> list[Row]:
        """Empty unless the backward pass has a choice."""
        backends = [each for each in self.operator.definition.backward_kernels if keys.autograd_key(each) == key]
        rule = choose_rule(self.operator, backends[0]) if backends else None
        rows = []
        for kernel in rule.kernels if rule else ():
            if kernel.method.name == "forward":
                rows.append(self._from_forward(key, "recomputed and differentiated"))
            else:
                is_fallback = kernel.method is self.operator.definition.backward
                rows.append(self.written(key, kernel.method, *([] if is_fallback else _conditions(kernel))))
        return rows

    def otherwise(self, key: str) -> Row:
        """What serves a key of declop's where no kernel does."""
        definition, own = self.operator.definition, self.beneath(key)
        if key.startswith("Autograd"):
            return self.gradient(key.removeprefix("Autograd") if key != "AutogradOther" else "SparseCPU")
        written = {"Meta": definition.fake, "FuncTorchBatched": definition.vmap}.get(key)
        if written is not None:
            return self.written(key, written)
        if key in keys.AUTOCAST and definition.options.autocast:
            note = f"autocast={definition.options.autocast}"
            return Row(key, "casts the arguments", "derived", definition.place, note)
        if own is not None and (key != "Meta" or own.source in (key, library.IMPLICIT)):
            return registered_row(key, own)
        if key == "Meta":
            return self._derived_fake()
        if key == "FuncTorchBatched" and definition.options.gufunc and not self.operator.signature.scratch:
            return Row(key, "one call that broadcasts", "derived", definition.place, "from gufunc=")
        if key == "FuncTorchBatched":
            is_pure = definition.has_body and not (definition.mutates or definition.options.effects)
            how = "batched where that keeps its derivatives, else a loop over the op"
            return self._from_forward(key, how) if is_pure else Row(key, "a loop over the op", "derived")
        if not table.is_backend(key):
            return Row(key, _DERIVED.get(key, "passes on"), "derived")
        if definition.has_body:
            return self.written(key, definition.forward)
        return Row(key, "nothing", "missing", note="forward has no body")

    def _from_forward(self, key: str, how: str) -> Row:
        return Row(key, "forward", "derived", self.operator.definition.forward.place, how)

    def _derived_fake(self) -> Row:
        operator = self.operator
        if not operator.signature.returns:
            return Row("Meta", "nothing to return", "derived")
        if operator.definition.options.gufunc:
            return Row("Meta", "the signature", "derived", operator.definition.place, "from gufunc=")
        if shape_annotations.describes(operator.signature):
            return Row("Meta", "shape annotations", "derived", operator.definition.forward.place)
        if operator.definition.has_body:
            return self._from_forward("Meta", "run on fake tensors")
        return Row("Meta", "nothing", "missing", note="write fake")

    def gradient(self, backend: str) -> Row:
        operator, key = self.operator, keys.autograd_key(backend)
        if isinstance(self.entry, Attachment) and self.entry.differentiator(backend, False) is not operator:
            return registered_row(key, self.beneath(key))
        rule = choose_rule(operator, backend)
        if rule is None and operator.definition.jvp is not None:
            return self.written(key, operator.definition.jvp, "transposed")._replace(origin="derived")
        if rule is None:
            return self._derivative(key, "backward", "recomputed and differentiated")
        backward_op = None if rule is operator.definition.backward else operator.backward_op
        notes = [f"kernel of {backward_op.qualname}"] if backward_op else []
        names = [want.name for want in rule.parameters if want.source.name not in ("NEEDS", "GRAD", "SHAPES")]
        row = self.written(
            key, rule.kernels[0].method if rule.kernels else rule, *notes, f"saves {' and '.join(names) or 'nothing'}"
        )
        if not (rule.kernels and backward_op):
            return row
        # Their conditions are about the gradient too, so only the backward pass can tell which of them runs.
        return row._replace(
            serves=" or else ".join(k.method.name for k in kernels.ranked(backward_op, backend)) or row.serves
        )

    def _derivative(self, key: str, method: str, how: str) -> Row:
        operator, definition = self.operator, self.operator.definition
        signature, obstacle = operator.signature, why_not_rerun(operator)
        if not (signature.differentiable and (signature.differentiable_returns or signature.mutable)):
            return Row(key, "nothing to differentiate", "derived")
        if not (definition.options.recompute or definition.has_written_derivative):
            otherwise = f"; after a kernel, {how}" if operator.kernels and obstacle is None else ""
            return self._from_forward(key, f"run once, under autograd{otherwise}")
        if obstacle is None:
            return self._from_forward(key, how)
        if definition.has_body and not definition.has_written_derivative:
            return self._from_forward(key, "run under autograd, since it must not run twice")
        return Row(key, "nothing", "missing", note=f"{obstacle}; write {method}")

    def rows(self) -> list[Row]:
        operator, definition = self.operator, self.operator.definition
        rows = super().rows()
        end = max(index for index, row in enumerate(rows) if row.key.startswith(("Autograd", "Meta"))) + 1
        if definition.jvp is not None:
            rows.insert(end, self.written("forward AD", definition.jvp))
        elif self.is_ours("AutogradCPU") and self.gradient("CPU").origin not in ("torch.library", "C++"):
            if definition.backward is None:
                rows.insert(end, self._derivative("forward AD", "jvp", "differentiated"))
            else:
                rows.insert(
                    end, self.written("forward AD", definition.backward, "transposed")._replace(origin="derived")
                )
        for target in dict.fromkeys(kernel.target for kernel in operator.kernels if isinstance(kernel.target, type)):
            rows += self.kernel_rows(target)[0]
        if definition.flops is not None:
            rows.append(self.written("FlopCounterMode", definition.flops))
        if definition.sharding is not None:
            rows.append(self.written("DTensor", Method("sharding", definition.sharding, place_of(definition.sharding))))
        elif definition.options.gufunc:
            rows.append(Row("DTensor", "shards of leading dimensions", "derived", definition.place, "from gufunc="))
        return rows
