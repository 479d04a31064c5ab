"""The bottom of the dispatcher: running the chosen kernel, and making its results fit for autograd and compilers."""

from __future__ import annotations

import torch

from .._lower.signature import Flat, pick, tensors_in
from .._read.definition import Method
from .._torch import autograd, keys, library
from . import check_outputs, fast_path, first_calls, kernels, shared_results
from .operator import Operator


def at_backend(operator: Operator, key_set: keys.KeySet, flat: Flat) -> Flat:
    key = library.backend_in(key_set)
    return run(operator, key if key in keys.BACKENDS else keys.of_device(torch.get_default_device()), flat)


def at_backend_select(operator: Operator, key_set: keys.KeySet, flat: Flat) -> Flat:
    if tensors_in(flat):
        return operator.redispatch(key_set & keys.after("BackendSelect"), flat)
    return operator.redispatch(keys.key_set(kernels.backend_for(operator, flat)), flat)


def run(operator: Operator, backend: str, flat: Flat, method: Method | None = None) -> Flat:
    """Run the kernel for a backend, so that neither autograd nor autocast acts inside it."""
    with keys.as_kernel(), autograd.modes(False, False), keys.without_autocast():
        method = method or kernels.choose(operator, backend, flat) or kernels.fallback(operator, backend, flat)
        before = check_outputs.placement(pick(flat, operator.signature.mutable))
        if fast_path.DEBUG:
            from . import debug_checks

            returns = debug_checks.run_kernel(operator, method, flat)
        elif first_calls.of(operator).checks_kernel:
            from . import kernel_checks

            returns = kernel_checks.run_kernel(operator, method, flat)
        else:
            returns = operator.run(method, flat)
        returns = shared_results.as_promised(operator, returns, flat, shared_results.ResidualUse.UNKNOWN)
        return check_outputs.checked(operator, flat, returns, before)
