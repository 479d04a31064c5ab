"""`explain` itself: it gathers the table and the chosen kernel for each overload, and prints them as text or JSON."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from .._dispatch import forcing
from .._dispatch.operator import Operator
from .._errors import Place
from .._functions import current_operator
from .._imported.classes import target_of
from .._op import Op
from .._torch import library
from . import call as calls
from .copies import copies_in
from .repeats import repeats_in
from .table import ClassTable, Row, Table


class Explanation(NamedTuple):
    """About one overload."""

    title: str
    place: Place | None
    qualname: str
    schema: str
    rows: Sequence[Row]
    forced: str | None = None
    call: calls.KernelChoice | None = None
    costs: Sequence[tuple[str, str]] = ()
    """Each copy, loop or recomputation that remains for the call, with its remedy."""


def reports(op: object, args: Sequence[object] = (), kwargs: Mapping[str, object] | None = None) -> list[Explanation]:
    kwargs, target = kwargs or {}, target_of(op)
    is_call = bool(args or kwargs)
    if target is None:
        operator = current_operator(op)
        own, forced = ClassTable(operator), forcing.forced_name(operator)
        is_call |= not (isinstance(op, type) or operator.definition.parameters)
        call = calls.of_class(own, op, args, kwargs) if is_call else None
        costs = _costs(operator, op, args, kwargs) if call and call.runs.origin != "missing" else ()
        place, schema = operator.definition.place, operator.signature.schema
        return [Explanation(operator.title, place, operator.qualname, schema, own.rows(), forced, call, costs)]
    found = []
    for overload in [target.resolve(args, kwargs)] if is_call else target.overloads():
        qualname, rows, call = overload.name(), [Row("", "TorchScript alone", "C++")], None
        if library.is_defined(qualname):
            plain = Table(qualname)
            rows, call = plain.rows(), calls.of_imported(plain, args, kwargs) if is_call else None
        found.append(Explanation(qualname, None, qualname, library.schema_of(overload), rows, call=call))
    return found


def _costs(operator: Operator, op: Any, args: Sequence[object], kwargs: Mapping[str, object]) -> list[tuple[str, str]]:
    signature = operator.signature
    flat = signature.flatten(op() if isinstance(op, type) else op, signature.values_of(args, kwargs))
    copies = {} if operator.python_call else dict.fromkeys(copies_in(operator, flat))  # each sentence once
    return [*((f"a copy: {what}", remedy) for what, remedy in copies), *repeats_in(operator, flat)]


def _sentence(row: Row) -> str:
    details = ", ".join(filter(None, [row.origin, str(row.place or ""), row.note]))
    return f"{row.serves} at {row.key} ({details})"


def table(cells: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*cells)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def as_text(report: Explanation) -> str:
    lines = [f"{report.title} ({report.place})" if report.place else report.title, f"  {report.schema}", ""]
    cells = [("key", "served by", "origin", "where", "")]
    for before, row in zip([None, *report.rows], report.rows):
        key = "  else" if before and before.key == row.key else row.key
        cells.append((key, row.serves, row.origin, str(row.place or ""), row.note))
    lines += ["  " + line for line in table(cells)]
    if report.forced:
        lines += ["", f"Forced on this thread: {report.forced}"]
    if report.call is not None:
        lines += ["", f"This call runs {_sentence(report.call.runs)}."]
        lines += [f"  not {name}: {reason}" for name, reason in report.call.passed_over]
        if report.call.gradient is not None:
            lines.append(f"Its gradient comes from {_sentence(report.call.gradient)}.")
    if report.costs:
        lines += ["", "It has costs that a declaration would remove:"]
        lines += [f"  {cost}\n    {remedy.rstrip('.')}." for cost, remedy in report.costs]
    return "\n".join(lines)


def as_json(report: Explanation) -> dict[str, Any]:
    def where(place: Place | None) -> dict[str, object]:
        return {"file": place and place.file, "line": place and place.line}

    cells = ("key", "serves", "origin", "note")
    rows = [{cell: getattr(row, cell) for cell in cells} | where(row.place) for row in report.rows]
    head = {"title": report.title, "qualname": report.qualname, "schema": report.schema, **where(report.place)}
    return {**head, "forced": report.forced, "table": rows}


def explain(op: Op | type[Op], /, *args: object, **kwargs: object) -> str:
    """Each dispatch key of an op: what serves it, whether that is written or derived, and where.

    >>> import declop, torch
    >>> class Double(declop.Op):
    ...     def forward(self, x: torch.Tensor) -> torch.Tensor:
    ...         return x * 2
    ...     def cpu(self, x):
    ...         return x + x
    >>> print(declop.explain(Double, torch.ones(2)))  # doctest: +ELLIPSIS
    Double...CPU...cpu...

    Given the arguments of a call, it also says which kernel would run, and why the others would not; and it names each
    copy, loop or recomputation that remains, with its remedy. For that it asks the kernels' `when`, but runs no kernel.

    Args:
        op: The class of an op, or an instance.
        *args, **kwargs: The arguments of a call, if any.
    """
    return "\n\n".join(map(as_text, reports(op, args, kwargs)))
