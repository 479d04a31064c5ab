"""One function for all of a backend's kernels: `kernels.ranked`, printed as a chain of `if`s.

Where `use`, `prefer` or a tuning may concern the op, there is one such chain for each thing that they ask, and a small
function in front finds the chain for the blocks that are open.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Sequence
from typing import NoReturn, TypeAlias

import torch

from .._dispatch import declarations, forcing, kernel_options, kernels
from .._dispatch.operator import Operator, cached_per_operator
from .._lower.signature import Flat
from .._read.definition import Declarations, Function, Kernel, Method
from .._torch import keys, thread_state
from .._types.handles import OpaqueKind
from .._types.kind import Arity, all_of
from . import known_calls
from .dispatcher_call import lowering
from .source import Module, indented, passing
from .variables import Variable, slots_in, tensors

KnownDtypes: TypeAlias = frozenset[torch.dtype] | None
"""Those of all the tensors of a call, where a guard has tested them already."""

_FOLLOW_BLOCKS = """
    def _d_follow_blocks($header):
        _d_seen, $made = $last[0]
        _d_blocks = ($opened_here.blocks or $inherited()) if $open_anywhere else None
        if _d_blocks is not _d_seen:
            _d_seen, $made = $last[0] = _d_blocks, *$make()
        $body
"""

# A model makes its calls in a fixed order, so the call that came next last time is tried first.
_ASK_TUNING = """
    if _d_tuned is None:
        return _d_function($arguments)
    $flatten
    _d_values, _d_guard, _d_name, _d_next = _d_tuned.expected[0]
    if not ($is_expected):
        _d_guard, _d_name, _d_next = _d_tuned.find_known($flat)
        _d_tuned.expected[0] = $values, _d_guard, _d_name, _d_next
    _d_tuned.expected = _d_next
    return _d_by_name[_d_name]($arguments)
"""


class _TunedCalls:
    """What one tuning says of one op. A table whose chooser has no `find_known` is asked about every call."""

    __slots__ = "expected", "find_known"

    def __init__(self, chooser: forcing.Chooser) -> None:
        self.expected: list[known_calls.ExpectedCall] = [known_calls.NOTHING_EXPECTED]
        self.find_known = getattr(chooser, "find_known", lambda *flat: known_calls.unknown(chooser(*flat)))


def following_blocks(module: Module, header: str, make: Callable[[], Function]) -> Function:
    """A function that calls what `make` gives. It asks `make` again whenever other blocks are open than last time."""
    return _following(module, header, ["_d_function"], lambda: (make(),), [f"return _d_function({header})"])


def _following(module: Module, header: str, made: list[str], make: Function, body: list[str]) -> Function:
    """`make` gives the values of the variables `made`, which the `body` uses."""
    lines = module.fill(
        _FOLLOW_BLOCKS,
        header=header,
        made=", ".join(made),
        opened_here=module.name(forcing.opened_here, "opened_here"),
        inherited=forcing.inherited,
        last=module.name([(False, *made)], "last"),  # False is unlike any blocks, so the first call runs `make`.
        open_anywhere=module.name(forcing.open_anywhere, "open_anywhere"),
        make=make,
        body=body,
    )
    function: Function = module.define("_d_follow_blocks", lines)
    return function


@cached_per_operator
def generate(operator: Operator, module: Module, backend: str, dtypes: KnownDtypes = None) -> Function:
    """It takes the op, `needs` if `forward` does, and the arguments."""
    if not forcing.may_be_forced(operator):
        return _chain(operator, module, backend, forcing.BY_PRIORITY, None, dtypes)

    def for_open_blocks() -> tuple[Function, _TunedCalls | None, dict[str | None, Function]]:
        request = forcing.request_for(operator)
        untuned, names = request._replace(chooser=None), forcing.kernel_names(operator) if request.chooser else ()
        default = _chain(operator, module, backend, untuned, None, dtypes)
        by_name = collections.defaultdict[str | None, Function](lambda: default)
        by_name |= {name: _chain(operator, module, backend, untuned, name, dtypes) for name in names}
        return default, request.chooser and _TunedCalls(request.chooser), by_name

    first, parameters = _first_parameters(operator), operator.definition.parameters
    flatten, slots = _flat_call(operator, module)
    # An Opaque object would be kept alive, and no tuning can name one.
    bindings = [*operator.signature.arguments, *operator.signature.fields]
    named = [at for each in bindings if not isinstance(each.parameter.kind, OpaqueKind) for at in each.slots]
    call = known_calls.sources(operator, module, slots, named)
    body = module.fill(
        _ASK_TUNING,
        flatten=flatten,
        flat=", ".join(slots),
        values=call.values,
        is_expected=all_of("" if call.values == "()" else f"{call.values} == _d_values", f"_d_guard({call.tensors})"),
        arguments=", ".join([*first, *passing(parameters)]),
    )
    made = ["_d_function", "_d_tuned", "_d_by_name"]
    return _following(module, module.header(parameters, *first), made, for_open_blocks, body)


def _first_parameters(operator: Operator) -> list[str]:
    return ["_d_op", "_d_needs"] if operator.definition.forward.takes_needs else ["_d_op"]


def _flat_call(operator: Operator, module: Module) -> tuple[list[str], list[str]]:
    """Source for the values of the flat call, and the lines that must come before it."""
    lines, slots = lowering(operator.signature, module, are_checked=True)
    return lines, [slots.get(index, "[]") for index in range(len(operator.signature.slots))]


@cached_per_operator
def _chain(
    operator: Operator,
    module: Module,
    backend: str,
    request: forcing.KernelRequest,
    tuned: str | None,
    dtypes: KnownDtypes,
) -> Function:
    definition, order = operator.definition, kernels.ranked_for(operator, backend, request, tuned)
    only = None if definition.forward.takes_needs else kernels.certain_among(operator, backend, request, order)
    if only is not None and only not in operator.wrapped:
        return only.function
    header = module.header(definition.parameters, *_first_parameters(operator))
    lines = _ChainWriter(operator, module, backend, request).lines(order, dtypes)
    made: Function = module.define("_d_choose_kernel", [f"def _d_choose_kernel({header}):", *indented(lines)])
    return made


def declared_tests(declared: Declarations, given: Iterable[Variable], module: Module) -> list[str]:
    """`declarations.unmet` for these tensors, as tests that must all hold."""
    if declarations.missing_modules(declared):
        return ["False"]
    tests = [] if declared.deterministic else [f"not {module.name(thread_state.is_deterministic)}()"]
    if declarations.limits_dtypes(declared):
        allowed = module.name(declarations.allowed_dtypes(declared), "dtypes")
        tests += [_for_all(each, f"{{}}.dtype in {allowed}", module) for each in given]
    return tests


def _for_all(variable: Variable, test: str, module: Module) -> str:
    if variable.column.arity is Arity.ONE:
        return test.format(variable.name)
    return f"not {variable.any(f'(not {test})', module.name)}"


def contiguous_test(given: Iterable[Variable], backend: str, module: Module) -> str:
    """It holds if no tensor needs a copy. Not every layout can be asked."""
    tests = [_for_all(each, "{}.is_contiguous()", module) for each in given]
    return (all_of(*tests) or "True") if backend in keys.DEVICES else "False"


def when_test(operator: Operator, when: Function, arguments: str, module: Module) -> str:
    """Any true answer but True itself is looked at more closely, since it may be a reason that was meant to decline."""
    name, own = module.name, module.name(when, "when")
    read = f"{name(kernels.read_answer)}({name(operator, 'operator')}, {own}, _d_answer)"
    return f"((_d_answer := {own}({arguments})) is True or (_d_answer and {read} is None))"


def _refuse(operator: Operator, backend: str, flat: Flat) -> NoReturn:
    if error := kernels.why_none_may_run(operator, backend, flat):
        raise error
    kernels.fallback(operator, backend, flat)
    raise AssertionError("forward has a body, so generated code would have run it")


class _ChainWriter:
    def __init__(self, operator: Operator, module: Module, backend: str, request: forcing.KernelRequest) -> None:
        self.operator, self.module, self.name, self.backend, self.request = (
            operator,
            module,
            module.name,
            backend,
            request,
        )
        self.given = ", ".join(["_d_op", *passing(operator.definition.parameters)])
        self.flatten, self.flat = _flat_call(operator, module)

    def lines(self, order: Sequence[Kernel], dtypes: KnownDtypes) -> list[str]:
        definition, lines = self.operator.definition, list[str]()
        for kernel in order:
            reads_tensors = declarations.limits_dtypes(kernel.declared) or kernel.declared.contiguous
            prepare, given = self._tensors() if reads_tensors else ([], [])
            is_known = dtypes is not None and dtypes <= declarations.allowed_dtypes(kernel.declared)
            tests = declared_tests(kernel.declared, () if is_known else given, self.module)
            if kernel.when is not None:
                tests.append(when_test(self.operator, kernel.when, self.given, self.module))
            if not tests:
                return lines + prepare + self._run(kernel, given)
            lines += [*prepare, f"if {all_of(*tests)}:", *indented(self._run(kernel, given))]
        is_forced = any(kernel.method.name == self.request.forced for kernel in order)
        if definition.has_body and not (is_forced or kernels.forbids_fallback(self.backend, self.request)):
            return [*lines, self._call(definition.forward.function, definition.forward)]
        refuse = (
            f"{self.name(_refuse)}({self.name(self.operator, 'operator')}, {self.backend!r}, [{', '.join(self.flat)}])"
        )
        return [*lines, *self.flatten, refuse]

    def _tensors(self) -> tuple[list[str], list[Variable]]:
        """The tensors among the arguments, and the lines that must come before they are read."""
        lines, found = [], []
        for argument in self.operator.signature.arguments:
            kind, source = argument.parameter.kind, argument.parameter.name
            slots = slots_in(kind, source, self.name) if kind.holds_tensors else ()
            if kind.holds_tensors and not slots:
                slots = [f"_d_slot{index}" for index in argument.slots]
                lines.append(f"[{', '.join(slots)}] = {self.name(argument, source)}.flatten({source})")
            found += tensors(map(Variable, slots, kind.columns))
        return lines, found

    def _run(self, kernel: Kernel, given: Sequence[Variable]) -> list[str]:
        lines = [self._call(self.operator.function_of(kernel.method), kernel.method)]
        if not kernel.declared.contiguous:
            return lines
        inner = self._call(kernel_options.for_contiguous_arguments(self.operator, kernel), kernel.method)
        return [f"if {contiguous_test(given, self.backend, self.module)}:", f"    {inner}", *lines]

    def _call(self, function: Function, method: Method) -> str:
        return f"return {self.name(function)}({self.given}{', needs=_d_needs' if method.takes_needs else ''})"
