"""Ops under a `TorchDispatchMode`, and on Tensor subclasses that have a `__torch_dispatch__`."""
