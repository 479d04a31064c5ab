"""What several checks ask about gradients."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from ..._compare.named import Point, Run, after_call
from ..._read.definition import Rule
from .._derivatives import Chooser, differentiated, incoming_name, pullback, weights_for
from .._errors import lacks_rule
from .._trial import Trial, Way


class Route(NamedTuple):
    """A kernel, and the rule that gives the gradients of its calls."""

    way: Way
    rule: Rule | None

    @property
    def name(self) -> str:
        return self.rule.name if self.rule else "forward"


def route_of(trial: Trial, way: Way) -> Route:
    definition = trial.definition
    sets_kernels_aside = way.name == "forward" and way != trial.ways[0]
    kernel = None if sets_kernels_aside else definition.backward_kernels.get(trial.backend)
    return Route(way, kernel or definition.backward)


def routes(trial: Trial, ways: list[Way]) -> list[Route]:
    """Each pairing that can give other gradients. A derived rule reads nothing that a kernel made."""
    found = [route_of(trial, way) for way in ways]
    return [route for route in found if route.rule] + [route for route in found if route.rule is None][:1]


def other_rule(trial: Trial, route: Route) -> Route | None:
    """`backward`, where the route has a backward kernel in its place and `forward` is the only kernel."""
    definition = trial.definition
    if route.way.name == "forward" and definition.backward and route.rule is not definition.backward:
        return Route(route.way, definition.backward)
    return None


def caller(trial: Trial, route: Route) -> Run:
    if route == route_of(trial, route.way):
        return trial.caller(route.way)

    def call(point: Point) -> dict[str, object]:
        trial.seed()
        return trial.call(point, "forward")

    return call


def with_other_rules(trial: Trial, ways: list[Way]) -> Iterator[Route]:
    for route in routes(trial, ways):
        yield from filter(None, (route, other_rule(trial, route)))


class Gradient(NamedTuple):
    """As much of the op's gradient as it has a rule for."""

    call: Run
    names: list[str]
    chosen: Chooser
    left_out: dict[str, str]
    """What has no rule, and why."""

    @property
    def run(self) -> Run:
        return pullback(self.call, self.names, self.chosen)


def gradient_of(trial: Trial, route: Route) -> Gradient:
    """Raises what the op raises, if no part of the gradient can be had."""
    call, written = caller(trial, route), {after_call(name) for name in trial.mutable}

    def every(name: str) -> bool:
        return name in trial.with_gradients

    def results(name: str) -> bool:
        return every(name) and name not in written

    def works(names: list[str], chosen: Chooser) -> bool:
        with contextlib.suppress(Exception):
            pullback(call, names, chosen, strict=True)(trial.fresh(trial.point, together=False))
            return True
        return False

    gradient = Gradient(call, trial.differentiable, every, {})
    try:
        trial.guarded(gradient.run, trial.point, together=False)
    except Exception as error:
        reason = lacks_rule(error)
        if reason and written and works(gradient.names, results):
            return Gradient(call, gradient.names, results, {"the written arguments": reason})
        names = [name for name in gradient.names if reason and works([name], every)]
        if not (reason and names and works(names, every)):
            raise
        return Gradient(call, names, every, {name: reason for name in gradient.names if name not in names})
    return gradient


def incoming(trial: Trial, gradient: Gradient, point: Point) -> Point:
    """The gradients that flow into the outputs, as further inputs."""
    outputs = differentiated(gradient.call(trial.fresh(point, together=False)), gradient.chosen)
    return {incoming_name(name): weights_for(name, value) for name, value in outputs.items()}


def written_gradients(trial: Trial, ways: list[Way]) -> Iterator[tuple[Route, Gradient]]:
    """Those that run. Why the others do not is for the check `backward` to say."""
    for route in with_other_rules(trial, ways) if trial.differentiable else ():
        if route.rule is not None:
            try:
                gradient = gradient_of(trial, route)
            except Exception:
                continue
            yield route, gradient


def runnable(trial: Trial) -> Iterator[Way]:
    """Why the others raise is for the check `kernels` to say."""
    for way in trial.ways:
        try:
            trial.runner(way)(trial.point)
        except Exception:
            continue
        yield way
