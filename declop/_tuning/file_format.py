"""The JSON file of a tuning. People edit it by hand, so whatever is wrong in one is reported with its place.

Stored files must open in every later release: the format may grow, but never change.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from .._dispatch.serialized_call import torch_name
from .._errors import DeclopError, suggest
from .entries import JSON, SECTIONS, read_range

FORMAT, VERSION = "declop tuning", 1
_TEXTS = ("op", "device", "kernel", "backward", "note")
_SIZE = 'a size, or a range such as "1..16" or "17.."'


def dumps(entries: Sequence[JSON]) -> str:
    """Each argument gets one line."""

    def spread(value: JSON, depth: int) -> str:
        margin, items = "\n" + "  " * depth, []
        for key, item in value.items():
            is_spread = depth == 2 and key == "arguments" and item
            text = spread(item, depth + 1) if is_spread else json.dumps(item, ensure_ascii=False)
            items.append(f"{margin}  {json.dumps(key)}: {text}")
        return "{" + ",".join(items) + margin + "}"

    listed = ",".join("\n    " + spread(entry, 2) for entry in entries)
    return f'{{\n  "format": "{FORMAT}",\n  "version": {VERSION},\n  "entries": [{listed}\n  ]\n}}\n'


class _JSONObject(dict[str, Any]):
    """A JSON object that remembers its repeated keys, of which `json` would keep the last in silence."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.repeated = [key for index, (key, _) in enumerate(pairs) if key in dict(pairs[:index])]


class EntryReader:
    """It checks the form of a tuning. Whether an entry fits its op is known only once that op is called."""

    def __init__(self, source: str) -> None:
        self.source = source

    def read_file(self, data: bytes) -> Any:
        """The value of "entries"."""
        try:
            top = json.loads(data, object_pairs_hook=_JSONObject)
        except json.JSONDecodeError as error:
            line = "".join(error.doc.split("\n")[error.lineno - 1 : error.lineno])
            near = line[max(error.colno - 60, 0) : error.colno + 20].strip()
            self._fail(f"line {error.lineno}, column {error.colno}", f"is not valid JSON: {error.msg}.\n  {near}")
        except UnicodeDecodeError as error:
            line_number = data.count(b"\n", 0, error.start) + 1
            self._fail(f"line {line_number}", "is not UTF-8 text. Save the file in that encoding.")
        except (RecursionError, ValueError) as error:
            self._fail("the file", f"cannot be read as JSON: {error}.")
        if not isinstance(top, dict) or top.get("format") != FORMAT:
            self._fail("the file", f'is not a tuning: it must be a JSON object with "format": "{FORMAT}".')
        version = top.get("version")
        if not isinstance(version, int | float) or isinstance(version, bool) or version < 1 or version % 1:
            self._expected('"version"', f"a whole number, such as {VERSION}", version)
        if version > VERSION:
            problem = f"is {version}, but this declop reads versions up to {VERSION}."
            self._fail('"version"', f"{problem}\nUpgrade declop, or tune again.")
        self._check_keys("the file", top, ("format", "version", "entries", "note"))
        return top.get("entries")

    def read_entries(self, entries: Any) -> list[JSON]:
        """Copies, with one spelling for each dtype and size."""
        if not isinstance(entries, list | tuple):
            self._expected('"entries"', "a list", entries)
        return [self._entry(f"entries[{index}]", entry) for index, entry in enumerate(entries)]

    def _entry(self, place: str, given: Any) -> JSON:
        self._check_keys(place, given, (*_TEXTS, *SECTIONS, "grad"))
        entry: JSON = {}
        for key, value in given.items():
            if key in SECTIONS:
                self._check_keys(f"{place}.{key}", value)
                entry[key] = {name: self._value(f"{place}.{key}.{name}", item) for name, item in value.items()}
            elif key == "grad":
                entry[key] = self._tensor(f"{place}.grad", value)
            elif isinstance(value, str) and (value.strip() or key == "note"):
                entry[key] = value.strip()
            elif value is not None:  # null counts as left out
                self._expected(f"{place}.{key}", "a string that is not empty", value)
        if "::" not in entry.get("op", ""):
            self._expected(f"{place}.op", 'a qualified name, such as "mylib::rms_norm"', entry.get("op"))
        if "kernel" not in entry and "backward" not in entry:
            self._fail(place, 'names no kernel. Give it "kernel", "backward" or both, or remove it.')
        if "kernel" in entry and "grad" in entry:
            self._fail(place, 'has "kernel" and "grad", which no forward call has. Make it two entries.')
        return entry | {"op": entry["op"].removesuffix(".default")}

    def _value(self, place: str, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self._value(f"{place}[{index}]", item) for index, item in enumerate(value)]
        if isinstance(value, dict):
            return self._tensor(place, value)
        if not (value is None or isinstance(value, int | float | str)):
            self._expected(place, "a JSON value", value)
        if isinstance(value, str) and (bounds := read_range(value)) and bounds[0] > bounds[1]:
            self._expected(place, "a range from the lower end to the higher", value)
        return value

    def _tensor(self, place: str, given: JSON) -> JSON:
        self._check_keys(place, given, ("dtype", "shape", "contiguous"))
        tensor = dict(given)
        if "dtype" in given:
            tensor["dtype"] = self._dtype(f"{place}.dtype", given["dtype"])
        if "shape" in given:
            if not isinstance(given["shape"], list | tuple):
                self._expected(f"{place}.shape", f"a list, with {_SIZE} for each dimension", given["shape"])
            tensor["shape"] = [self._size(f"{place}.shape[{dim}]", size) for dim, size in enumerate(given["shape"])]
        if not isinstance(given.get("contiguous", True), bool):
            self._expected(f"{place}.contiguous", "true or false", given["contiguous"])
        return tensor

    def _dtype(self, place: str, name: Any) -> str:
        dtypes = {key: value for key, value in vars(torch).items() if type(value) is torch.dtype}
        found = dtypes.get(name.strip().removeprefix("torch.")) if isinstance(name, str) else None
        if found is None:
            self._expected(place, 'a dtype, such as "bfloat16"', name, suggest(str(name).lower(), dtypes))
        return torch_name(found)

    def _size(self, place: str, size: Any) -> Any:
        if isinstance(size, str) and read_range(size):
            return self._value(place, size)
        if (isinstance(size, str) and size.strip().isdecimal()) or (type(size) is float and size.is_integer()):
            size = int(size)
        if type(size) is not int or size < 0:
            self._expected(place, _SIZE, size)
        return size

    def _check_keys(self, place: str, value: Any, known: Sequence[str] | None = None) -> None:
        if not isinstance(value, dict):
            self._expected(place, "an object", value)
        for key in getattr(value, "repeated", ()):
            self._fail(place, f'has the key "{key}" twice. Remove one.')
        for key in value:
            if known is not None and key not in known:
                hint = suggest(str(key).lower(), known)
                self._fail(place, f'has the unknown key "{key}". It may have: {", ".join(known)}.{hint}')

    def _expected(self, place: str, wanted: str, value: object, hint: str = "") -> NoReturn:
        shown = "missing or null" if value is None else json.dumps(value, default=repr, ensure_ascii=False)[:80]
        self._fail(place, f"must be {wanted}, but is {shown}.{hint}")

    def _fail(self, place: str, problem: str) -> NoReturn:
        raise DeclopError(f"{self.source}: {place} {problem}") from None
