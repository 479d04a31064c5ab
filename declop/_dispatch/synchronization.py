"""Checks on the values of tensors that do not make the host wait for an accelerator.

Reading one value from a GPU stalls the program until all queued work is done, and breaks the capture of a CUDA graph.
So each check reads its flag only the first time, when a mistake can still become an ordinary Python error. From then on
the device asserts the flag by itself, as it does for an index that is out of range. CPU tensors are always read.
"""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterable, Iterator

from torch import Tensor

from .._errors import DeclopError
from .._torch import accelerators, guards, tracing, transforms
from . import fast_path, numerics
from .operator import Operator

_HINT = "... (DECLOP_DEBUG=1 makes this a Python error)"

_graph_answers: dict[Hashable, bool] = {}
"""For the checks that a graph holds, which know no operator."""
_readers: list[None] = []
"""An entry for each open `always_reading` block. It is global, so that autograd's device threads see it."""


def _no_answers(operator: Operator) -> dict[Hashable, bool]:
    return {}


def _answers(operator: Operator | None) -> dict[Hashable, bool]:
    return _graph_answers if operator is None else operator.kept(_no_answers)


@contextlib.contextmanager
def always_reading() -> Iterator[None]:
    """For code that expects checks to fail. A failed assertion would leave the device unusable."""
    _readers.append(None)
    try:
        yield
    finally:
        _readers.pop()


def is_free(tensors: Iterable[Tensor]) -> bool:
    """Whether these tensors may be read on every call."""
    return all(tensor.is_cpu or tensor.is_meta for tensor in tensors) or bool(_readers) or fast_path.DEBUG


def is_allowed(tensors: Iterable[Tensor]) -> bool:
    """Whether these tensors may be read now, as on an op's first calls."""
    real = (tensor for tensor in tensors if not (tensor.is_cpu or tracing.has_no_data([tensor])))
    return not any(map(accelerators.forbids_waiting, {tensor.device for tensor in real}))


def ask(operator: Operator | None, flag: Tensor | bool, error: DeclopError, case: Hashable = ()) -> bool:
    """Whether any element of `flag` is true, for a question that should have one answer on all calls.

    The error and `case` identify the question. On an accelerator, the first answer is given from then on. If that was
    false, or could not be read, the device fails with the error's message once the flag is true.
    """
    if not isinstance(flag, Tensor) or is_free([flag]) or not guards.is_plain(transforms.innermost(flag)):
        return numerics.is_true(flag)
    answers, question = _answers(operator), (str(error), case)
    if question not in answers and is_allowed([flag]):
        answers[question] = numerics.is_true(flag)
    elif not answers.get(question):
        return _assert_false(flag, error)
    return answers[question]


def raise_if(operator: Operator | None, flag: Tensor | bool, error: DeclopError) -> None:
    """Raise if any element of `flag` is true. A check that has failed is read again the next time."""
    if ask(operator, flag, error):
        _answers(operator).pop((str(error), ()), None)
        raise error


def note_passed(operator: Operator, error: DeclopError) -> None:
    """The caller has made this check on the host by itself, so `raise_if` need not read it once more."""
    _answers(operator)[str(error), ()] = False


def _assert_false(flag: Tensor, error: DeclopError) -> bool:
    """False, unless the backend cannot assert by itself and the flag is true."""
    message = str(error).encode()[: accelerators.LONGEST_ASSERTION - len(_HINT)].decode(errors="ignore") + _HINT
    inner = transforms.innermost(flag)
    try:
        with tracing.real_tensors():
            accelerators.assert_async(~inner.any(), message)
    except NotImplementedError:
        return numerics.is_true(flag)
    except RuntimeError as failure:  # The backend has fallen back to the CPU, which raises at once.
        if _HINT not in str(failure):
            raise
        return True
    return False
