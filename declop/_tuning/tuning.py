"""`Tuning`: a table that says which kernel serves which calls, and `DECLOP_TUNING`, which names a file of one."""

from __future__ import annotations

import atexit
import contextlib
import copy
import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from .._dispatch import declarations, forcing, kernels, registry
from .._dispatch.operator import Operator
from .._errors import DeclopError, Place, suggest, warn
from .._lower.signature import Flat
from .._torch import keys
from . import entries as matching
from . import file_format, lookup
from .entries import JSON, SECTIONS


class Tuning:
    """Which kernel to run for which calls, in place of the one with the highest priority.

    >>> import declop, torch
    >>> class Double(declop.Op, namespace="example"):
    ...     def forward(self, x: torch.Tensor) -> torch.Tensor:
    ...         return x * 2
    ...     def cpu(self, x):
    ...         print("the kernel runs")
    ...         return x + x
    >>> declop.Tuning([{"op": "example::double", "kernel": "forward"}]).save("tuning.json")
    >>> with declop.Tuning.load("tuning.json"):  # or set DECLOP_TUNING=tuning.json
    ...     Double.apply(torch.ones(2))
    tensor([2., 2.])

    The first entry that matches a call names its kernel. That kernel's `when` and declarations still apply, and
    `declop.use` and `declop.prefer` win over a tuning. Nothing is ever timed inside a call.

    Args:
        entries: as under "entries" in the file.
        source: what errors and warnings call this tuning.
    """

    __module__ = "declop"

    def __init__(self, entries: Sequence[dict[str, Any]] = (), *, source: str = "Tuning") -> None:
        self._entries, self._source = file_format.EntryReader(source).read_entries(entries), source
        self._warned: set[object] = set()

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Tuning:
        """Read the file at `path`. Its ops need not be defined yet."""
        source = os.fspath(path)
        return cls(file_format.EntryReader(source).read_file(Path(path).read_bytes()), source=source)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it to `path` as JSON, for `Tuning.load` or DECLOP_TUNING."""
        Path(path).write_text(str(self), encoding="utf-8")

    @property
    def entries(self) -> list[dict[str, object]]:
        """A copy. To change a tuning, or to join two, make a new one: `Tuning(first.entries + second.entries)`."""
        return copy.deepcopy(self._entries)

    def __str__(self) -> str:
        return file_format.dumps(self._entries)

    def __repr__(self) -> str:
        return f"<declop.Tuning: {len(self._entries)} entries for {len({entry['op'] for entry in self._entries})} ops>"

    def __enter__(self) -> Tuning:
        forcing.outside_graphs()
        self._warn_of_devices()
        forcing.Tuned(self).__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        forcing.Tuned(self).__exit__(*error)
        if error[0] is None:
            self._warn_of_ops()

    def chooser(self, operator: Operator) -> forcing.Chooser | None:
        """declop calls this once for each `operator`, forward or backward. The result names a flat call's kernel."""
        own, key = operator.forward_op or operator, "backward" if operator.forward_op else "kernel"
        found = {i: entry for i, entry in enumerate(self._entries) if entry["op"] == own.qualname and key in entry}
        found = {index: entry for index, entry in found.items() if self._fits(operator, index)}
        if not found:
            return None
        match = functools.partial(self._match, operator, found, key)
        if operator.forward_op is not None:
            return lookup.backward_chooser(operator, match)
        positions = matching.slot_positions(own)
        named = {positions[part][name] for entry in found.values() for part in SECTIONS for name in entry.get(part, ())}
        return lookup.forward_chooser(own, named, match)

    def _match(self, operator: Operator, entries: dict[int, JSON], key: str, flat: Flat) -> str | None:
        described, device = matching.describe_call(operator, flat), matching.device_of(flat)
        for index, entry in entries.items():
            if "device" in entry and not matching.is_device(entry["device"], device):
                continue
            if matching.matches(entry, described):
                problem = _why_not_there(operator, entry[key], device)
                if problem is None:
                    return str(entry[key])
                self._ignore((operator.qualname, entry[key]), index, problem)
        return None

    def _fits(self, operator: Operator, index: int) -> bool:
        """Whether an entry names only what the op has, each in a form that a call could match."""
        slots = (operator.forward_op or operator).signature.slots
        for section, positions in matching.slot_positions(operator).items():
            for name, pattern in self._entries[index].get(section, {}).items():
                if name not in positions:
                    problem = f"{operator.title} has no {name!r} among its {section}: {', '.join(positions) or 'none'}"
                elif not _can_match(pattern, declared := slots[positions[name]].column.type):
                    problem = f"{name} of {operator.title} has the type {declared}, which {pattern!r} cannot match"
                else:
                    continue
                self._ignore(problem, index, problem + ".")
                return False
        return True

    def _warn_of_devices(self) -> None:
        for index, entry in enumerate(self._entries):
            name = entry.get("device", "cpu")
            if matching.is_device(name, torch.device("cpu")):  # Asking an accelerator for its model starts it.
                continue
            devices = _devices_here()
            if devices and not any(matching.is_device(name, device) for device in devices):
                models = ", ".join(dict.fromkeys(map(matching.device_model, devices)))
                self._ignore(("device", name), index, f"this machine has no {name}, but {models}.")

    def _warn_of_ops(self) -> None:
        """This comes last, since a program may define an op after it has made the tuning active."""
        for index, entry in enumerate(self._entries):
            if (operator := registry.current(entry["op"])) is None or operator.forward_op is not None:
                hint = suggest(entry["op"], (each.qualname for each in registry.operators()))
                self._ignore(entry["op"], index, f"no op {entry['op']} has been defined.{hint}")
            elif "backward" in entry and not forcing.backward_names(operator):  # Then no tuning is ever asked.
                self._ignore(entry["op"], index, f"{operator.title} has no backward kernel.")
            elif entry.get("kernel", "forward") != "forward" and not operator.kernels:
                self._ignore((entry["op"], entry["kernel"]), index, f"{operator.title} has no kernel but forward.")

    def _ignore(self, cause: object, index: int, problem: str) -> None:
        if cause not in self._warned:
            self._warned.add(cause)
            message = f"entries[{index}] of {self._source} is ignored, as are any like it, since {problem}"
            warn(Place(self._source, 0), f"{message}\nCorrect the entry, or tune again.")


def _can_match(pattern: Any, schema_type: str) -> bool:
    if schema_type.endswith("?"):
        return pattern is None or _can_match(pattern, schema_type.removesuffix("?"))
    if schema_type.endswith("[]"):
        return isinstance(pattern, list) and all(_can_match(item, schema_type.removesuffix("[]")) for item in pattern)
    if schema_type in ("SymInt", "int") and isinstance(pattern, str):
        return matching.read_range(pattern) is not None
    if schema_type in ("SymInt", "int", "float", "bool"):
        return isinstance(pattern, int | float) or pattern in ("inf", "-inf", "nan")
    if schema_type == "Scalar":
        return isinstance(pattern, int | float | str)
    return isinstance(pattern, dict if schema_type == "Tensor" else str)


def _why_not_there(operator: Operator, name: str, device: torch.device) -> str | None:
    found = kernels.candidates(operator, keys.of_device(device))
    names = [kernel.method.name for kernel in found] + (["forward"] if operator.definition.has_body else [])
    if name not in names:
        return f"{operator.title} has no kernel {name!r} for {device.type}, but {', '.join(names) or 'none'}."
    missing = [declarations.missing_modules(kernel.declared) for kernel in found if kernel.method.name == name]
    if missing and all(missing):
        return f"{operator.title}.{name} requires {' and '.join(missing[0])}, which is not installed."
    return None


def _devices_here() -> list[torch.device]:
    """Empty if the accelerator cannot be asked, as in a process that was forked after CUDA had started."""
    devices = [torch.device("cpu")]
    with contextlib.suppress(RuntimeError):
        if accelerator := torch.accelerator.current_accelerator(check_available=True):
            devices += [torch.device(accelerator.type, index) for index in range(torch.accelerator.device_count())]
        return [device for device in devices if matching.device_model(device)]
    return []


def from_environment() -> Tuning | None:
    path = os.environ.get("DECLOP_TUNING")
    if not path:
        return None
    try:
        tuning = Tuning.load(os.path.expanduser(path))
    except OSError as error:
        raise DeclopError(f"DECLOP_TUNING={path} cannot be read: {error.strerror}.\nCorrect it, or unset it.") from None
    tuning._warn_of_devices()
    atexit.register(tuning._warn_of_ops)
    return tuning
