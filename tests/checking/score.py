"""The score of `check` and of `torch.library.opcheck` on the zoo: `python -m tests.checking.score`.

With `--blind`, the score of `check` on the kernels of blind.py.
"""

import sys
import warnings
from collections import Counter

import torch

from declop._lower.signature import map_slots
from declop.testing import CHECKS, CheckError, check
from declop.testing._checking import Examination

from . import blind
from .zoo import ZOO


def caught_by_check(op):
    try:
        check(op, device="cpu")
    except CheckError as error:
        return error.failed == ZOO[op]
    return False


def caught_by_opcheck(op):
    """Any failure counts, on the same samples, with and without gradients."""
    for trial in Examination(op, device="cpu").trials.values():
        for requires_grad in (False, True):

            def copy(tensor, requires_grad=requires_grad):
                return tensor.clone().requires_grad_(requires_grad and tensor.is_floating_point())

            flat = trial.flat_of(trial.inputs)
            flat = map_slots(copy, flat, [i for i in range(len(flat)) if i not in trial.signature.mutable])
            flat = map_slots(torch.clone, flat, trial.signature.mutable)
            args, kwargs = trial.signature.unbind(flat)
            outcome = torch.library.opcheck(trial.operator.overload, tuple(args), kwargs, raise_exception=False)
            failures = {name: error for name, error in outcome.items() if error != "SUCCESS"}
            if failures:
                return ", ".join(f"{name} ({type(error).__name__})" for name, error in failures.items())
    return ""


def score_blind():
    caught = 0
    for op in blind.OPS:
        failed = []
        try:
            check(op, device="cpu", skip=["compile", "export"])
        except CheckError as error:
            failed = error.failed
        caught += bool(failed)
        print(f"{op.__name__:32}{', '.join(failed) or 'MISSED'}", flush=True)
    print(f"\n{caught} of {len(blind.OPS)} caught")


def score_zoo():
    total, ours, theirs = Counter(), Counter(), Counter()
    for op, (name, *_) in ZOO.items():
        mine, other = caught_by_check(op), caught_by_opcheck(op)
        print(f"{op.__name__:28}{name:13}{'caught' if mine else 'MISSED':8}{other or '-'}", flush=True)
        total[name] += 1
        ours[name] += mine
        theirs[name] += bool(other)
    print(f"\n| fault | ops | `check` | `opcheck` (torch {torch.__version__}) |\n|---|---|---|---|")
    for name in filter(total.get, CHECKS):
        print(f"| `{name}` | {total[name]} | {ours[name]} | {theirs[name]} |")
    print(f"| all | {total.total()} | {ours.total()} | {theirs.total()} |")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if "--blind" in sys.argv:
        score_blind()
    else:
        score_zoo()
