"""Instances in pickles and checkpoints.

A pickle names `declop._pickling.restore`, and holds only strings beside the fields. Stored pickles depend on that
path and on the meaning of the arguments, so neither may ever change.

The arguments are the op's name, the place of its class, and the fields. `pickle.load` imports the class's module if
need be, and `torch.load` with `weights_only=True` does not. Fields go through their types and validators again, except
under `attrs.validators.disabled()`. `copy.copy` and `copy.deepcopy` give the instance itself, since fields are frozen.

Only cloudpickle gets more: the class itself, where the other process could not import it (`_tools/by_value.py`).
"""

from __future__ import annotations

import contextlib
import copyreg
import importlib
import sys
from typing import Any

import attrs
import torch

from ._codegen.install import ClassFunctions
from ._dispatch import registry
from ._dispatch.operator import Operator
from ._errors import DeclopError
from ._op import Op
from ._read.statement import Locals
from ._tools import callers

_IMPORTED = "declop.ops."


def _reduce(op: Any) -> tuple[Any, ...]:
    cls = type(op)
    operator: Operator | None = cls._declop
    if operator is not None and operator.retired:  # by now its name may lead to a class that computes something else
        raise DeclopError(operator.retired)
    qualname = cls._declop_target.qualname if operator is None else operator.qualname
    fields = {field.name: vars(op)[field.name] for field in attrs.fields(cls) if field.name in vars(op)}
    if callers.is_cloudpickle(sys._getframe(1)) and callers.is_sent_by_value(cls):
        from ._tools import by_value

        return by_value.instance, (cls, fields)
    return restore, (qualname, cls.__module__, cls.__qualname__, fields)


def restore(qualname: str, module: str, title: str, fields: dict[str, object]) -> Any:
    """An instance of the op `qualname`, whose class was `title` in `module`. Like pickle, it imports that module."""
    if module not in sys.modules and not module.startswith(_IMPORTED):
        try:
            importlib.import_module(module)
        except ModuleNotFoundError as error:
            if not f"{module}.".startswith(f"{error.name}."):  # else the class may have moved
                raise
    return restore_defined(qualname, module, title, fields)


def restore_defined(qualname: str, module: str, title: str, fields: dict[str, object]) -> Any:
    """What `torch.load(weights_only=True)` calls in place of `restore`: a file cannot make it import anything."""
    if module.startswith(_IMPORTED):
        return _imported(qualname, title)
    operator = _find(qualname, module, title)
    if operator is None:
        remedy = f"Before loading, import or run the code that defines it; it was the class {title} in {module}."
        raise DeclopError(f"A pickle holds the op {qualname}, which is not defined.\n{remedy}")
    return _instance(operator, fields)


def _imported(qualname: str, title: str) -> Any:
    from ._imported.classes import class_for

    # The classes `Relu` and `Relu.default` have the same qualname, so the title tells them apart.
    cls = class_for(f"{qualname}.default" if "." in title and "." not in qualname else qualname)
    if cls is None:
        raise DeclopError(f"A pickle holds the op {qualname}, which is not defined. Import or load its library first.")
    return cls()


def _find(qualname: str, module: str, title: str) -> Operator | None:
    """A class may have moved, or its op may have been renamed. If the names lead to two ops, qualname wins."""
    owner: object = sys.modules.get(module)
    for part in title.split("."):
        with contextlib.suppress(TypeError):
            owner = vars(owner).get(part)  # no `getattr`: a lazy module would import something
    at_place = vars(owner).get("_declop") if isinstance(owner, type) else None
    if not isinstance(at_place, Operator) or not at_place.is_current:
        at_place = None
    by_name = registry.current(qualname)
    if by_name is None or by_name.forward_op or (at_place and at_place.qualname == qualname):
        return at_place
    return by_name


def _instance(operator: Operator, stored: dict[str, object]) -> Any:
    """The class may have changed, so the fields are checked again. Only a new one goes through its converter."""
    title, known = operator.title, attrs.fields_dict(operator.cls)
    for name in stored.keys() - known.keys():
        raise DeclopError(f"A pickle holds {title} with the field {name}, which the class no longer has.")
    op: Any = object.__new__(operator.cls)
    for field, binding in zip(known.values(), operator.signature.fields):
        if field.name in stored:
            vars(op)[field.name] = binding.normalise(stored[field.name])
        elif field.default is not attrs.NOTHING:
            vars(op)[field.name] = binding.normalise(_default(field, op))
        elif field.init:
            raise DeclopError(f"A pickle holds {title} without the field {field.name}. Give that field a default.")
    for field in known.values():
        if field.validator is not None and field.name in vars(op) and not attrs.validators.get_disabled():
            field.validator(op, field, vars(op)[field.name])
    return operator.with_fields(vars(op))


def _default(field: Any, op: object) -> object:
    value, converter = field.default, field.converter
    if isinstance(value, attrs.Factory):  # type: ignore[arg-type]
        value = value.factory(op) if value.takes_self else value.factory()
    if isinstance(field.converter, attrs.Converter):
        extra = [given for given, wanted in ((op, converter.takes_self), (field, converter.takes_field)) if wanted]
        return converter.converter(value, *extra)
    return value if converter is None else converter(value)


def _reduce_class(functions: ClassFunctions) -> tuple[Any, ...]:
    from ._tools import by_value

    return by_value.reduce_class(functions.cls)


def _reduce_part(part: object) -> Any:
    """cloudpickle meets these among the attributes of a class, which makes its own when it arrives."""
    return (object, ()) if callers.is_cloudpickle(sys._getframe(1)) else part.__reduce_ex__(2)


copyreg.pickle(ClassFunctions, _reduce_class)
copyreg.pickle(Operator, _reduce_part)
copyreg.pickle(Locals, _reduce_part)
Op.__reduce__ = _reduce  # type: ignore[method-assign, assignment]
torch.serialization.add_safe_globals([(restore_defined, f"{__name__}.restore")])
