"""Tensor subclasses with a `__torch_dispatch__`. One that does not know the op gets the ops inside `forward`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from .._errors import DeclopError
from .._lower.signature import Flat, pick, tensors_in
from .._torch import autograd, compilers, keys, tracing
from . import aliasing, escape_detection
from .operator import Operator


def among(flat: Flat, tracers: bool = False) -> list[Any]:
    """The subclasses of the arguments. Those that tracing brings count only with `tracers`."""
    kinds = dict.fromkeys(kind for kind in map(type, tensors_in(flat)) if tracing.overrides_dispatch(kind))
    return [kind for kind in kinds if tracers or not issubclass(kind, compilers.TRACING_TENSORS)]


def hand_to(owner: Any, operator: Operator, flat: Flat) -> Flat | None:
    """What a mode or a subclass does with the call. None where it declines."""
    args, kwargs = operator.signature.unbind(flat)
    result = owner.__torch_dispatch__(operator.overload, tuple(among(flat, True)), tuple(args), kwargs)
    return None if result is NotImplemented else operator.signature.from_dispatcher(result)


@contextlib.contextmanager
def as_kernel() -> Iterator[None]:
    """Run an author's code from inside `__torch_dispatch__`, where torch would ignore the bit that `conj()` sets."""
    with keys.as_kernel(), autograd.modes(False, False), keys.without_autocast():
        yield


def own_or_forward(operator: Operator, kind: Any, flat: Flat) -> Flat | None:
    kinds = among(flat)
    for other in [kind, *(other for other in kinds if other is not kind)]:
        try:
            returns = hand_to(other, operator, flat)
        except NotImplementedError as error:
            if isinstance(error, DeclopError):
                raise
            continue
        if returns is not None:
            if among(pick(returns, operator.signature.handles)):
                reason = "that class runs the op on its inner tensors, and cannot wrap an Opaque residual"
                raise operator.missing(f"cannot run on a {other.__name__}", reason, "Return tensors as residuals")
            return returns
    return _forward(operator, kind, flat)


def _forward(operator: Operator, kind: type, flat: Flat) -> Flat:
    what, unknown = f"cannot run on a {kind.__name__}", "that class does not know the op"
    remedy = f"Write a kernel for it, @declop.kernel({kind.__name__}), or pass plain tensors"
    if not operator.definition.has_body:
        raise operator.missing(what, f"{unknown}, and forward has no body", remedy)
    try:
        with as_kernel():
            returns = operator.run(operator.definition.forward, flat)
            if operator.signature.handles:
                from . import kept_memory

                returns = kept_memory.protect(operator, returns, flat, is_eager=True)
            return aliasing.clone_unless_view(returns, tensors_in(flat), operator.signature.views)
    except Exception as error:
        if isinstance(error, DeclopError) or not (
            isinstance(error, NotImplementedError) or escape_detection.leaves_torch(error)
        ):
            raise
        raise operator.missing(
            what, f"{unknown}, and forward fails on it ({escape_detection.summary(error)})", remedy
        ) from error
