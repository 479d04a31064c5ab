"""Refusing misnamed methods, such as `bakward` or `forward_cuda`, which would silently be taken for helpers."""

from __future__ import annotations

import functools

from .._errors import DefinitionError, place_of
from .._torch import keys
from .code import functions_in, names_in
from .inheritance import RULES, is_method_name
from .marks import marks_of

_FROM_ELSEWHERE = {
    "setup_context": "backward's own parameters (what it names is saved), or save",
    "save_for_backward": "save",
    "vjp": "backward",
    "bwd": "backward",
    "fwd": "forward",
    "gpu": "cuda",
    "backward_gpu": "backward_cuda",
    "forward_gpu": "cuda",
    "forward_native": "forward",
    "forward_hip": "cuda",
    "meta": "fake",
    "forward_meta": "fake",
    "forward_fake": "fake",
    "fake_impl": "fake",
    "register_fake": "fake",
    "abstract_impl": "fake",
    "impl_abstract": "fake",
    "abstract_eval": "fake",
    "batch_rule": "vmap",
    "batching_rule": "vmap",
    "sample_inputs": "samples",
}
_TAKEN = {
    "apply": "declop makes it. Write forward",
    "__call__": "declop makes it. Write forward",
    "__init__": "declop makes it from the fields. Use attrs validators, converters or __attrs_post_init__",
}
_KNOWN = (*RULES, *keys.METHOD_KEYS, *(f"backward_{name}" for name in keys.METHOD_KEYS))


def _one_slip(written: str, meant: str) -> bool:
    """Whether one letter is wrong, missing, added or swapped. In a short word, fewer slips count."""
    if abs(len(written) - len(meant)) > 1:
        return False
    at = next((index for index, (a, b) in enumerate(zip(written, meant)) if a != b), min(len(written), len(meant)))
    rest, expected = written[at:], meant[at:]
    if len(rest) > 1 and rest[1] + rest[0] + rest[2:] == expected:
        return True
    if len(meant) <= 3 or (len(meant) == 4 and at == 0):
        return rest == written[-1] == meant[-1]  # a doubled last letter
    return rest[1:] in (expected, expected[1:]) or rest == expected[1:]


@functools.lru_cache(maxsize=1024)
def _meant(name: str) -> str | None:
    lower = name.lower()
    if lower in _FROM_ELSEWHERE:
        return _FROM_ELSEWHERE[lower]
    for device in (lower.removeprefix("forward_"), lower.removesuffix("_forward"), lower.removesuffix("_impl")):
        if keys.method_key(device):
            return device
    if keys.method_key(lower.removesuffix("_backward")):
        return "backward_" + lower.removesuffix("_backward")
    return lower if lower in _KNOWN else next((known for known in _KNOWN if _one_slip(lower, known)), None)


def check_spelling(cls: type) -> None:
    for name, reason in _TAKEN.items():
        if name in vars(cls):
            raise DefinitionError(f"{cls.__name__}.{name} ({place_of(vars(cls)[name])}) is reserved: {reason}.")
    for name, member in vars(cls).items():
        if name.startswith("_") or is_method_name(name) or isinstance(member, property) or marks_of(member):
            continue
        function = next(functions_in(member), None)
        meant = function and _meant(name)
        if meant and not _is_used(cls, name):
            raise DefinitionError(
                f"{cls.__name__}.{name} ({place_of(function)}) is no method that declop knows, "
                f"and nothing calls it.\nDid you mean {meant}? If it is your own helper, begin its name with _."
            )


def _is_used(cls: type, name: str) -> bool:
    others = (member for base in cls.__mro__ for other, member in vars(base).items() if other != name)
    return any(name in names_in(function.__code__) for member in others for function in functions_in(member))
