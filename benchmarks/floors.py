"""The least that pure Python can do while it keeps declop's checks: the calls into torch, and nothing around them.

Each floor is a callable instance, as an op is. No guard ever fails here, and no kernel is looked up.
The floors repeat each other's lines, since a call to a shared helper would be timed with them.
"""

import threading

import torch

from declop._torch import functions, guards, memory

users, switch, is_grad_enabled = memory.NAMES["_d_users"], torch._C._set_grad_enabled, torch.is_grad_enabled
function_mode, dispatch_modes = guards.NAMES["_d_function_mode"], guards.NAMES["_d_dispatch_modes"]


def _instance(call):
    return type("Floor", (), {"__call__": call})()


def calls(kernel, *examples):
    """By name: a guard alone; that with grad mode off and on again; and both with a test that no memory is shared."""
    guard = guards.tensor_guard(examples)

    def guarded(self, x, y):
        if function_mode() or dispatch_modes() or not guard(x, y):
            raise AssertionError
        return kernel(x, y)

    def switched(self, x, y):
        if function_mode() or dispatch_modes() or not guard(x, y) or not is_grad_enabled():
            raise AssertionError
        switch(False)
        result = kernel(x, y)
        switch(True)
        return result

    def checked(self, x, y):
        if function_mode() or dispatch_modes() or not guard(x, y) or not is_grad_enabled():
            raise AssertionError
        switch(False)
        result = kernel(x, y)
        switch(True)
        storage = result.untyped_storage()
        if result.requires_grad or users(storage._cdata) != 2 or not storage.resizable():
            raise AssertionError
        return result

    found = {"floor of the guard": guarded, "floor of the guard and grad mode": switched, "floor": checked}
    return {name: _instance(call) for name, call in found.items()}


def many_forms(kernel, pairs):
    """The last floor of `calls`, for calls whose guard must first be looked up by dtype and rank."""
    known = {(x.dtype, x.ndim): guards.tensor_guard((x, y)) for x, y in pairs}

    def checked(self, x, y):
        if function_mode() or dispatch_modes() or not known[x.dtype, x.ndim](x, y) or not is_grad_enabled():
            raise AssertionError
        switch(False)
        result = kernel(x, y)
        switch(True)
        storage = result.untyped_storage()
        if result.requires_grad or users(storage._cdata) != 2 or not storage.resizable():
            raise AssertionError
        return result

    return _instance(checked)


def chosen_by_thread(kernel, *examples):
    """The last floor of `calls`, for a kernel that each thread chooses for itself."""
    guard, chosen = guards.tensor_guard(examples), threading.local()
    chosen.kernel = kernel

    def checked(self, x, y):
        if function_mode() or dispatch_modes() or not guard(x, y) or not is_grad_enabled():
            raise AssertionError
        switch(False)
        result = chosen.kernel(x, y)
        switch(True)
        storage = result.untyped_storage()
        if result.requires_grad or users(storage._cdata) != 2 or not storage.resizable():
            raise AssertionError
        return result

    return _instance(checked)


def recording(kernel, backward, *examples):
    """A guard, a bare autograd node, the same test of memory, and the shapes that gradients are held against.

    With a `backward`, the node saves both tensors and that gives their gradients.
    """
    guard = guards.tensor_guard(examples)
    fit = guards.tensor_guard([*(example.detach() for example in examples), *examples], with_sizes=True)

    def forward(ctx, x, y):
        result = kernel(x, y)
        storage = result.untyped_storage()
        if users(storage._cdata) != 2 or not storage.resizable():
            raise AssertionError
        if backward:
            ctx.to_save = x, y
        else:
            ctx.state = x.shape, y.shape
        ctx.materialize_grads = False
        return result

    def checked(ctx, grad):
        x, y = ctx.saved_tensors
        for_x, for_y = backward(grad, x, y)
        if is_grad_enabled() or not fit(for_x, for_y, x, y):
            raise AssertionError
        return for_x, for_y

    apply = functions.bare("Floor", forward, checked, id)

    def run(self, x, y):
        if function_mode() or dispatch_modes() or not guard(x, y) or not is_grad_enabled():
            raise AssertionError
        return apply(x, y)

    return _instance(run)
