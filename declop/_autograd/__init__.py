"""Gradients and tangents, from the written rules or from `forward`. Start at `autograd_kernel` and `plan`."""
