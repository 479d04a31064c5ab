"""Ways to differentiate or transform a function of two tensors. Each takes the function and the tensors."""

import torch
from torch import func
from torch.autograd import forward_ad
from torch.utils import checkpoint as checkpointing

BOTH = (0, 1)


def total(f):
    """A loss whose gradient with respect to the result depends on the arguments, as it does in a model."""
    return lambda x, w: f(x, w).pow(2).sum()


def leaves(*tensors):
    return [tensor.detach().requires_grad_() for tensor in tensors]


def batch(tensor):
    return torch.stack([tensor, tensor * 0.5])


def backward(f, x, w):
    x, w = leaves(x, w)
    total(f)(x, w).backward()
    return x.grad, w.grad


def one_argument(f, x, w):
    (w,) = leaves(w)
    return torch.autograd.grad(total(f)(x, w), w)


def same_tensor_twice(f, x, w):
    (x,) = leaves(x)
    return torch.autograd.grad(total(f)(x, x), x)


def retain_graph(f, x, w):
    x, w = leaves(x, w)
    loss = total(f)(x, w)
    loss.backward(retain_graph=True)
    loss.backward()
    return x.grad, w.grad


def anomaly_mode(f, x, w):
    with torch.autograd.set_detect_anomaly(True):
        return backward(f, x, w)


def saved_tensor_hooks(f, x, w):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: [t.detach().clone()], lambda packed: packed[0]):
        return backward(f, x, w)


def checkpointed(f):
    return lambda *a: checkpointing.checkpoint(f, *a, use_reentrant=False)


def checkpoint(f, x, w):
    return backward(checkpointed(f), x, w)


def reentrant_checkpoint(f, x, w):
    return backward(lambda *a: checkpointing.checkpoint(f, *a, use_reentrant=True), x, w)


def _keep_pure_ops(context, op, *args, **kwargs):
    keep = op.namespace != "aten" and not op._schema.is_mutable
    return checkpointing.CheckpointPolicy.MUST_SAVE if keep else checkpointing.CheckpointPolicy.PREFER_RECOMPUTE


def _selective():
    return checkpointing.create_selective_checkpoint_contexts(_keep_pure_ops)


def selectively(f):
    return lambda *a: checkpointing.checkpoint(f, *a, use_reentrant=False, context_fn=_selective)


def selective_checkpoint(f, x, w):
    return backward(selectively(f), x, w)


def is_grads_batched(f, x, w):
    x, w = leaves(x, w)
    return torch.autograd.grad(f(x, w), (x, w), torch.eye(len(x)).to(x), is_grads_batched=True)


def inference_mode(f, x, w):
    x, w = leaves(x, w)
    with torch.inference_mode():
        return f(x, w), f(x * 2, w * 2)


def grad(f, x, w):
    return func.grad(total(f), BOTH)(x, w)


def vjp(f, x, w):
    return func.vjp(f, x, w)[1](w.cos())


def jacrev(f, x, w):
    return func.jacrev(f, BOTH)(x, w)


def per_sample(f, x, w):
    return func.vmap(func.grad(total(f), BOTH), (0, None))(batch(x), w)


def grad_of_vmap(f, x, w):
    return grad(func.vmap(f, (1, None)), batch(x).T, w)


def backward_of_vmap(f, x, w):
    return backward(func.vmap(f), batch(x), batch(w))


def grad_of_functionalize(f, x, w):
    return grad(func.functionalize(f), x, w)


def vmap(f, x, w):
    return func.vmap(f, (None, 1))(x, batch(w).T)


def nested_vmap(f, x, w):
    return func.vmap(func.vmap(f, (0, None)), (None, 0))(batch(x), batch(w))


def functionalize(f, x, w):
    return func.functionalize(f)(x, w)


def jvp(f, x, w):
    return func.jvp(f, (x, w), (w.cos(), x.cos()))


def jacfwd(f, x, w):
    return func.jacfwd(f, BOTH)(x, w)


def jvp_of_vmap(f, x, w):
    return jvp(func.vmap(f), batch(x), batch(w))


def linearize(f, x, w):
    return func.linearize(f, x, w)[1](w.cos(), x.cos())


def dual_tensors(f, x, w):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(f(forward_ad.make_dual(x, w.cos()), w)))


def create_graph(f, x, w):
    x, w = leaves(x, w)
    first = torch.autograd.grad(total(f)(x, w), (x, w), create_graph=True)
    return torch.autograd.grad((first[0] * first[1]).sum(), (x, w))


def checkpointed_create_graph(f, x, w):
    return create_graph(checkpointed(f), x, w)


def batched_create_graph(f, x, w):
    x, w, weights = leaves(x, w, batch(w))
    first = torch.autograd.grad(f(x, w), (x, w), weights, create_graph=True, is_grads_batched=True)
    return torch.autograd.grad((first[0] * first[1]).sum(), (x, w, weights))


def backward_of_vjp(f, x, w):
    def pulled(x, w):
        y, pull = func.vjp(f, x, w)
        return pull(y)[0] * pull(2 * y)[1]

    return backward(pulled, x, w)


def vectorized_hessian(f, x, w):
    return torch.autograd.functional.hessian(total(f), (x, w), vectorize=True, outer_jacobian_strategy="forward-mode")


def third_order(f, x, w):
    x, w = leaves(x, w)
    value = total(f)(x, w)
    for tensor in (x, w, x):
        value = torch.autograd.grad(value, tensor, create_graph=True)[0].sin().sum()
    return value


def jacrev_of_jacrev(f, x, w):
    return func.jacrev(func.jacrev(total(f), BOTH), BOTH)(x, w)


def backward_of_grad(f, x, w):
    return backward(func.grad(total(f)), x, w)


def grad_of_grad(f, x, w):
    return grad(func.grad(total(f)), x, w)


def jvp_of_grad(f, x, w):
    return jvp(func.grad(total(f)), x, w)


def hessian(f, x, w):
    return func.hessian(total(f), BOTH)(x, w)


def dual_backward(f, x, w):
    x, w = leaves(x, w)
    with forward_ad.dual_level():
        found = torch.autograd.grad(total(f)(forward_ad.make_dual(x, w.detach().cos()), w), (x, w))
        return [tuple(forward_ad.unpack_dual(gradient)) for gradient in found]


def jacfwd_of_jacfwd(f, x, w):
    return func.jacfwd(func.jacfwd(total(f), BOTH), BOTH)(x, w)


def jacrev_of_jacfwd(f, x, w):
    return func.jacrev(func.jacfwd(total(f), BOTH), BOTH)(x, w)


def backward_of_dual(f, x, w):
    return backward(lambda x, w: dual_tensors(f, x, w)[1], x, w)


GROUPS = {
    "values": [vmap, nested_vmap, functionalize, inference_mode],
    "reverse": [
        backward,
        one_argument,
        same_tensor_twice,
        retain_graph,
        anomaly_mode,
        saved_tensor_hooks,
        checkpoint,
        reentrant_checkpoint,
        selective_checkpoint,
        is_grads_batched,
        grad,
        vjp,
        jacrev,
        per_sample,
        grad_of_vmap,
        backward_of_vmap,
        grad_of_functionalize,
    ],
    "forward": [jvp, jacfwd, jvp_of_vmap, linearize, dual_tensors],
    "reverse twice": [
        create_graph,
        checkpointed_create_graph,
        batched_create_graph,
        backward_of_vjp,
        third_order,
        jacrev_of_jacrev,
        backward_of_grad,
        grad_of_grad,
    ],
    "forward over reverse": [hessian, vectorized_hessian, jvp_of_grad, dual_backward],
    "over forward": [jacfwd_of_jacfwd, jacrev_of_jacfwd, backward_of_dual],
}
