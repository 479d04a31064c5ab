"""Whether a method might return memory that it was given, as far as its code shows.

Only a run on fake tensors tells for sure. But `explain` should not run an author's code without a reason.
"""

from __future__ import annotations

import dis
import itertools
from types import FunctionType

import torch

from .._dispatch.mentioned import Mentioned
from .._dispatch.reached_state import is_authors
from .._read.definition import Function

_MAY_GIVE_SELF = {
    "T",
    "H",
    "data",
    "float",
    "double",
    "half",
    "bfloat16",
    "type",
    "type_as",
    "cpu",
    "cuda",
    "as_tensor",
}
_SUBSCRIPTS = ("BINARY_SUBSCR", "BINARY_SLICE")
_HAND_ON = ("RETURN_VALUE", "BUILD_TUPLE", "BUILD_LIST", "BUILD_MAP", "BUILD_CONST_KEY_MAP", "LIST_APPEND")


def may_return_alias(cls: type, function: Function) -> bool:
    mentioned = Mentioned(cls, [function])
    if "WithResiduals" in mentioned.names or any(map(_is_view_op, mentioned.names)):
        return True
    functions = [each for each in mentioned.objects.values() if type(each) is FunctionType]
    return any(_hands_on_variable(each) for each in functions if each is function or is_authors(each.__module__))


def _is_view_op(name: str) -> bool:
    if name in _MAY_GIVE_SELF or not name.isidentifier() or name.startswith("_"):
        return name in _MAY_GIVE_SELF
    packet = getattr(torch.ops.aten, name, None)
    overloads = packet.overloads() if packet is not None and hasattr(packet, "overloads") else ()
    return any(getattr(packet, overload).is_view for overload in overloads)


def _hands_on_variable(function: FunctionType) -> bool:
    """Whether it indexes something, or returns or packs a variable as it is."""
    for step, following in itertools.pairwise(dis.get_instructions(function)):
        is_index = following.opname in _SUBSCRIPTS or (following.opname == "BINARY_OP" and following.argrepr == "[]")
        if is_index and step.opname not in ("COPY", "DUP_TOP_TWO"):  # those begin `counts[key] += 1`
            return True
        if step.opname.startswith(("LOAD_FAST", "LOAD_DEREF")) and following.opname in _HAND_ON:
            return True
    return False
