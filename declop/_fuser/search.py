"""Looking for one op at each node of one graph. The package's docstring has the steps."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import attrs
import torch
from torch.fx import Node

from .._dispatch import escape_detection
from .._lower.signature import Flat, fill, map_slots, tensors_in
from .._torch import compilers, fx_graphs
from .._torch.fx_graphs import value_of
from . import constants, patterns, terms, trial_run
from .graph import ModelGraph, place_of
from .matching import Match, Strictness, TermMatcher
from .modes import autocasting
from .patterns import Pattern, SoughtOp
from .region import Region, node_of
from .terms import Term

_MOST_PROPOSALS, _MOST_BINDINGS, _MOST_DIFFERENCES = 8, 16, 3
_FEWEST_STEPS = 3
"""With one op changed, a shorter pattern would be near to almost anything."""


class Attempt(NamedTuple):
    """What happened at one place."""

    place: str
    call: str | None = None
    """The instance that is now called there, if any."""
    difference: str = ""


class _Miss(NamedTuple):
    distance: float
    """Of several explanations for one place, that with the least is reported."""
    difference: str


class _Candidate(NamedTuple):
    """A call that the code at some node may be."""

    pattern: Pattern
    flat: Flat
    inputs: Sequence[Term]


class Search:
    def __init__(self, graph: ModelGraph, target: SoughtOp, casts: bool, trials: dict[object, str | None]) -> None:
        """`trials` keeps the verdict of each trial run, from one graph to the next."""
        self.graph, self.target, self.operator, self.casts, self.trials = graph, target, target.operator, casts, trials
        self._traces: dict[object, Pattern | _Miss] = {}
        self._fused: list[Attempt] = []
        self._misses: dict[Node, tuple[_Miss, str]] = {}

    def run(self) -> None:
        """It starts from the end, so that a call takes in the casts that follow its last step."""
        graph = self.graph
        for node, term in reversed(list(graph.terms.items())):
            owner = term.core.owner
            if owner is None or node in graph.erased or node not in graph.terms:
                continue
            place = place_of(owner)
            found = self._fuse_at(term)
            if isinstance(found, str):
                self._fused.append(Attempt(place, found))
            elif found is not None:
                self._misses[owner] = min((found, place), self._misses.get(owner, (found, place)))

    def attempts(self) -> list[Attempt]:
        """A near miss is left out if something has been fused there since."""
        misses = (found for node, found in self._misses.items() if node not in self.graph.erased)
        return [*self._fused[::-1], *[Attempt(place, None, miss.difference) for miss, place in misses][::-1]]

    def _fuse_at(self, root: Term) -> str | _Miss | None:
        outlines = [each for each in self.target.outlines if each.results[each.main].core.op == root.core.op]
        proposals = [(outline, match) for outline in outlines for match in self._proposals(outline, root, 0)]
        if not proposals:
            near = (self._proposals(outline, root, 1) for outline in outlines if outline.steps >= _FEWEST_STEPS)
            return next((_Miss(10, match.differences[0]) for match in itertools.chain(*near)), None)
        misses: list[_Miss] = []
        pending: Iterable[_Candidate | _Miss] = self._candidates(root, proposals)
        for strictness in [Strictness.EXACT, Strictness.ANY_PRECISION] if self.casts else [Strictness.EXACT]:
            unmatched = []
            for candidate in pending:
                found = candidate if isinstance(candidate, _Miss) else self._fuse(root, candidate, strictness)
                if isinstance(found, str):
                    return found
                if found is not None:
                    misses.append(found)
                elif isinstance(candidate, _Candidate):
                    unmatched.append(candidate)
            pending = unmatched
        if not any(miss.distance == 0 for miss in misses):
            misses += [self._explain(root, candidate) for candidate in unmatched]
        return min(misses, key=lambda miss: miss.distance, default=None)

    def _matcher(self, pattern: Pattern, strictness: Strictness, allowed: int = 0) -> TermMatcher:
        names = dict(zip(pattern.variables, patterns.tensor_names(self.operator, pattern.flat)))
        return TermMatcher(strictness, pattern.method.name, names, allowed)

    def _proposals(self, outline: Pattern, root: Term, allowed: int) -> Iterator[Match]:
        matcher = self._matcher(outline, Strictness.OUTLINE, allowed)
        matches = matcher.match(outline.results[outline.main], root, Match({}))
        if allowed:
            yield from (match for match in matches if match.differences)
            return
        seen = set()
        for match in itertools.chain.from_iterable(self._with_other_results(outline, root, each) for each in matches):
            key = tuple(match.inputs[variable][-1] for variable in outline.variables), repr(match.constants)
            if key not in seen:
                seen.add(key)
                yield match
            if len(seen) == _MOST_PROPOSALS:
                return

    def _with_other_results(self, outline: Pattern, root: Term, match: Match, start: int = 0) -> Iterator[Match]:
        """Results beside the main one may show further arguments and fields. The code need not compute them all."""
        if start == len(outline.results):
            if all(variable in match.inputs for variable in outline.variables):
                yield match
            return
        result, taken = outline.results[start], {theirs for _, theirs in match.done}
        is_done = any(ours is result.core for ours, _ in match.done)
        others = (term for term in self._near(root, result) if term.core not in taken) if not is_done else iter(())
        found = (self._matcher(outline, Strictness.OUTLINE).match(result, term, match) for term in others)
        for each in [*itertools.islice(itertools.chain.from_iterable(found), 2), match]:
            yield from self._with_other_results(outline, root, each, start + 1)

    def _near(self, root: Term, like: Term) -> list[Term]:
        """The graph's values that end in the same op as `like`, the nearest to the root first."""
        graph, here = self.graph, self.graph.positions[node_of(root)]
        found = [term for node, term in graph.terms.items() if term.core.op == like.core.op != terms.LEAF
                 and node not in graph.erased]  # fmt: skip
        return sorted(found, key=lambda term: abs(graph.positions[node_of(term)] - here))

    def _candidates(self, root: Term, proposals: list[tuple[Pattern, Match]]) -> Iterator[_Candidate | _Miss]:
        seen = set()
        for outline, match in proposals:
            choices = [_bindings(match.inputs[variable]) for variable in outline.variables]
            for flat in constants.calls(self.target, outline.flat, match.constants, self.graph.numbers):
                for inputs in itertools.islice(itertools.product(*choices), _MOST_BINDINGS):
                    call = fill(flat, [value_of(node_of(term)) for term in inputs])
                    key = self._key(root, outline, call)
                    if (key, inputs) in seen:
                        continue
                    seen.add((key, inputs))
                    if key not in self._traces:
                        self._traces[key] = self._trace(root, outline, call)
                    traced = self._traces[key]
                    yield _Candidate(traced, call, inputs) if isinstance(traced, Pattern) else traced

    def _key(self, root: Term, pattern: Pattern, flat: Flat) -> object:
        """All that a method can know of a call."""
        tensors = list(map(id, tensors_in(flat)))
        described = repr(map_slots(compilers.describe_value, flat))
        return pattern.method, described, tuple(map(tensors.index, tensors)), self.graph.modes[node_of(root)].autocast

    def _trace(self, root: Term, outline: Pattern, flat: Flat) -> Pattern | _Miss:
        node = node_of(root)
        try:
            attrs.validate(self.operator.instance(flat))
        except Exception as error:
            return _Miss(0.8, f"the op refuses the code's constants as its fields: {_summary(error)}")
        try:
            with autocasting(self.graph.modes[node].autocast):
                fake_mode = fx_graphs.fake_mode_of(value_of(node))
                return patterns.trace(self.operator, outline.method, flat, fake_mode, not self.graph.is_exported)
        except Exception as error:
            return _Miss(6, f"{outline.method.name} cannot be traced on these arguments: {_summary(error)}")

    def _match(
        self, candidate: _Candidate, index: int, term: Term, strictness: Strictness, allowed: int = 0
    ) -> Match | None:
        pattern, inputs = candidate.pattern, dict[Term, list[Term]]()
        for variable, given in zip(pattern.variables, candidate.inputs):
            if inputs.setdefault(variable, [given]) != [given]:
                return None
        matcher = self._matcher(pattern, strictness, allowed)
        return next(matcher.match(pattern.results[index], term, Match(inputs)), None)

    def _fuse(self, root: Term, candidate: _Candidate, strictness: Strictness) -> str | _Miss | None:
        """The instance that is now called. None if the code computes something else."""
        pattern, flat, inputs = candidate
        if self._match(candidate, pattern.main, root, strictness) is None:
            return None
        results = {pattern.main: root}
        for index, result in enumerate(pattern.results):
            others = (term for term in self._near(root, result) if term.dtype == result.dtype and term not in inputs)
            others = (term for term in others if all(term.core is not taken.core for taken in results.values()))
            matching = (term for term in others if self._match(candidate, index, term, strictness))
            if index != pattern.main and (first := next(matching, None)):
                # Of a value and its copies and casts, the innermost that matches has all the users of the others.
                inner = (term for term in first.chain()[::-1] if term.node and term.dtype == result.dtype)
                results[index] = next(term for term in inner if self._match(candidate, index, term, strictness))
        region = Region(self.graph, self.operator, flat, inputs, results)
        if obstacle := region.obstacle():
            return _Miss(0, obstacle)
        try:
            returns = self._call_on_fakes(region)
        except Exception as error:
            return _Miss(0.5, f"the op cannot be traced on these arguments: {_summary(error)}")
        if difference := region.difference_in_form(returns):
            return _Miss(0.6, difference)
        if difference := self._trial_run(root, pattern, region):
            return _Miss(0, difference)
        region.replace(returns)
        return repr(self.operator.instance(flat))

    def _call_on_fakes(self, region: Region) -> Flat:
        """As Dynamo would call it. That also tells declop's compile caches and guards of the call."""
        node = region.result_nodes[0]
        fake_mode = fx_graphs.fake_mode_of(value_of(node))
        guards = fx_graphs.ignoring_guards(fake_mode) if self.graph.is_exported else contextlib.nullcontext()
        grad, autocast = region.modes
        with fx_graphs.faking(fake_mode), guards, autocasting(autocast), torch.set_grad_enabled(grad):
            return self.operator.call(region.flat)

    def _trial_run(self, root: Term, pattern: Pattern, region: Region) -> str | None:
        operator, flat, tracked = self.operator, region.flat, region.tracked
        key = self._key(root, pattern, flat), tuple(tracked)
        if key not in self.trials:
            self.trials[key] = trial_run.disagreement(operator, pattern, flat, region.modes.autocast, tracked)
        return self.trials[key]

    def _explain(self, root: Term, candidate: _Candidate) -> _Miss:
        pattern = candidate.pattern
        is_precision = self._match(candidate, pattern.main, root, Strictness.ANY_PRECISION) is not None
        for allowed in range(1, _MOST_DIFFERENCES + 1):
            strictness = Strictness.EXACT if is_precision else Strictness.ANY_PRECISION
            if (match := self._match(candidate, pattern.main, root, strictness, allowed)) and match.differences:
                hint = " (casts=True would accept that)" if is_precision else ""
                return _Miss(0.9 + allowed / 100 if is_precision else allowed, "; ".join(match.differences) + hint)
        if is_precision:
            return _Miss(0.99, "the code computes in other precisions (casts=True would accept that)")
        return _Miss(9, f"on these arguments {pattern.method.name} computes something else")


def _bindings(chain: Sequence[Term]) -> list[Term]:
    """Which of a value and its casts, copies and reshapes to pass to the op, in the order of preference.

    The innermost spares the most work. But one from before a reshape seldom fits, so those come last.
    """
    distinct = list({id(value_of(term.node)): term for term in chain if term.node is not None}.values())
    outer = list(itertools.takewhile(lambda term: terms.same_sizes(term.shape, distinct[0].shape), distinct))
    return [*outer[::-1], *distinct[len(outer) :]]


def _summary(error: Exception) -> str:
    """The errors of attrs' validators have further arguments after their message."""
    has_message = error.args and isinstance(error.args[0], str)
    return escape_detection.summary(Exception(error.args[0]) if has_message else error)
