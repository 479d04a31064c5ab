"""What the dispatcher holds for an op, whoever put it there."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from torch._library.simple_registry import singleton

from .._errors import Place
from . import C, T, for_speed

for_speed("_C._dispatch_dump")

_LINE = re.compile(
    r"^(?P<key>\w+)(?:\[alias\])?: (?P<through>fallthrough )?registered at (?P<file>.*?):(?P<line>\d+)(?P<rest> .*)$",
    re.MULTILINE,
)
_ALIASES = {
    "default backend kernel": "CompositeExplicitAutograd",
    "math kernel": "CompositeImplicitAutograd",
    "nested kernel": "CompositeImplicitAutogradNestedTensor",
    "autograd kernel": "Autograd",
    "batched kernel": "FuncTorchBatchedDecomposition",
}
PIN = "TESTING_ONLY_GenericMode"


class Served(NamedTuple):
    place: Place
    source: str | None
    """The key or alias for which the kernel was registered. None for a fallback that serves all ops."""
    falls_through: bool


def registered(qualname: str) -> dict[str, Served]:
    """The kernel that counts, for each key and alias that has one."""
    lines = [match for match in _LINE.finditer(C._dispatch_dump(qualname)) if match["key"] != PIN]
    return {m["key"]: Served(Place(m["file"], int(m["line"])), m["key"], "[ fallthrough" in m["rest"]) for m in lines}


def registered_in_cpp(qualname: str) -> set[str]:
    """The keys at which C++ code has registered a kernel. Unlike Python's, those are not in `library.FOREIGN`."""
    sources = (".cpp", ".cc", ".cxx", ".cu", ".h", ".hpp", ".mm", ".hip")
    return {key for key, served in registered(qualname).items() if served.place.file.endswith(sources)}


def resolved(qualname: str) -> dict[str, Served]:
    """What serves each key, once aliases and fallbacks are applied. A key that nothing serves is left out."""
    table = {}
    for match in _LINE.finditer(C._dispatch_dump_table(qualname)):
        key, how = match["key"], match["rest"].strip(" []")
        source = key if how == "kernel" else _ALIASES.get(how)
        table[key] = Served(Place(match["file"], int(match["line"])), source, bool(match["through"]))
    table.pop(PIN, None)
    return table


def placeholders(qualname: str) -> set[str]:
    """The keys at which `torch.library.custom_op` registered a kernel that only says that there is none."""
    made = T._library.custom_ops.OPDEFS.get(qualname)
    if made is None:
        return set()
    has_fake = made._abstract_fn is not None or T._library.utils.can_generate_trivial_fake_impl(made._opoverload)
    return {key for key, is_real in (("Meta", has_fake), ("Autograd", made._backward_fn)) if not is_real}


def fake_source(qualname: str) -> str | None:
    """Where the fake that tracers use was registered: "declop", or a file and a line."""
    kernel = singleton.find(qualname).fake_impl.kernel
    return None if kernel is None else str(kernel.source)


def python_rules(qualname: str) -> dict[type, Any]:
    """Those of `torch.library.register_torch_dispatch`."""
    return dict(singleton.find(qualname).torch_dispatch_rules._data)


def was_traced(overload: Any) -> bool:
    """Whether any tracer has met the op since its kernels last changed. Only tracers dispatch in Python."""
    return bool(overload._dispatch_cache)
