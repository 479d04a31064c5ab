import torch
from torch import Tensor
from typing_extensions import assert_type

import declop
from declop import Op


class Double(Op):
    def forward(self, x: Tensor) -> Tensor:
        return x * 2

    def fake(self, x: Tensor) -> Tensor:
        return x.new_empty(assert_type(declop.dynamic_size(max=4), int))


def about(x: Tensor) -> None:
    info = assert_type(declop.info(Double), declop.Info)
    assert_type(info.qualname, str)
    assert_type(info.schema, str)
    assert_type(info.kernels, tuple[str, ...])
    assert_type(info.overload(x), object)
    assert_type(declop.lookup("cases::double"), type[Op])
    with declop.use(Double(), "forward") as entered:
        assert_type(entered, None)
    assert_type(declop.explain(Double, x), str)
    assert_type(declop.use(Double, "forward")(Double().forward)(x), Tensor)
    declop.unregister(Double)

    declop.info("cases::double")  # error
    declop.replace(Double)  # error
    declop.use(Double)  # error
    declop.nope  # error


def exporting(program: torch.export.ExportedProgram) -> None:
    table = declop.decompositions(Double, Double())
    program.run_decompositions(table)
    assert_type(next(iter(table.values()))(), object)

    declop.decompositions("cases::double")  # error


def checking(x: Tensor, error: declop.testing.CheckError) -> None:
    report = assert_type(declop.testing.check(Double, x, only=["fake"], rtol=1e-3), declop.testing.Report)
    assert_type(report.passed, list[str])
    assert_type(report.failures[0].problem, str)
    assert_type(error.failed, list[str])
    assert_type(declop.testing.Sample(x).args, tuple[object, ...])

    declop.testing.check(torch.relu, x)  # error
    declop.testing.check(Double, x, rtol="tight")  # error


def errors(error: declop.DefinitionError) -> tuple[declop.DeclopError, TypeError]:
    return error, error
