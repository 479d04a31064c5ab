"""Runs one case as an op and as plain code, and judges the difference."""

import contextlib
import itertools
import re
import traceback
import uuid
import warnings
from dataclasses import replace
from pathlib import Path

import torch
from torch import func

import declop

from . import opinfo
from .arguments import ENTRIES, PATHS, VIEWS, with_arguments
from .bodies import FORMULAS, Discard, differentiable, discarding, transposed_vjp, tupled
from .case import Outcome
from .kinds import KINDS
from .uses import USES, grad, names, nest, patterns

# Relative to the largest entry of a tensor, or to 1. A step in bfloat16 is off by 4e-3, and one in float32 by 6e-8.
TOLERANCES = {"float64": 1e-9, "complex128": 1e-9, "float32": 1e-4, "complex64": 1e-4}
LIBRARY = Path(declop.__file__).parent


def compare(case):
    return _run_stage(case, Comparison.judge)


def check_oracle(case):
    """Run plain code alone, in several ways. The outcome is "discarded" if a failure of this case proves nothing."""
    return _run_stage(case, Comparison.check_oracle)


def _run_stage(case, stage):
    try:
        with warnings.catch_warnings(record=True):
            warnings.simplefilter("always")
            return stage(Comparison(case))
    except Discard as discard:
        return Outcome("discarded", str(discard), traceback.format_exc())
    finally:
        if compiles(case):
            torch.compiler.reset()


def compiles(case):
    return any(USES[name].compiles for name in names(case.uses))


def modes(case):
    return "".join(USES[name].mode for name in reversed(names(case.uses)))


def may_refuse(case):
    """Whether the manual allows a DeclopError here."""
    kind, steps = KINDS[case.kind], names(case.uses)
    batches = any(name.startswith("vmap") or name == "jacfwd" for name in steps)
    functional = compiles(case) or "functionalize" in steps
    is_wrapped = "functionalize" in steps or (compiles(case) and any(USES[name].transform for name in steps))
    only_y = any(step.endswith(":y") and USES[name].mode for step, name in zip(case.uses, steps))
    return (
        kind.refuses(modes(case))
        or (kind.writes and case.sharing in ("same", "aliased") and (modes(case) != "" or functional))
        or (kind.writes and "checkpoint_selective" in steps)
        or (case.kind == "opaque_function" and is_wrapped and modes(case) != "")
        or (case.kind == "effects_alone" and compiles(case) and modes(case) != "" and _is_transformed_inside(case))
        or (kind.runs_once and case.body == "unused_argument" and only_y)  # no result is differentiable
        or (case.kind.startswith("view") and _shares_x_between_derivatives(case))
        or (kind.random and not kind.runs_once and batches and compiles(case))
    )


def _is_transformed_inside(case):
    """Whether the compiled code holds a `torch.func` transform."""
    inside = itertools.dropwhile(lambda name: not USES[name].compiles, names(case.uses))
    return any(USES[name].transform for name in inside)


def _shares_x_between_derivatives(case):
    """Whether a `vmap` of `y` alone has a derivative both inside and outside it."""
    takes = [bool(USES[name].mode) for name in names(case.uses)]
    places = (at for at, step in enumerate(case.uses) if step.startswith("vmap") and step.endswith(":y"))
    return any(any(takes[:at]) and any(takes[at:]) for at in places)


class Comparison:
    def __init__(self, case):
        self.case, self.kind, self.tolerance = case, KINDS[case.kind], TOLERANCES[case.dtype]
        self.warm_up = replace(case, uses=("backward",), sharing="distinct", results="all")
        dtype = getattr(torch, case.dtype)
        with discarding("the body fails on its sample"):
            if case.body in FORMULAS:
                self.body = FORMULAS[case.body].body(case.seed, dtype, case.device)
            else:
                self.body = opinfo.body(case.body, case.seed, dtype, case.device, alike=case.sharing != "distinct")

    @contextlib.contextmanager
    def defined(self):
        # A new name each time, so that no compile cache links one case with another.
        self.pair = self.kind.pair(self.body, f"case_{uuid.uuid4().hex}")
        try:
            yield
        finally:
            declop.unregister(self.pair.op)

    def judge(self):
        try:
            with warnings.catch_warnings(record=True) as caught, self.defined():
                expected, got = self.run_plain(self.case), self.run_op()
        except Discard:
            raise
        except Exception as error:
            status = "refused" if is_refusal(error) and may_refuse(self.case) else "failed"
            return Outcome(status, describe(error), traceback.format_exc())
        if difference := differ(got, expected, self.tolerance):
            return Outcome("failed", *difference)
        for warning in caught:
            if warning.category.__name__ == "DeclopWarning" and not self.kind.refuses(modes(self.case) or "r"):
                return Outcome("failed", f"DeclopWarning: {generalize(str(warning.message))}", str(warning.message))
        return Outcome("compared")

    def run(self, case, function, inputs, with_loops=False):
        """For each pair of inputs: the results, the inputs afterwards, and the next random number."""
        call = self.pair.call
        innermost = with_arguments(case, lambda x, y: call(function, x, y), self.kind.writes)
        program = nest(case.uses, innermost, "same" if self.kind.random else "error", with_loops)
        observed = {}
        for run, pair in enumerate(inputs, 1):
            torch.manual_seed(case.seed + run)
            x, y = (tensor.clone() for tensor in pair)
            observed |= {f"run {run}, result {i}": result.detach() for i, result in enumerate(program(x, y))}
            observed |= {f"run {run}, input x": x, f"run {run}, input y": y}
            if not compiles(self.case):  # a compiler may drop a draw that nothing uses
                observed[f"run {run}, next random number"] = torch.rand((), device=case.device)
        return observed

    def run_op(self):
        entry, extra = ENTRIES[self.case.entry](self.pair.op), self.kind.residuals
        function = entry
        if self.case.entry == "torch.ops" and extra:
            function = lambda *args: entry(*args)[:-extra]  # noqa: E731
        with PATHS[self.case.path]():
            with contextlib.suppress(*[declop.MissingRuleError] if self.kind.refuses("r") else []):
                self.run(self.warm_up, function, self.body.inputs[:1] * self.case.warm_up)
            return self.run(self.case, function, self.body.inputs)

    def run_plain(self, case, inputs=None, compiled=False):
        """Autocast never acts inside an op, so it is left out. So are compilers, unless they are asked for."""
        plain = ("autocast" in self.case.uses and self.pair.plain_under_autocast) or self.pair.plain
        left_out = ["autocast", *(name for name, use in USES.items() if use.compiles and not compiled)]
        case = replace(case, uses=tuple(step for step in case.uses if step not in left_out))
        with discarding("plain torch raises when compiled" if compiled else "plain torch raises"):
            observed = self.run(case, plain, inputs or self.body.inputs)
            if not all(tensor.isfinite().all() for tensor in observed.values()):
                raise Discard("plain torch gives inf or NaN")
        return observed

    def check_oracle(self):
        with contextlib.suppress(declop.DefinitionError), self.defined():
            expected = self.run_plain(self.case)
            self.check_what_the_op_adds()
            self.check_rounding(expected)
            if self.case.body not in FORMULAS:
                self.check_vmap_of_body()
                self.check_derivatives_of_body()
                self.check_precision_of_gradients(expected)
            self.check_agrees_with_itself(expected)
        return Outcome("compared")

    def check_what_the_op_adds(self):
        """An op asks more of torch than the plain code of this case does, and torch must be able to do that too."""
        case, steps = self.case, names(self.case.uses)
        has_rule = self.pair.op._declop.definition.has_written_derivative
        self.run_plain(replace(case, uses=()))  # Under torch.func, `quantile` does not check its arguments.
        if has_rule:  # As in a Function, unused results get zeros.
            self.run_plain(replace(case, results="all"))
        elif "dual" in steps and any(USES[name].for_backward for name in steps):
            self.run_plain(replace(case, results="all"))  # A checkpoint cannot recompute what tangents have saved.
        if self.kind.runs_once:
            self.check_result_needs_gradient()
        if case.warm_up:
            with discarding("plain torch raises while warming up"):
                self.run(self.warm_up, self.pair.plain, self.body.inputs[:1])
        # An op ties each result, and each written tensor, to all of its arguments, even to one that it does not use.
        # A rule that asks torch for the body's gradients asks for those of all.
        asks_torch = has_rule and (case.body not in FORMULAS or FORMULAS[case.body].vjp is None)
        ties_all = self.kind.writes or case.body == "unused_argument" or asks_torch
        if ties_all and modes(case):
            self.run_plain(replace(case, uses=tuple(steps)), compiled=compiles(case))
        is_empty = not all(map(torch.numel, self.body.inputs[0]))
        if is_empty and not {"grads_batched", "duals_batched"}.isdisjoint(steps):
            raise Discard("torch cannot batch the gradient of a write to an empty view")
        if self.kind.writes and "functionalize" in case.uses and "f" in modes(case):
            self.check_write_can_bring_a_tangent()
        if has_rule and modes(case).count("f") > 1:
            self.check_tangent_can_be_constant()
        if "functionalize" in case.uses and modes(case) and not self.kind.forward_only:
            self.check_rules_can_be_functionalized()

    def check_rounding(self, expected):
        case = self.case
        steps = 4 * torch.finfo(getattr(torch, case.dtype)).eps
        nudged = [[t * (1 + steps * w.real) for t, w in zip(pair, patterns(pair, 0))] for pair in self.body.inputs]
        if differ(self.run_plain(case, nudged), expected, self.tolerance / 4):
            raise Discard("rounding errors are as large as the tolerance")
        is_scalar = case.dtype in ("float32", "complex64") and any(x.dim() == 0 for x in self.body.inputs[0])
        if is_scalar and any(tensor.dtype is torch.float64 for tensor in expected.values()):
            raise Discard("torch gives a float32 scalar a float64 tangent")
        if case.dtype == "float32":
            self.check_single_precision(expected)

    def check_agrees_with_itself(self, expected):
        case = self.case
        essential = [step for step, name in zip(case.uses, names(case.uses)) if _changes_values(name)]
        bare = replace(case, uses=tuple(essential), view=case.view if self.kind.writes else "plain")
        if differ(self.run_plain(bare), expected, self.tolerance):
            raise Discard("plain torch disagrees with itself")
        if compiles(case) and differ(self.run_plain(case, compiled=True), expected, self.tolerance):
            raise Discard("plain torch disagrees with itself when compiled")

    def check_result_needs_gradient(self):
        """declop cannot tell a result that ignores its differentiated arguments from one that autograd has lost."""
        for index, name in enumerate("xy"):
            if self.case.body not in FORMULAS and any(step.endswith(f":{name}") for step in self.case.uses):
                inputs = [tensor.clone().requires_grad_(at == index) for at, tensor in enumerate(self.body.inputs[0])]
                if not any(result.requires_grad for result in tupled(self.body.fn(*inputs))):
                    raise Discard("the OpInfo ignores the differentiated argument")

    def check_single_precision(self, expected):
        """Terms that cancel lose the same digits however the inputs are nudged, but not in float64."""
        if "f" in modes(self.case):
            self.check_transpose_is_more_than_rounding()
        try:
            exact = self.run_plain(self.case, [[tensor.double() for tensor in pair] for pair in self.body.inputs])
        except Discard:  # the sample holds other float32 tensors
            return
        results = {label: tensor for label, tensor in expected.items() if "result" in label}
        rounded = {label: exact[label].to(tensor.dtype) for label, tensor in results.items()}
        if not self.kind.random and differ(results, rounded, self.tolerance):
            raise Discard("rounding errors are as large as the tolerance")

    def check_transpose_is_more_than_rounding(self):
        """Otherwise declop may refuse to transpose the gradient, as for a `layer_norm` of one element."""
        function, primals = (lambda x, y: tupled(self.body.floating(x, y))), self.body.inputs[0]
        with discarding("torch lacks a derivative of the body"):
            results, pull_back = func.vjp(function, *primals)
            grads, tangents = patterns(results, 0), patterns(primals, 7)
            pairs = zip(pull_back(grads), tangents), zip(transposed_vjp(function, primals, tangents), grads)
            first, second = (torch.cat([(a.conj() * b).real.flatten() for a, b in each]) for each in pairs)
        if (first.sum() - second.sum()).abs() > 1e-3 * first.abs().sum():
            raise Discard("torch's gradient of the body is all rounding error")

    def check_rules_can_be_functionalized(self):
        """The written rules take derivatives of the body, and torch cannot functionalize some of those."""

        def with_derivatives(x, y):
            zero = 0 * sum(each.real.sum() for each in transposed_vjp(self.body.floating, (x, y), (x, y)))
            return self.body.pack([t + zero if differentiable([t]) else t for t in tupled(self.body.fn(x, y))])

        with discarding("torch cannot functionalize a derivative of the body"):
            innermost = with_arguments(self.case, with_derivatives, False)
            nest(self.case.uses, innermost, "same")(*(tensor.clone() for tensor in self.body.inputs[0]))

    def check_tangent_can_be_constant(self):
        """As in a Function, a result that ignores the dual arguments gets zeros for its tangent.

        Inside another jvp, torch fails an assertion if a complex tensor of one element has such a constant tangent.
        """
        x = self.body.inputs[0][0]
        with discarding("torch cannot take a nested jvp with a constant tangent"):
            func.jvp(lambda z: func.jvp(lambda z: (z * 3).real, (z,), (torch.zeros_like(x),)), (x,), (x,))

    def check_write_can_bring_a_tangent(self):
        """torch gives a view its first tangent with `as_strided`, which it cannot both functionalize and batch."""

        def tied(x, y):
            return self.pair.call(self.pair.plain, x.add_(0 * y.sum().real), y)

        with discarding("torch cannot functionalize a write that brings a tangent"):
            program = nest(self.case.uses, with_arguments(self.case, tied, True), "same")
            program(*(tensor.clone() for tensor in self.body.inputs[0]))

    def check_vmap_of_body(self):
        """For some bodies, such as `index_fill` with only its value batched, torch's `vmap` is not a loop."""
        steps = [step for step, name in zip(self.case.uses, names(self.case.uses)) if _changes_values(name)]
        case, inputs = replace(self.case, uses=tuple(steps)), self.body.inputs
        if any(step.startswith("vmap") for step in steps) and not self.kind.random:
            with discarding("plain torch raises"):
                batched, looped = (self.run(case, self.pair.plain, inputs, with_loops) for with_loops in (False, True))
            if differ(batched, looped, self.tolerance):
                raise Discard("torch's vmap differs from a loop")

    def check_derivatives_of_body(self):
        """declop may get one mode from the other. At a kink, or off the domain of `cholesky`, torch's modes differ."""
        function, (make_base, take_view) = self.body.floating, VIEWS[self.case.view]
        viewed = [take_view(make_base(tensor)) for tensor in self.body.inputs[0]]
        with discarding("torch.func lacks a derivative of the body for these strides"):
            results, pull_back = func.vjp(function, *viewed)
            pull_back(results)
        if "f" in modes(self.case):  # The backward of `eig`, say, cannot be transposed, since it checks its gradient.
            with discarding("torch's backward of the body refuses some gradients"):
                pull_back(patterns(results, 0))
        if modes(self.case):
            self.check_gradients_add_up()
        if len(modes(self.case)) > 1 and "f" in modes(self.case):
            self.check_nested_derivatives()
        definition = self.pair.op._declop.definition
        if len(modes(self.case)) > 1 and definition.jvp and not definition.backward:
            self.check_gradient_from_jvp()
        if modes(self.case) and any(name.startswith("vmap") for name in names(self.case.uses)):
            self.check_batched_gradients()
        for _ in modes(self.case):
            for x, y in self.body.inputs:
                primals = x.clone(), (x if self.case.sharing in ("same", "aliased") else y).clone()
                with discarding("torch lacks a derivative of the body"):
                    forward = func.jvp(function, primals, patterns(primals, 0))[1]
                    reverse = transposed_vjp(function, primals, patterns(primals, 0))
                if differ(dict(enumerate(tupled(reverse))), dict(enumerate(tupled(forward))), self.tolerance):
                    raise Discard("torch's forward and reverse derivatives of the body differ")
            function = grad(function, "error")

    def check_precision_of_gradients(self, expected):
        """Both faults depend on the order in which gradients are added, and a nudge of the inputs shows neither."""
        x, y = self.body.inputs[0]
        if len(modes(self.case)) > 1 and x.real.dtype != y.real.dtype:
            raise Discard("a gradient is rounded to float32, and differentiated in float64")
        size = max([1, *(tensor.abs().max().item() for tensor in differentiable(expected.values()) if tensor.numel())])
        with discarding("torch lacks a derivative of the body"):
            results, pull_back = func.vjp(lambda x, y: tupled(self.body.floating(x, y)), x, y)
            small, large = (pull_back(tuple(w * scale for w in patterns(results, 0))) for scale in (1, size))
        if differ({i: each / size for i, each in enumerate(large)}, dict(enumerate(small)), self.tolerance):
            raise Discard("torch's backward of the body loses digits for large gradients")  # as for `matrix_exp`

    def check_gradients_add_up(self):
        """torch drops the gradients of `native_group_norm`'s statistics unless its first result has one too."""

        def apart(x, y):
            return tuple(self.body.floating(x, y)[index] for index in range(sum(self.body.has_gradient)))

        with discarding("torch lacks a derivative of the body"):
            first, second = (grad(each, "error")(*self.body.inputs[0]) for each in (self.body.floating, apart))
        if differ(dict(enumerate(first)), dict(enumerate(second)), self.tolerance):
            raise Discard("torch's gradients of the body's results do not add up")

    def check_batched_gradients(self):
        """For some bodies, such as `select_scatter`, torch's gradient of `vmap` is not that of a loop."""

        def looped(x, y):
            samples = [tupled(self.body.floating(*sample)) for sample in zip(x, y)]
            return tuple(map(torch.stack, zip(*samples)))

        batches = [torch.stack([tensor, tensor]) for tensor in self.body.inputs[0]]
        batched = torch.vmap(lambda x, y: tupled(self.body.floating(x, y)))
        with discarding("torch cannot batch the body"):
            first, second = (dict(enumerate(grad(function, "error")(*batches))) for function in (batched, looped))
        if differ(first, second, self.tolerance):
            raise Discard("torch's gradient of vmap differs from that of a loop")
        if "f" in modes(self.case) and not self.kind.forward_only:
            with discarding("torch cannot batch the backward of the body"):  # as for a complex `svd`
                torch.vmap(lambda x, y: tupled(transposed_vjp(self.body.floating, (x, y), (x, y))))(*batches)

    def check_nested_derivatives(self):
        """A written rule takes a jvp by reverse mode. Inside another derivative, torch may get either way wrong."""

        def derivative(by_reverse_mode):
            function = self.body.floating
            for mode in modes(self.case):
                function = grad(function, "error") if mode == "r" else _tangents(function, by_reverse_mode)
                by_reverse_mode = by_reverse_mode and mode == "r"  # only the innermost jvp is the rule's
            return function

        for x, y in self.body.inputs:
            with discarding("torch lacks a nested derivative of the body"):
                first, second = (dict(enumerate(derivative(flag)(x.clone(), y.clone()))) for flag in (True, False))
            if differ(first, second, self.tolerance / 4):
                raise Discard("torch's nested derivatives of the body differ")

    def check_gradient_from_jvp(self):
        """An op with only a `jvp` transposes it. For `layer_norm`, torch differentiates that gradient wrongly."""
        function = self.body.floating

        def directly(*primals):
            results, pull_back = func.vjp(function, *primals)
            return pull_back(patterns(results, 0))

        def from_jvp(*primals):
            tangents, pull_back = func.vjp(lambda *given: transposed_vjp(function, primals, given), *primals)
            return pull_back(patterns(tangents, 0))

        with discarding("torch lacks a nested derivative of the body"):
            first, second = (dict(enumerate(grad(way, "error")(*self.body.inputs[0]))) for way in (from_jvp, directly))
        if differ(first, second, self.tolerance / 4):
            raise Discard("torch's nested derivatives of the body differ")


def _tangents(function, by_reverse_mode):
    def tangents(*primals):
        if by_reverse_mode:
            return transposed_vjp(function, primals, patterns(primals, 0))
        return func.jvp(function, primals, patterns(primals, 0))[1]

    return tangents


def _changes_values(name):
    return USES[name].selective or name == "twice"


def differ(got, expected, tolerance):
    """None, or a reason and the details."""
    if got.keys() != expected.keys():
        return "wrong number of results", f"got {list(got)}, expected {list(expected)}"
    for label, want in expected.items():
        have = got[label]
        if (have.shape, have.dtype, have.device) != (want.shape, want.dtype, want.device):
            return "wrong shape, dtype or device", f"{label}: got {have!r}, expected {want!r}"
        if want.numel():
            # Some of torch's samples hold a float32 tensor beside float64 ones.
            allowed = max(tolerance, TOLERANCES["float32"] / 4) if want.dtype is torch.float32 else tolerance
            have, want = (t.cpu().to(torch.complex128) for t in (have, want))
            if not (have - want).abs().max() <= allowed * want.abs().max().clamp(min=1):
                return "wrong value", f"{label}: got\n{got[label]}\nexpected\n{expected[label]}"
    return None


def is_from_compiler(error):
    return type(error).__module__.startswith(("torch._dynamo", "torch._inductor"))


def is_refusal(error):
    """A DeclopError about a use, or an error of Dynamo's that quotes one."""
    quoted = is_from_compiler(error) and re.search("MissingRuleError|ContractError", str(error))
    return isinstance(error, declop.MissingRuleError | declop.ContractError) or bool(quoted)


def generalize(message):
    """The start of a message, without the names and numbers that differ from case to case."""
    line = next(iter(message.strip().splitlines()), "")
    return re.sub(r"\w+ \(\S+, \S+\.py:\d+\)|\S*case_[0-9a-f]{32}\S*|\b[A-Z]\w+(?=\.[a-z])|0x[0-9a-f]+|\d+", "_", line)[
        :110
    ]


def describe(error):
    while is_from_compiler(error) and (inner := error.__cause__ or error.__context__):
        error = inner
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if LIBRARY in Path(frame.filename).parents]
    place = f" (in {Path(frames[-1].filename).name}, {frames[-1].name})" if frames else ""
    return f"{type(error).__name__}: {generalize(str(error))}{place}"
