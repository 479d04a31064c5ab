"""An explanation as text, and as JSON."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from .._dispatch import forcing
from .._errors import Place
from .._functions import current_operator
from .._imported.classes import target_of
from .._op import Op
from .._torch import library
from . import call as calls
from .table import ClassTable, Row, Table


class Report(NamedTuple):
    """About one overload."""

    title: str
    place: Place | None
    qualname: str
    schema: str
    rows: Sequence[Row]
    forced: str | None = None
    call: calls.Call | None = None


def reports(op: object, args: Sequence[object] = (), kwargs: Mapping[str, object] | None = None) -> list[Report]:
    kwargs, target = kwargs or {}, target_of(op)
    is_call = bool(args or kwargs)
    if target is None:
        operator = current_operator(op)
        table, forced = ClassTable(operator), forcing.forced_name(operator)
        is_call |= not (isinstance(op, type) or operator.definition.parameters)
        call = calls.of_class(table, op, args, kwargs) if is_call else None
        place, schema = operator.definition.place, operator.signature.schema
        return [Report(operator.title, place, operator.qualname, schema, table.rows(), forced, call)]
    found = []
    for overload in [target.resolve(args, kwargs)] if is_call else target.overloads():
        qualname = overload.name()
        report = Report(qualname, None, qualname, library.schema_of(overload), [Row("", "TorchScript alone", "C++")])
        if library.is_defined(qualname):
            plain = Table(qualname)
            report = report._replace(
                rows=plain.rows(), call=calls.of_imported(plain, args, kwargs) if is_call else None
            )
        found.append(report)
    return found


def _sentence(row: Row) -> str:
    details = ", ".join(filter(None, [row.origin, str(row.place or ""), row.note]))
    return f"{row.serves} at {row.key} ({details})"


def as_text(report: Report) -> str:
    lines = [report.title + f" ({report.place})" * bool(report.place), f"  {report.schema}", ""]
    cells = [("key", "served by", "origin", "where", "")]
    for before, row in zip([None, *report.rows], report.rows):
        key = "  else" if before and before.key == row.key else row.key
        cells.append((key, row.serves, row.origin, str(row.place or ""), row.note))
    widths = [max(map(len, column)) for column in zip(*cells)]
    lines += ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
    if report.forced:
        lines += ["", f"Forced on this thread: {report.forced}"]
    if report.call is not None:
        lines += ["", f"This call runs {_sentence(report.call.runs)}."]
        lines += [f"  not {name}: {reason}" for name, reason in report.call.passed_over]
        if report.call.gradient is not None:
            lines.append(f"Its gradient comes from {_sentence(report.call.gradient)}.")
    return "\n".join(lines)


def as_json(report: Report) -> dict[str, Any]:
    def where(place: Place | None) -> dict[str, object]:
        return {"file": place and place.file, "line": place and place.line}

    table = [
        {"key": row.key, "serves": row.serves, "origin": row.origin, "note": row.note, **where(row.place)}
        for row in report.rows
    ]
    head = {"title": report.title, "qualname": report.qualname, "schema": report.schema, **where(report.place)}
    return {**head, "forced": report.forced, "table": table}


def explain(op: Op | type[Op], /, *args: object, **kwargs: object) -> str:
    """Each dispatch key of an op: what serves it, whether that is written or derived, and where.

    Given the arguments of a call, it also says which kernel would run, and why the others would not. For that it asks
    the kernels' `when`, but runs no kernel.
    """
    return "\n\n".join(map(as_text, reports(op, args, kwargs)))
