"""The schema that follows from the annotations. Stored programs depend on every choice made here.

A made-up name that clashes with another gets underscores until it is free. A name that the schema language reserves
gets one too, and letters outside ASCII are spelled out. An `int` whose default does not fit in 64 bits travels as its
digits in a `str`.

Where the schema language cannot write a default (`inf`, `nan`, text outside ASCII, some dtypes, a list of strings), the
slot becomes optional and `None` stands for the default. If the slot is optional already, or is a list of tensors, it
has no default in the schema, and nor do the positional slots before it. Calls through the class can still leave it out.
"""

from __future__ import annotations

import math
import unicodedata
from collections.abc import Iterable, Sequence

import attrs
import torch

from .._errors import DefinitionError
from .._read.definition import NO_DEFAULT, Definition, Parameter, Style
from .._read.keywords import SCHEMA_KEYWORDS
from .._torch import library
from .._types.annotations import MAX_SLOTS
from .._types.handles import Token
from .._types.kind import Arity, Column
from .._types.records import ABSENT, Keys
from .._types.results import VIEWED, Packing
from .signature import Binding, Signature, Slot

NEEDS = Column("", "bool", Arity.MANY, structural=True)

_ESCAPES = {"\\": "\\\\", '"': '\\"', "\n": "\\n", "\t": "\\t"}


def literal(value: object, base: str) -> str | None:
    """The value as a default in a schema, if the schema language has a way to write it."""
    if value is None or isinstance(value, bool):
        return repr(value)
    if isinstance(value, int):
        return repr(value) if abs(value) < 2**63 else None
    if isinstance(value, float):
        return repr(value) if math.isfinite(value) and (value == 0 or abs(value) > 2.3e-308) else None
    if isinstance(value, list):
        items = [literal(item, base) for item in value]
        numeric = base in ("SymInt", "float", "bool")
        return f"[{', '.join(map(str, items))}]" if numeric and None not in items else None
    if isinstance(value, str | torch.device) and not isinstance(value, Token):
        text = str(value)
        is_printable = all(letter in _ESCAPES or " " <= letter <= "~" for letter in text)
        return '"' + "".join(_ESCAPES.get(letter, letter) for letter in text) + '"' if is_printable else None
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        name = str(value).removeprefix("torch.")
        return name if _parses(base, name, value) else None
    return None


def _parses(base: str, text: str, value: object) -> bool:
    try:
        return library.parse_schema(f"f({base} x={text}) -> ()").arguments[0].default is value
    except (RuntimeError, IndexError):
        return False


def _schema_name(name: str) -> str:
    if not name.isascii():
        name = "".join(c if c.isascii() else unicodedata.name(c, "u").split()[-1].lower() for c in name)
    name = "".join(c if c.isalnum() else "_" for c in name)
    return f"{name}_" if name in SCHEMA_KEYWORDS else name


def _defaults_of(parameter: Parameter) -> list[object]:
    kind = parameter.kind
    if parameter.default is not NO_DEFAULT:
        return kind.flatten(parameter.default)
    if parameter.style is not Style.VAR_KEYWORD:
        return [NO_DEFAULT] * len(kind.columns)
    if not isinstance(kind, Keys):
        return kind.flatten({})
    defaults: list[object] = []
    for key, member in zip(kind.names, kind.members):
        defaults += [NO_DEFAULT] * len(member.columns) if key in kind.required else member.flatten(ABSENT)
    return defaults


def _slots_of(parameter: Parameter, keyword: bool) -> list[Slot]:
    slots = []
    for column, default in zip(parameter.kind.columns, _defaults_of(parameter)):
        slot = Slot(parameter.name + column.suffix, column, keyword, default)
        if default is not NO_DEFAULT and literal(default, column.base) is None:
            if column.arity is not Arity.MAYBE and not column.is_tensor:
                optional = attrs.evolve(column, base=column.type, arity=Arity.MAYBE)
                slot = attrs.evolve(slot, column=optional, default=None, python_default=default)
            else:
                slot = attrs.evolve(slot, default=NO_DEFAULT)
        slots.append(slot)
    return slots


def _renamed(slots: Sequence[Slot], written: Iterable[str]) -> list[Slot]:
    """A name that the author wrote stays. One that is made up gets underscores until it is free."""
    written, taken = set(written), set[str]()
    renamed = []
    for slot in slots:
        name = _schema_name(slot.name)
        is_written = name == slot.name and not slot.column.suffix
        while name in taken or (name in written and not is_written):
            name += "_"
        taken.add(name)
        renamed.append(slot if name == slot.name else attrs.evolve(slot, name=name))
    return renamed


def _default(slot: Slot, written: object) -> str | None:
    """A number appears as its author wrote it, as in torch: `float scale=1`."""
    is_same = type(written) in (int, bool) and isinstance(slot.default, int | float) and written == slot.default
    return literal(written if is_same else slot.default, slot.column.base)


def _text(slots: Sequence[Slot], bindings: Sequence[Binding], returns: Sequence[str]) -> str:
    written = {index: binding.parameter.default for binding in bindings for index in binding.slots}
    words = []
    for index, slot in enumerate(slots):
        if slot.keyword and "*" not in words:
            words.append("*")
        kind = slot.column.type
        if slot.column.mutable:
            kind = kind.replace("Tensor", f"Tensor(a{index}!)")
        elif any(VIEWED in each for each in returns):
            kind = kind.replace("Tensor", VIEWED)
        default = "" if slot.default is NO_DEFAULT else f"={_default(slot, written.get(index))}"
        words.append(f"{kind} {slot.name}{default}")
    return f"({', '.join(words)}) -> " + (returns[0] if len(returns) == 1 else f"({', '.join(returns)})")


def infer(definition: Definition) -> Signature:
    title = definition.title
    slots: list[Slot] = []
    bindings = []
    for parameter in definition.parameters + definition.fields:
        own = _slots_of(parameter, parameter.by_keyword)
        bindings.append(Binding(title, parameter, tuple(range(len(slots), len(slots) + len(own)))))
        slots += own
    needs = len(slots) if definition.forward.takes_needs else None
    if needs is not None:
        slots.append(Slot("needs", NEEDS, True, []))
    if len(slots) > MAX_SLOTS:
        widest = max(bindings, key=lambda binding: len(binding.slots))
        problem = f"needs {len(slots)} schema arguments, and the dispatcher takes {MAX_SLOTS}"
        cause = f"{widest.parameter.name} alone needs {len(widest.slots)}"
        remedy = "Gather like values in a list, which takes one, or pass settings as Opaque[...]."
        raise DefinitionError(f"{title} ({definition.place}) {problem}; {cause}.\n{remedy}")
    # A positional default may not come before a positional slot that has none.
    last = max((i for i, slot in enumerate(slots) if not slot.keyword and slot.default is NO_DEFAULT), default=0)
    slots[:last] = [s if s.default is NO_DEFAULT else attrs.evolve(s, default=NO_DEFAULT) for s in slots[:last]]
    slots = _renamed(slots, [binding.parameter.name for binding in bindings])

    mutates = definition.mutates
    result = Packing(definition.result, mutates)
    residuals = Packing(definition.residuals, mutates) if definition.residuals else None
    returns = result.schema_types(mutates) + (residuals.schema_types(mutates) if residuals else [])
    schema = definition.identity.qualname + _text(slots, bindings, returns)
    count = len(definition.parameters)
    arguments, fields = tuple(bindings[:count]), tuple(bindings[count:])
    return Signature(title, schema, tuple(slots), arguments, fields, needs, result, residuals)
