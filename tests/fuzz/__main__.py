"""Compare generated ops with plain PyTorch. The exit status is 1 if any case fails."""

import argparse
import itertools
import random
import sys

# These are slow to import, and a forked worker inherits them.
import torch._decomp.decompositions_for_jvp
import torch._dynamo
import torch._inductor.config

from .generate import FEATURES, features, generate
from .search import Search
from .workers import outcome_of, run_jobs


def words(text):
    return set(text.split(","))


def parse():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    add = parser.add_argument
    add("--compiled", action="store_true", help="put torch.compile or torch.export among the uses of each case")
    add("--device", default="cpu")
    add("--minutes", type=float, default=30, help="stop after this long (default: 30)")
    add("--cases", type=int, help="stop after this many cases")
    add("--seed", type=int, help="the seed of the first case; the others count up from it (default: a random one)")
    add("--jobs", type=int, default=1, help="how many cases run at once (default: 1)")
    add("--only", type=words, default=set(), metavar="A,B", help="run the cases that have one of these kinds, uses...")
    add("--skip", type=words, default=set(), metavar="A,B", help="leave out the cases that have one of these")
    add("--timeout", type=int, default=300, help="seconds after which a case counts as a hang (default: 300)")
    add("--case", type=int, metavar="SEED", help="run this case alone, and print the details")
    add("changes", nargs="*", metavar="FIELD=VALUE", help="with --case, change a field: kind=kernel uses=jvp,vmap:x")
    options = parser.parse_args()
    if options.changes and options.case is None:
        parser.error("FIELD=VALUE needs --case")
    if unknown := (options.only | options.skip) - FEATURES:
        parser.error(f"no case has {', '.join(sorted(unknown))}")
    return options


def run_one(options):
    case, outcomes = generate(options.case, options.compiled, options.device).changed(options.changes), []

    def job():
        outcomes.append((yield from outcome_of(case)))

    print(case, flush=True)
    run_jobs([job()], options.timeout, verbose=True)
    (outcome,) = outcomes
    print(outcome.detail, f"{outcome.status} {outcome.reason}", sep="\n")
    return outcome.status == "failed"


def run_many(options):
    first = random.SystemRandom().randrange(10**9) if options.seed is None else options.seed
    print(f"torch {torch.__version__} on {options.device}, from seed {first}", flush=True)

    def is_wanted(seed):
        has = set().union(*features(generate(seed, options.compiled, options.device)).values())
        return not has & options.skip and (has & options.only or not options.only)

    seeds = itertools.islice(filter(is_wanted, itertools.count(first)), options.cases)
    search = Search(seeds, options.compiled, options.device, options.minutes * 60)
    try:
        run_jobs([search.job() for _ in range(options.jobs)], options.timeout)
    finally:
        print(search.report())
    return search.totals["failed"] > 0


if __name__ == "__main__":
    options = parse()
    sys.exit(run_many(options) if options.case is None else run_one(options))
