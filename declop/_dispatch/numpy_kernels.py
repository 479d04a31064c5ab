"""`numpy=True`: a kernel that takes and returns NumPy arrays, wrapped as one that takes and returns tensors.

The arrays share the memory of the tensors, and are read-only unless the kernel may write to them. A result becomes a
tensor without a copy if it has the dtype and the strides of the op's fake, and nothing else refers to its memory. Any
other is copied once.

This module imports NumPy, so it is loaded only where that is installed.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from .._errors import ContractError
from .._lower.signature import Flat, tensors_in
from .._markers import WithResiduals
from .._read.definition import Function, Kernel, Method, Rule, RuleParameter, Source, Style
from .._types import tree, walk
from .._types.kind import Kind
from .._types.leaves import Leaf, Nothing, TensorKind
from .._types.results import Packing
from . import result_buffers
from .declarations import NUMPY_DTYPES
from .operator import Operator
from .result_buffers import Allocation

Array: TypeAlias = np.ndarray[Any, Any]

_TORCH_DTYPES = {np.dtype(str(dtype).removeprefix("torch.")): dtype for dtype in NUMPY_DTYPES}
_NUMBERS = (np.ndarray, np.generic, int, float, complex)
_NUMBER_COLUMNS = ("SymInt", "int", "float", "bool", "Scalar")
_ALIGNMENT = 16
"""Inductor asserts this of the results of an op."""


def _references(entry: tuple[object, object]) -> int:
    return sys.getrefcount(entry[0])


_ONE_VIEW = _references((object(), None)) + 1
"""For an array that only its entry and one view refer to. All its views refer to it directly."""


class _Conversions:
    """Those of one run of a kernel."""

    def __init__(self, title: str, method: Method | Rule) -> None:
        self.title, self.method = title, method
        self.arrays: dict[tuple[int, bool], Array] = {}
        """By the id of the tensor, so that one which comes twice stays one, and by whether the kernel may write."""
        self.written: dict[int, Tensor] = {}
        """By the id of the array."""
        self.copies: list[tuple[Tensor, Array]] = []
        """Each written tensor whose memory NumPy cannot use, and the copy that the kernel writes to."""
        self.taken: dict[int, tuple[object, Tensor]] = {}
        """By their ids, the arrays whose memory a result has taken over, each with that result."""

    def error(self, problem: str, remedy: str) -> ContractError:
        return ContractError(f"{self.title}.{self.method.name} ({self.method.place}) {problem}.\n{remedy}.")

    def to_array(self, tensor: object, is_written: bool = False) -> Any:
        if not isinstance(tensor, Tensor):
            return tensor
        key = id(tensor), is_written
        if key not in self.arrays:
            usable = tensor if tensor.layout is torch.strided else tensor.to_dense()  # a gradient may be sparse
            if usable.dtype not in NUMPY_DTYPES:  # `out` and saved values are not among a kernel's conditions
                usable = usable.to(torch.complex64 if usable.is_complex() else torch.float32)
            array = self.arrays[key] = usable.numpy(force=True)
            if not is_written:
                array.flags.writeable = False
            else:
                self.written[id(array)] = tensor
                if usable is not tensor or tensor.is_conj() or tensor.is_neg():
                    self.copies.append((tensor, array))
        return self.arrays[key]

    def to_arrays(self, kind: Kind | None, value: object, is_written: bool | None) -> Any:
        """Without `is_written`, the kind says which tensors are."""
        if kind is None:
            return tree.map_leaves(functools.partial(self.to_array, is_written=bool(is_written)), value)

        def replace(leaf: Leaf, column: int, item: object) -> object:
            if not isinstance(leaf, TensorKind):
                return item
            return self.to_array(item, kind.columns[column].mutable if is_written is None else is_written)

        return walk.map_leaves(replace, kind, value) if kind.holds_tensors else value

    def run(self, function: Function, /, *args: object, **kwargs: object) -> Any:
        try:
            value = function(*args, **kwargs)
        except ValueError as error:
            if "read-only" not in str(error):
                raise
            raise self.error(
                f"needs to write to an array that it may only read ({error})",
                "Pass a copy to that code, as in x.copy(); or annotate the parameter Mut[...] if it is to change",
            ) from error
        for tensor, array in self.copies:
            tensor.copy_(torch.from_numpy(array))
        return value

    def to_tensor(self, value: object, name: str = "a gradient", expected: Allocation | None = None) -> Any:
        if not isinstance(value, _NUMBERS):
            return value
        array = np.asarray(value)
        if array is not value and isinstance(value, np.ndarray) and np.ma.is_masked(value):
            problem = f"returned an array with masked elements as {name}, but a tensor has no mask"
            raise self.error(problem, "Give those elements a value, as in .filled(np.nan)")
        dtype = _TORCH_DTYPES.get(array.dtype)
        if dtype is None:
            dtype = self._nearest_dtype(array, name)
            array = array.astype(str(dtype).removeprefix("torch."))
        if expected is None:
            return self._take_over(array) if self._may_take_over(array) else torch.from_numpy(array.copy())
        if dtype is not expected.dtype or array.shape != expected.shape:
            expected = self._checked(name, expected, dtype, array.shape)
        if dtype is expected.dtype and self._may_take_over(array):
            steps = zip(array.shape, array.strides, expected.strides)
            if all(size == 1 or own == step * array.itemsize for size, own, step in steps):
                tensor = self._take_over(array)
                is_exact = tensor.stride() == expected.strides
                return tensor if is_exact else tensor.as_strided_(expected.shape, expected.strides)
        tensor = expected.empty()
        if expected.dtype not in NUMPY_DTYPES:
            return tensor.copy_(torch.from_numpy(array.copy()))
        np.copyto(tensor.numpy(), array, casting="unsafe")
        return tensor

    def _nearest_dtype(self, array: Array, name: str) -> torch.dtype:
        """For another byte order, and for long doubles."""
        widest = {"f": torch.float64, "c": torch.complex128}.get(array.dtype.kind)
        dtype = _TORCH_DTYPES.get(array.dtype.newbyteorder("="), widest)
        if dtype is None:
            raise self.error(f"returned an array of dtype {array.dtype} as {name}", "Return an array of numbers")
        return dtype

    def _checked(self, name: str, expected: Allocation, dtype: torch.dtype, shape: tuple[int, ...]) -> Allocation:
        """What to allocate for a result that differs from the fake's, or whose size the fake has left open."""
        if not torch.can_cast(dtype, expected.dtype):
            lost = "imaginary" if dtype.is_complex else "fractional"
            remedy = "Return its real part" if dtype.is_complex else "Pass floating arguments, or return integers"
            problem = f"returned {name} in {dtype}, but by the op's fake it is {expected.dtype}"
            if expected.dtype is not torch.bool:
                problem += f", so its {lost} part would be lost"
            raise self.error(problem, f"{remedy}; or write a `fake` that gives the dtype")
        if len(shape) != len(expected.shape) or any(told not in (None, n) for told, n in zip(expected.shape, shape)):
            told = ", ".join("?" if size is None else str(size) for size in expected.shape)
            problem = f"returned {name} with the shape {list(shape)}, but by the op's fake that is [{told}]"
            raise self.error(problem, "Correct the kernel, or else `fake` or gufunc=")
        if None not in expected.shape:
            return expected
        return Allocation(shape, result_buffers.contiguous_strides(shape), expected.dtype, expected.device)

    def _may_take_over(self, array: Array) -> bool:
        """An argument's memory belongs to a tensor, so neither that array nor the base of its views owns it."""
        owner = array if array.base is None else array.base
        is_free = isinstance(owner, np.ndarray) and owner.flags.owndata and id(owner) not in self.taken
        steps = zip(array.shape, array.strides)
        has_usable_strides = all(
            (step > 0 or (step, size) == (0, 1)) and not step % array.itemsize for size, step in steps
        )
        return is_free and array.flags.writeable and has_usable_strides and (array is owner or _is_aligned(array))

    def _take_over(self, array: Array) -> Tensor:
        owner = array if array.base is None else array.base
        tensor = torch.from_numpy(array.view())
        self.taken[id(owner)] = owner, tensor
        return tensor

    def copy_what_others_hold(self) -> None:
        """A library may return its workspace, or an array that it caches. Call this once the kernel's value is gone."""
        for entry in self.taken.values():
            if _references(entry) > _ONE_VIEW:
                tensor = entry[1]
                tensor.set_(tensor.untyped_storage().clone(), 0, tensor.shape, tensor.stride())

    def to_result(self, packing: Packing, value: object, planned: Flat) -> Any:
        """`planned` has the fake's returns for this result."""
        if packing.is_plain:
            return self.to_tensor(value, packing.kind.path, planned[0])
        columns: dict[int, Iterator[Allocation]] = {
            column: iter(tensors_in([slot], Allocation)) for column, slot in zip(packing.returned, planned)
        }

        def replace(leaf: Leaf, column: int, item: object) -> object:
            if not isinstance(leaf, TensorKind):
                is_number = isinstance(item, np.generic) and leaf.columns and leaf.columns[0].base in _NUMBER_COLUMNS
                return item.item() if is_number else item  # type: ignore[attr-defined]
            if not isinstance(item, (Tensor, *_NUMBERS)):
                return item
            if column not in columns:  # it is Mut
                return self.written[id(item)] if id(item) in self.written else self.to_tensor(item, leaf.path)
            return self.to_tensor(item, leaf.path, next(columns[column], None))

        return walk.map_leaves(replace, packing.kind, value)


def _is_aligned(array: Array) -> bool:
    address: int = array.__array_interface__["data"][0]
    return address % _ALIGNMENT == 0


_Convert: TypeAlias = Callable[[_Conversions, Any], Any]


def _converter(kind: Kind | None, is_written: bool | None = None) -> _Convert:
    if kind is not None and kind.exact is Tensor:
        flag = kind.mutable if is_written is None else is_written
        return lambda call, value: call.to_array(value, flag)
    return lambda call, value: call.to_arrays(kind, value, is_written)


def _unchanged(call: _Conversions, value: object) -> object:
    return value


class _Arguments:
    """Converts the arguments of a kernel, given the name, the style and the converter of each of its parameters."""

    def __init__(self, parameters: Sequence[tuple[str, Style, _Convert]]) -> None:
        self.positional = [convert for _, style, convert in parameters if style <= Style.POSITIONAL_OR_KEYWORD]
        self.by_name = {name: convert for name, style, convert in parameters if style is Style.KEYWORD_ONLY}
        starred = {style: convert for _, style, convert in parameters}
        self.rest, self.other_keywords = starred.get(Style.VAR_POSITIONAL), starred.get(Style.VAR_KEYWORD, _unchanged)

    def convert(self, call: _Conversions, args: Sequence[object], kwargs: Mapping[str, object]) -> Any:
        given = [convert(call, value) for convert, value in zip(self.positional, args)]
        if self.rest is not None:
            given += self.rest(call, args[len(self.positional) :])
        if not kwargs:
            return given, kwargs
        keywords = {name: self.by_name[name](call, value) for name, value in kwargs.items() if name in self.by_name}
        others = {name: value for name, value in kwargs.items() if name not in self.by_name}
        return given, keywords | self.other_keywords(call, others)


def wrap(operator: Operator, kernel: Kernel) -> Function:
    """A function that takes what the kernel does, `out` included, with tensors in place of the arrays."""
    signature, method = operator.signature, kernel.method
    function, count = method.function, len(signature.result.columns)
    parameters = [(p.name, p.style, _converter(p.kind)) for p in operator.definition.parameters]
    if method.takes_needs:
        parameters.append(("needs", Style.KEYWORD_ONLY, _unchanged))
    if method.takes_out:
        parameters.append(("out", Style.KEYWORD_ONLY, functools.partial(_out_as_arrays, operator)))
    arguments = _Arguments(parameters)

    @functools.wraps(function)
    def fill(op: object, /, *args: object, **kwargs: object) -> Any:
        call = _Conversions(operator.title, method)
        given, keywords = arguments.convert(call, args, kwargs)
        answer = call.run(function, op, *given, **keywords)
        return None if answer is keywords["out"] else answer

    if method.takes_out:
        return fill
    plan = result_buffers.planner(operator, kernel)

    def converted(call: _Conversions, value: object, planned: Flat) -> Any:
        if signature.residuals is None or not isinstance(value, WithResiduals):
            return call.to_result(signature.result, value, planned)
        result = call.to_result(signature.result, value.result, planned)
        return WithResiduals(result, call.to_result(signature.residuals, value.residuals, planned[count:]))

    @functools.wraps(function)
    def run(op: object, /, *args: object, **kwargs: object) -> Any:
        planned, call = plan(op, args, kwargs), _Conversions(operator.title, method)
        given, keywords = arguments.convert(call, args, kwargs)
        value = converted(call, call.run(function, op, *given, **keywords), planned)
        call.copy_what_others_hold()
        return value

    return run


def _out_as_arrays(operator: Operator, call: _Conversions, out: object) -> object:
    definition = operator.definition
    if not isinstance(out, WithResiduals):
        return call.to_arrays(definition.result, out, True)
    result = call.to_arrays(definition.result, out.result, True)
    return WithResiduals(result, call.to_arrays(definition.residuals, out.residuals, True))


def wrap_backward(operator: Operator, rule: Rule) -> Function:
    """The gradients keep NumPy's dtype and layout here, since declop converts those of every backward kernel."""
    function = rule.function
    parameters = [(want.name, want.style, _converter_for(operator, rule, want)) for want in rule.parameters]
    if not isinstance(operator.definition.result, Nothing):
        parameters.insert(0, ("", Style.POSITIONAL_ONLY, _converter(None, "" in rule.overwrites)))
    arguments = _Arguments(parameters)

    @functools.wraps(function)
    def run(op: object, /, *args: object, **kwargs: object) -> Any:
        call = _Conversions(operator.title, rule)
        given, keywords = arguments.convert(call, args, kwargs)
        grads = tree.map_leaves(call.to_tensor, call.run(function, op, *given, **keywords))
        call.copy_what_others_hold()
        return grads

    return run


def _converter_for(operator: Operator, rule: Rule, want: RuleParameter) -> _Convert:
    definition = operator.definition
    is_written = want.name in rule.overwrites or (want.source is Source.RESIDUALS and rule.consumes)
    if want.source in (Source.ARGUMENT, Source.NEW):
        return _converter(definition.parameters[want.argument].kind, is_written)
    kinds = {
        Source.RESULT: definition.result,
        Source.RESIDUALS: definition.residuals,
        Source.SAVED: definition.saved,
        Source.GRAD: None,
    }
    return _converter(kinds[want.source], is_written) if want.source in kinds else _unchanged
