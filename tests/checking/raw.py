"""What a kernel in C would see of a tensor: a pointer, and nothing of its strides or dtype."""

import ctypes

import numpy as np


def floats(tensor, count=None):
    count = tensor.numel() if count is None else count
    if count == 0:
        return np.zeros(0, np.float32)
    return np.ctypeslib.as_array((ctypes.c_float * count).from_address(tensor.data_ptr()))


def longs(tensor):
    if tensor.numel() == 0:
        return np.zeros(0, np.int64)
    return np.ctypeslib.as_array((ctypes.c_int64 * tensor.numel()).from_address(tensor.data_ptr()))
