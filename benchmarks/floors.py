"""The least that pure Python can do while it keeps declop's checks: the calls into torch, and nothing around them.

No guard ever fails here, and nothing is looked up, so no library could be this quick.
"""

import torch

from declop._torch import functions, guards, memory

users, switch = memory.NAMES["_d_users"], torch._C._set_grad_enabled
function_mode, is_grad_enabled = torch._C._is_torch_function_mode_enabled, torch.is_grad_enabled


def call(kernel, *examples):
    """A guard, grad mode off and on again, and a test that the result shares no memory."""
    guard = guards.tensor_guard(examples)

    def run(x, y):
        if function_mode() or not guard(x, y) or not is_grad_enabled():
            raise AssertionError
        switch(False)
        result = kernel(x, y)
        switch(True)
        storage = result.untyped_storage()
        if result.requires_grad or users(storage._cdata) != 2 or not storage.resizable():
            raise AssertionError
        return result

    return run


def recording(kernel, backward, *examples):
    """A guard, a bare autograd node, the same test, and the shapes that gradients are held against.

    With a `backward`, the node saves both tensors and that gives their gradients.
    """
    guard = guards.tensor_guard(examples)

    def forward(ctx, x, y):
        result = kernel(x, y)
        storage = result.untyped_storage()
        if result.requires_grad or users(storage._cdata) != 2 or not storage.resizable():
            raise AssertionError
        if backward:
            ctx.save_for_backward(x, y)
        else:
            ctx.shapes = x.shape, y.shape
        return result

    def checked(ctx, grad):
        x, y = ctx.saved_tensors
        for_x, for_y = backward(grad, x, y)
        if is_grad_enabled() or for_x.shape != x.shape or for_y.shape != y.shape:
            raise AssertionError
        return for_x, for_y

    apply = functions.bare("Floor", forward, checked, id)

    def run(x, y):
        if function_mode() or not guard(x, y) or not is_grad_enabled():
            raise AssertionError
        return apply(x, y)

    return run
