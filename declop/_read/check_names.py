"""Refusing reserved names in a class body, and slips such as `bakward`, which would silently be taken for helpers."""

from __future__ import annotations

import functools

from .._errors import DefinitionError, place_of
from .._torch import keys
from .._types.lazy_annotations import annotations_of
from .code import functions_in, names_in
from .inheritance import RULES, is_method_name
from .marks import marks_of

_ABSTRACT = ("abstract_impl", "impl_abstract", "abstract_eval")
_FROM_ELSEWHERE = {
    "save": ("save_for_backward", "setup_context"),
    "backward": ("vjp", "bwd"),
    "forward": ("fwd", "forward_native"),
    "cuda": ("gpu", "forward_gpu", "forward_hip"),
    "backward_cuda": ("backward_gpu",),
    "fake": ("meta", "forward_meta", "forward_fake", "fake_impl", "register_fake", *_ABSTRACT),
    "vmap": ("batch_rule", "batching_rule"),
    "samples": ("sample_inputs",),
}
"""What to write in declop, and the names that other libraries have for it."""
_SETUP_CONTEXT = "Remove it: an argument is saved when backward names it, as in `def backward(self, grad, x)`."
_TAKEN = {
    "apply": "declop makes it. Write forward",
    "__call__": "declop makes it. Write forward",
    "__init__": (
        "declop makes it from the fields.\nDeclare each setting as an annotated attribute, such as `dim: int = -1`. "
        "To check or convert one, use attrs validators, converters or __attrs_post_init__"
    ),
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
    for ours, theirs in _FROM_ELSEWHERE.items():
        if lower in theirs:
            return ours
    for device in (lower.removeprefix("forward_"), lower.removesuffix("_forward"), lower.removesuffix("_impl")):
        if keys.method_key(device):
            return device
    if keys.method_key(lower.removesuffix("_backward")):
        return "backward_" + lower.removesuffix("_backward")
    return lower if lower in _KNOWN else next((known for known in _KNOWN if _one_slip(lower, known)), None)


def check_names(cls: type) -> None:
    _check_method_names(cls)
    _check_field_names(cls)


def _check_field_names(cls: type) -> None:
    for name, annotation in annotations_of(cls).items():
        if (is_method_name(name) or name == "apply") and "ClassVar" not in str(annotation):
            raise DefinitionError(f"{cls.__name__}: a field cannot be called {name}, which names a method. Rename it.")


def _check_method_names(cls: type) -> None:
    for name, reason in _TAKEN.items():
        if name in vars(cls):
            raise DefinitionError(f"{cls.__name__}.{name} ({place_of(vars(cls)[name])}) is reserved: {reason}.")
    for name, member in vars(cls).items():
        if name.startswith("_") or is_method_name(name) or isinstance(member, property) or marks_of(member):
            continue
        function = next(functions_in(member), None)
        meant = function and _meant(name)
        if meant and not _is_used(cls, name):
            problem = f"{cls.__name__}.{name} ({place_of(function)}) is no method that declop knows"
            advice = _SETUP_CONTEXT if name == "setup_context" else f"Did you mean {meant}?"
            remedy = f"{advice} If it is your own helper, begin its name with _."
            raise DefinitionError(f"{problem}, and nothing calls it.\n{remedy}")


def _is_used(cls: type, name: str) -> bool:
    others = (member for base in cls.__mro__ for other, member in vars(base).items() if other != name)
    return any(name in names_in(function.__code__) for member in others for function in functions_in(member))
