"""Goes through seeds, shrinks what fails, groups failures by their likely cause, and counts everything."""

import time
from collections import Counter, defaultdict
from dataclasses import dataclass

from .case import STATUSES, Case, Outcome
from .generate import features, generate, plainest_like, simpler
from .uses import names
from .workers import outcome_of


@dataclass
class Group:
    """The smallest known case of a failure, and how many cases it seems to explain."""

    case: Case
    outcome: Outcome
    count: int = 1

    def explains(self, case, outcome):
        """An error message tells causes apart. A wrong value or a crash does not, so there the ingredients must."""
        has_message = ": " in outcome.reason
        return outcome.reason == self.outcome.reason and (has_message or _ingredients(self.case) <= _ingredients(case))


def _ingredients(case):
    settings = {setting for setting in case.differences(Case(case.seed, case.device)) if not setting.startswith("uses")}
    steps = names(case.uses)
    return settings | set(Counter(map(plainest_like, steps)).items())


class Search:
    def __init__(self, seeds, compiled, device, seconds):
        self.seeds, self.compiled, self.device = iter(seeds), compiled, device
        self.deadline = time.monotonic() + seconds
        self.groups, self.totals, self.discards = [], Counter(), Counter()
        self.counts = defaultdict(lambda: defaultdict(Counter))  # by field, then value, then status

    def job(self):
        """A job for `run_jobs`. Several share the seeds."""
        while time.monotonic() < self.deadline and (seed := next(self.seeds, None)) is not None:
            case = generate(seed, self.compiled, self.device)
            outcome = yield from outcome_of(case)
            self.count(case, outcome)
            if outcome.status == "failed" and not self.join_group(case, outcome):
                case, outcome = yield from self.shrink(case, outcome)
                if not self.join_group(case, outcome):
                    self.groups.append(Group(case, outcome))
                    print(f"FAILED {outcome.reason}\n  {case}\n  {self.command(case)}", flush=True)

    def join_group(self, case, outcome):
        group = next((group for group in self.groups if group.explains(case, outcome)), None)
        if group:
            group.count += 1
        return group is not None

    def shrink(self, case, outcome):
        candidates = simpler(case)
        while candidates and time.monotonic() < self.deadline:
            candidate = candidates.pop(0)
            result = yield from outcome_of(candidate)
            if (result.status, result.reason) == ("failed", outcome.reason):
                case, outcome, candidates = candidate, result, simpler(candidate)
        return case, outcome

    def command(self, case):
        words = ["python -m tests.fuzz", f"--case {case.seed}"]
        if self.compiled:
            words.append("--compiled")
        if self.device != "cpu":
            words.append(f"--device {self.device}")
        return " ".join(words + case.differences(generate(case.seed, self.compiled, self.device)))

    def count(self, case, outcome):
        self.totals[outcome.status] += 1
        if outcome.status == "discarded":
            self.discards[outcome.reason] += 1
        for field, values in features(case).items():
            for value in values:
                self.counts[field][value][outcome.status] += 1

    def report(self):
        def row(label, cells):
            return f"{label:24}" + "".join(f"{cell:>11}" for cell in cells)

        lines = []
        for field, table in self.counts.items():
            lines += ["", row(field.upper(), STATUSES)]
            lines += [row(value, (table[value][status] for status in STATUSES)) for value in sorted(table)]
        lines += ["", "DISCARDED", *(f"{count:6}  {reason}" for reason, count in self.discards.most_common())]
        if self.groups:
            lines += ["", "FAILED"]
        for group in sorted(self.groups, key=lambda group: -group.count):
            lines += [
                f"{group.count:6}  {group.outcome.reason}",
                f"{'':8}{group.case}",
                f"{'':8}{self.command(group.case)}",
            ]
        return "\n".join([*lines, "", ", ".join(f"{self.totals[status]} {status}" for status in STATUSES)])
