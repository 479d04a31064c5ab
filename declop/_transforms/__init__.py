"""Ops under `torch.func`. An op handles the innermost transform, and calls itself for those further out."""
