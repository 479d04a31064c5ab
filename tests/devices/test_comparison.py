"""A slice of the generated comparison. It runs in this process, since a worker would lack the simulated device."""

import collections
import sys

from declop._torch import keys


def test_eager_cases(sim, monkeypatch):
    # That leaves out the OpInfo bodies. They are slow to import, and here would only test torch's CPU fallback.
    monkeypatch.setitem(sys.modules, "expecttest", None)
    from ..fuzz.compare import check_oracle, compare
    from ..fuzz.generate import generate

    monkeypatch.setitem(keys.METHOD_KEYS, "cuda", "PrivateUse1")  # so that the kinds' CUDA kernels run here
    counts, failures = collections.Counter(), []
    for seed in range(48):
        case = generate(seed, device="sim")
        outcome = compare(case)
        if outcome.status == "failed" and check_oracle(case).status != "discarded":
            failures.append(f"seed {seed}: {case}\n{outcome.reason}\n{outcome.detail}")
        counts[outcome.status] += 1
    assert not failures, "\n\n".join(failures)
    assert counts["compared"] > 30
