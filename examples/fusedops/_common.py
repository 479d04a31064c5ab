"""What the ops share."""

import torch
from torch import Tensor


def wide(tensor: Tensor) -> Tensor:
    """The tensor in float32 at least: sums and exponentials lose too much in half precision."""
    return tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.float()


def bad_shapes(op: object, expected: str, *tensors: Tensor) -> ValueError:
    actual = ", ".join(str(list(tensor.shape)) for tensor in tensors)
    return ValueError(f"{type(op).__name__} takes {expected}, but got the shapes {actual}.")
