"""Turns a seed into a case, and a case into simpler ones."""

import itertools
import random
from dataclasses import replace

import torch

from . import opinfo
from .arguments import ENTRIES, PATHS, RESULTS, SHARINGS, VIEWS
from .bodies import FORMULAS
from .case import Case
from .kinds import KINDS
from .uses import USES, names

DTYPES = {"float64": 4, "complex128": 4, "float32": 1, "complex64": 0.5}
SELECTIONS = ("", "", "", "", ":x", ":x", ":y", ":y", ":neither")
CALL_AUTOGRAD_GRAD = ("create_graph", "constant_grad", "grads_batched", "grads_under_vmap")
WARM_UPS = (0, 0, 0, 1, 12)
FEATURES = {"OpInfo", *KINDS, *USES, *FORMULAS, *DTYPES, *VIEWS, *SHARINGS, *RESULTS, *ENTRIES, *PATHS}


def generate(seed, compiled=False, device="cpu"):
    """The kind is drawn once and the rest until it makes sense, so that every kind is equally likely."""
    rng = random.Random(f"{seed} {compiled}")
    kind = rng.choice(list(KINDS))
    bodies = list(FORMULAS if rng.random() < 0.6 or not opinfo.OPINFOS else opinfo.OPINFOS)

    def often_first(choices):
        choices = list(choices)
        return choices[0] if rng.random() < 0.4 else rng.choice(choices)

    while True:
        uses = _draw_uses(rng, compiled)
        case = Case(
            seed=seed,
            device=device,
            kind=kind,
            uses=uses,
            body=rng.choice(bodies),
            dtype="float32" if "autocast" in uses else rng.choices(list(DTYPES), DTYPES.values())[0],
            view=often_first(VIEWS),
            sharing=often_first(SHARINGS),
            results=often_first(RESULTS),
            entry=often_first(ENTRIES),
            path="direct" if compiled else often_first(PATHS),
            warm_up=rng.choice(WARM_UPS),
        )
        if makes_sense(case):
            return case


def features(case):
    """What a case has, by field. The report counts these, and `--only` and `--skip` select by them."""
    others = {field: {getattr(case, field)} for field in ("dtype", "view", "sharing", "results", "entry", "path")}
    body = case.body if case.body in FORMULAS else "OpInfo"
    return {"kind": {case.kind}, "use": set(names(case.uses)), "body": {body}, **others}


def _draw_uses(rng, compiled):
    def draw(count, allowed):
        pool = [name for name, use in USES.items() if allowed(use)]
        drawn = rng.choices(pool, [USES[name].weight for name in pool], k=count)
        return tuple(name + rng.choice(SELECTIONS) if USES[name].selective else name for name in drawn)

    if not compiled:
        return draw(rng.choice([2, 3, 3]), lambda use: not use.compiles)
    outer = draw(rng.choice([0, 1, 1, 1]), lambda use: use.around_compiled)
    return outer + draw(1, lambda use: use.compiles) + draw(rng.choice([0, 1, 1, 2]), lambda use: use.traceable)


def makes_sense(case):
    """False where plain torch is known to fail, where a part would do nothing, or where the two sides should differ."""
    kind, dtype = KINDS[case.kind], getattr(torch, case.dtype)
    if case.body in FORMULAS:
        formula = FORMULAS[case.body]
        if (formula.real_only and dtype.is_complex) or (formula.forward_only and not kind.forward_only):
            return False
        if formula.y_is_row and case.sharing != "distinct":
            return False
    elif not opinfo.supports(case.body, dtype, case.device):
        return False
    if case.view == ("negative" if dtype.is_complex else "conjugate"):
        return False
    if case.entry == "torch.ops" and kind.class_only:
        return False
    steps = names(case.uses)
    if any(name.startswith("vmap") for name in steps):
        if case.view == "negative":
            return False  # torch cannot take a negative view of a batched tensor
        if case.body == "branches_on_data" and kind.residuals:
            return False  # residuals are batched even where x is not, so `backward` cannot branch on them
    if case.body == "branches_on_data" and any(USES[name].compiles for name in steps):
        return False
    if case.body == "inner_grad" and any(USES[name].hooks for name in steps):
        return False
    if not all(_fits(kind, steps[:i], name, steps[i + 1 :]) for i, name in enumerate(steps)):
        return False
    return all(_can_nest(case, outer, inner) for outer, inner in itertools.combinations(steps, 2))


def _fits(kind, outside, name, inside):
    passes = sum((USES[outer].mode == "r") + (outer == "retain_graph") for outer in outside)
    if name.startswith("export"):
        return kind.exports
    if name == "checkpoint_selective":
        return passes == 1 and not any(
            USES[inner].mode == "r" for inner in inside
        )  # torch hands out what it saved only once
    if name == "autocast":
        # It acts on the backward pass of plain code, and the expected values are computed without it. What a rule
        # computes is plain code to the next derivative, and so is a `forward` that `vmap` has batched.
        modes = "".join(USES[inner].mode for inner in reversed(inside))
        first = next((inner for inner in reversed(inside) if USES[inner].mode or inner.startswith("vmap")), "")
        return "r" not in (modes if kind.runs_once or first.startswith("vmap") else modes[1:])
    return passes > 0 or not USES[name].for_backward


def _can_nest(case, outer_name, inner_name):
    kind, outer, inner = KINDS[case.kind], USES[outer_name], USES[inner_name]
    return not (
        (inner.cuts_graph and (outer.mode or outer.transform))
        or (inner.for_backward and outer.transform)
        # `torch.autograd` cannot take a batched tensor.
        or (inner.mode and not inner.transform and outer_name.startswith("vmap"))
        or (inner_name == "checkpoint_reentrant" and outer_name in CALL_AUTOGRAD_GRAD)
        or (inner_name.startswith("checkpoint") and outer_name == "backward_in_inference_mode")
        or ("dual" in (outer_name, inner_name) and outer.mode == inner.mode)
        or (outer_name == "inference_mode" and inner.mode)
        or (outer.hooks and inner.transform and inner.mode == "r")  # `func.vjp` raises under saved-tensor hooks
        or (outer_name.startswith("export") and (inner.mode or inner.for_backward))  # torch cannot export these
        # docs/higher-order.md: inside a compiled transform, such an op breaks the graph.
        or (outer.compiles and inner.transform and kind.higher_order and not kind.runs_once)
    )


def simpler(case):
    """Cases that are one step simpler, the biggest steps first."""
    uses, simplest = case.uses, Case()
    candidates = [replace(case, uses=uses[:i] + uses[i + 1 :]) for i in range(len(uses))]
    for field in ("body", "kind", "view", "sharing", "results", "entry", "path", "warm_up", "dtype"):
        candidates.append(replace(case, **{field: getattr(simplest, field)}))
    if case.dtype == "complex64":
        candidates.append(replace(case, dtype="complex128"))
    for i, name in enumerate(names(uses)):
        candidates.append(replace(case, uses=(*uses[:i], plainest_like(name), *uses[i + 1 :])))
    return [candidate for candidate in candidates if candidate != case and makes_sense(candidate)]


def plainest_like(name):
    use = USES[name]
    if use.compiles:
        return "aot_eager"
    if use.mode == "r":
        return "grad" if use.transform else "backward" if use.cuts_graph else name
    return "jvp" if use.mode == "f" else name.removesuffix("_last")
