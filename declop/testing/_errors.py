"""Reading an exception, to tell an op that refuses its arguments or lacks a rule from an op that has a bug."""

from __future__ import annotations

import dis
import os
import re
import traceback
from collections.abc import Callable, Iterator

import torch

from .._errors import MissingRuleError

_LIBRARIES = tuple(os.path.dirname(path) + os.sep for path in (torch.__file__, os.path.dirname(__file__)))
_ASSERTIONS = ("_check_with", "_assert")
_EXPLAINED = re.compile(r"contiguous|stride|aligned|non-?empty|not be empty", re.IGNORECASE)
_ACCIDENT = re.compile(r"view size is not compatible")
_UNSUPPORTED = re.compile(r"derivative for .* is not implemented|no autograd formula|forward AD with|implement the jvp")


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _is_library(file: str) -> bool:
    return file.startswith((*_LIBRARIES, "<declop", "<eval_with_key")) or f"{os.sep}numpy{os.sep}" in file


def succeeds(code: Callable[[], object]) -> bool:
    try:
        code()
    except Exception:
        return False
    return True


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")[:400] or type(error).__name__


def raised(error: BaseException) -> str:
    """The error, and the last line of the author's code that it came through."""
    frames = [frame for link in _chain(error) for frame in traceback.extract_tb(link.__traceback__)[::-1]]
    own = [frame for frame in frames if not (_is_library(frame.filename) or frame.filename.endswith("contextlib.py"))]
    text = "\n".join(str(error).strip().splitlines()[:6])[:1000]
    where = "".join(f"\nat {os.path.basename(frame.filename)}:{frame.lineno}: {frame.line}" for frame in own[:1])
    return f"raises {type(error).__name__}: {text}{where}"


def is_refusal(error: BaseException) -> bool:
    """Whether the author's code turned its input down on purpose, with `raise`, `assert` or `torch._check`."""
    if isinstance(error, MissingRuleError):
        return True
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    if last is None:
        return False
    code = last.tb_frame.f_code
    if dis.opname[code.co_code[last.tb_lasti]] == "RAISE_VARARGS":
        return code.co_name in _ASSERTIONS or not _is_library(code.co_filename)
    return bool(_EXPLAINED.search(str(error))) and not _ACCIDENT.search(str(error))  # from C++


def lacks_rule(error: BaseException) -> str | None:
    """The reason, where the error says that the op has no rule for this use. Checks skip such a use."""
    for link in _chain(error):
        if isinstance(link, MissingRuleError):
            return " ".join(str(link).split()).rstrip(".")
        if _UNSUPPORTED.search(str(link)) or (isinstance(link, NotImplementedError) and is_refusal(link)):
            return f"{type(link).__name__}: {first_line(link)}"
    return None
