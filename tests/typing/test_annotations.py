"""Whatever the public API hands to its caller has a type, and that type has no `Any` in it."""

import inspect
import re

import declop
import declop.ops
import declop.testing

PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (declop, declop.ops, declop.testing)
    for name in module.__all__
}
del PUBLIC["declop.kernel"]  # checkers see its overloads, which the typing cases cover


def outputs(name, value):
    """The annotations of a function's result, or of a class's public attributes and of the results of its methods."""
    if inspect.isfunction(value):
        yield name, value.__annotations__.get("return", "Any, for want of an annotation")
    elif isinstance(value, property):
        yield from outputs(name, value.fget)
    elif isinstance(value, type):
        for owner in (owner for owner in value.__mro__ if owner.__module__.startswith("declop")):
            for attribute, annotation in inspect.get_annotations(owner).items():
                if not attribute.startswith("_"):
                    yield f"{name}.{attribute}", annotation
            for attribute, member in vars(owner).items():
                if not attribute.startswith("_") and not isinstance(member, type):
                    yield from outputs(f"{name}.{attribute}", member)


def test_no_result_or_attribute_is_any():
    found = {place: str(annotation) for name, value in PUBLIC.items() for place, annotation in outputs(name, value)}
    assert len(found) > 20
    assert {place: text for place, text in found.items() if re.search(r"\bAny\b", text)} == {}
