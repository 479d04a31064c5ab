"""Wrapper subclasses, which differ in what they do with an op that they do not know."""

from torch import Tensor
from torch.utils._pytree import tree_map_only


class Boxed(Tensor):
    """A wrapper that knows only aten's ops."""

    def __new__(cls, inner):
        return Tensor._make_wrapper_subclass(cls, inner.shape, inner.stride(), dtype=inner.dtype)

    def __init__(self, inner):
        self.inner = inner

    def __repr__(self):
        return f"{type(self).__name__}({self.inner})"

    def __tensor_flatten__(self):
        return ["inner"], type(self)

    @staticmethod
    def __tensor_unflatten__(inner, cls, shape, strides):
        return cls(inner["inner"])

    @classmethod
    def unknown(cls, func, args, kwargs):
        return NotImplemented

    @classmethod
    def pass_on(cls, func, args, kwargs):
        inner_args, inner_kwargs = tree_map_only(Boxed, lambda box: box.inner, (args, kwargs or {}))
        result = func(*inner_args, **inner_kwargs)
        return args[0] if func._schema.is_mutable and result is not None else tree_map_only(Tensor, cls, result)

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return (cls.pass_on if func.namespace in ("aten", "prim") else cls.unknown)(func, args, kwargs)


class Raising(Boxed):
    @classmethod
    def unknown(cls, func, args, kwargs):
        raise NotImplementedError(func)


class Generic(Boxed):
    @classmethod
    def unknown(cls, func, args, kwargs):
        return cls.pass_on(func, args, kwargs)
