"""Writing and compiling generated functions.

Their own variables begin with `_d_`, and the objects that they refer to with `_g_`, so that no parameter of `forward`
hides one. To read an op's generated code, call the op and look for its name among the files in `linecache.cache`.
"""

from __future__ import annotations

import builtins
import keyword
import linecache
import re
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from .._read.definition import NO_DEFAULT, Parameter, Style

_WIDTH = 120
_TOKENS = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|[][(){}]| and | or """
_STARS = {Style.VAR_POSITIONAL: "*", Style.VAR_KEYWORD: "**"}


class Module:
    """The globals of the functions that are generated for one op."""

    def __init__(self, title: str) -> None:
        self.title = title
        self.globals: dict[str, Any] = {"__builtins__": builtins}
        self._names: dict[int, str] = {}

    def name(self, value: object, hint: str = "") -> str:
        """The name under which generated code sees a value."""
        if id(value) not in self._names:
            word = hint or getattr(value, "__name__", type(value).__name__.lower())
            name = "_g_" + re.sub(r"\W", "_", word).lstrip("_")
            while name in self.globals:
                name += "_"
            self.globals[name], self._names[id(value)] = value, name
        return self._names[id(value)]

    def fill(self, template: str, **parts: object) -> list[str]:
        """The lines of a template, with each `$word` replaced.

        A string is put in as source. A list is a block of lines, for a word that stands alone on its line. Any other
        value is referred to by name. A word that is not among the `parts` is an attribute of `torch`, or a builtin.
        """

        def source(match: re.Match[str]) -> str:
            word = match[1]
            part = parts[word] if word in parts else getattr(torch, word, None) or getattr(builtins, word)
            return part if isinstance(part, str) else self.name(part, word)

        lines = []
        for line in textwrap.dedent(template).strip().splitlines():
            margin, _, word = line.partition("$")
            if not margin.strip() and isinstance(block := parts.get(word), list):
                lines += [margin + each for each in block]
            else:
                lines.append(re.sub(r"\$(\w+)", source, line))
        return lines

    def define(self, name: str, lines: Iterable[str]) -> Any:
        """Compile a function, so that tracebacks and debuggers can show it."""
        text = "\n".join(map(_wrapped, lines)) + "\n"
        file = f"<declop {self.title} {name} {hash(text) & 0xFFFFFF:06x}>"
        linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
        made: dict[str, Any] = {}
        exec(compile(text, file, "exec"), self.globals, made)
        self.globals[name] = made[name]
        return made[name]

    def header(self, parameters: Sequence[Parameter], *first: str) -> str:
        """A parameter list like `forward`'s."""
        words = list(first)
        for parameter, following in zip(parameters, [*parameters[1:], None]):
            if parameter.style is Style.KEYWORD_ONLY and not any(word.startswith("*") for word in words):
                words.append("*")
            default = parameter.default
            text = "" if default is NO_DEFAULT else f"={self.name(default, parameter.name + '_default')}"
            words.append(_STARS.get(parameter.style, "") + parameter.name + text)
            if parameter.style is Style.POSITIONAL_ONLY and (not following or following.style != parameter.style):
                words.append("/")
        return ", ".join(words)


def _wrapped(line: str) -> str:
    """A long condition gets a line for each of its clauses."""
    long = len(line) > _WIDTH and re.fullmatch(r"( *)if (.*):", line)
    if not long:
        return line
    margin, condition, depth = long[1], long[2], 0

    def replace(token: re.Match[str]) -> str:
        nonlocal depth
        depth += (token[0] in "([{") - (token[0] in ")]}")
        return f"\n{margin}   {token[0]}" if token[0][0] == " " and not depth else token[0]

    return f"{margin}if (\n{margin}    {re.sub(_TOKENS, replace, condition)}\n{margin}):"


def passing(parameters: Sequence[Parameter], values: Iterable[str] | None = None) -> list[str]:
    """The arguments that hand these parameters on, or other values in their place."""
    values = values or [parameter.name for parameter in parameters]
    return [argument(parameter.name, parameter.style, value) for parameter, value in zip(parameters, values)]


def argument(name: str, style: Style, value: str) -> str:
    if style is not Style.KEYWORD_ONLY:
        return _STARS.get(style, "") + value
    return f"**{{{name!r}: {value}}}" if keyword.iskeyword(name) else f"{name}={value}"


def any_of(*tests: str) -> str:
    return " or ".join(test for test in tests if test)


def indented(lines: Iterable[str]) -> list[str]:
    return ["    " + line for line in lines]
