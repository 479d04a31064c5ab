"""The methods of the op. declop reads a method's parameters, so each is generated with those of the Function.

Each only hands its arguments to the `Adapter`. It names the Function's own method as it does so, which lets the checks
that look for parameters and generators in an op's code find those in the Function's.
"""

from __future__ import annotations

import types
import typing
from typing import Any

import torch
from torch import Tensor

from .._codegen.source import Module
from .._functions import kernel
from .._markers import Needs, WithResiduals
from .._torch import keys
from . import fake
from .adapter import Adapter
from .context import WITH_OBJECTS, WITHOUT_OBJECTS, map_tensors
from .running import Method

_FORWARD = """
    def $name(self, $header, needs=$all_needed, autocast=None):
        return $adapter.forward($method, $arguments, needs, autocast)
"""
_FAKE = """
    def $name(self, $header, needs=$all_needed, autocast=None):
        return $fake($adapter, self, $method, $arguments, needs, autocast)
"""
_AUTOCAST = """
    def $name(self, $header, needs=$all_needed, autocast=None):
        return $adapter.under_autocast(self, $device, $arguments, needs)
"""
_VMAP = """
    def $name(self, dims_, $header, autocast=None):
        return $adapter.vmap($method, dims_, $arguments, autocast)
"""
_BACKWARD = """
    def $name(self, grad_, $header):
        return $adapter.backward(self, $method, grad_, $arguments, $result, residuals_)
"""
_JVP = """
    def $name(self, tangents_, $header):
        return $adapter.jvp($method, $tangents, $arguments, $result, residuals_)
"""


class MethodWriter:
    def __init__(self, adapter: Adapter, result: Any) -> None:
        self.adapter, self.result = adapter, result
        self.module = Module(f"from_function({adapter.info.title})")

    def body(self) -> dict[str, Any]:
        adapter, info = self.adapter, self.adapter.info
        function = self.module.name(info.cls, "function")
        body: dict[str, Any] = {
            "forward": self.forward("forward", f"{function}.forward"),
            "fake": self._like_forward(_FAKE, "fake", method=f"{function}.forward", fake=fake.fake),
        }
        vars(body["fake"])["may_fix_sizes"] = True  # for `testing.check`, since that is no fault of the Function
        for key, device in _autocast_keys().items():
            name = f"autocast_{device}"
            body[name] = kernel(key)(self._like_forward(_AUTOCAST, name, device=repr(device)))
        if any(
            p.may_be_tensor and index not in adapter.behaviour.written for index, p in enumerate(adapter.parameters)
        ):
            # Only a backward kernel can read an object that a sample of a batch has kept.
            devices = _autocast_keys().values() if adapter.behaviour.keeps_objects else ()
            for name in [f"backward_{keys.method_name(keys.of_device(torch.device(d)))}" for d in devices] or [
                "backward"
            ]:
                body[name] = self.backward(name, f"{function}.{info.backward_name}")
                stands_for(body[name], getattr(info.cls, info.backward_name))
        if info.defines("jvp"):
            tangents = _sequence(f"{'*' if p.is_variadic else ''}tangents_.{p.name}" for p in adapter.parameters)
            body["jvp"] = self._rule(_JVP, "jvp", "jvp", method=f"{function}.jvp", tangents=tangents)
        if info.defines("vmap"):
            body["vmap"] = self._like_forward(_VMAP, "vmap", method=f"{function}.vmap")
        for name in ("forward", "jvp", "vmap"):
            if name in body:
                stands_for(body[name], getattr(info.cls, name))
        if adapter.examples:
            body["samples"] = lambda self, device: [_copied(adapter.examples, device)]
        return body

    def forward(self, name: str, method: Method | str) -> types.FunctionType:
        function = self._like_forward(_FORWARD, name, method=method)
        residuals = WITH_OBJECTS if self.adapter.behaviour.keeps_objects else WITHOUT_OBJECTS
        with_residuals = types.GenericAlias(WithResiduals, (self.result, residuals))
        function.__annotations__ = {parameter.name: parameter.annotation for parameter in self.adapter.parameters}
        function.__annotations__ |= {"needs": Needs, "autocast": str | None, "return": with_residuals}
        return function

    def backward(self, name: str, method: Method | str) -> types.FunctionType:
        function = self._rule(_BACKWARD, name, "backward", method=method)
        if self.adapter.returns_tuple:  # With this, the gradient has a place for every result.
            function.__annotations__ = {
                "grad_": types.GenericAlias(tuple, (Tensor,) * len(typing.get_args(self.result)))
            }
        return function

    def _like_forward(self, template: str, name: str, **parts: object) -> types.FunctionType:
        parameters = self.adapter.parameters
        spread = [f"*{p.name}" if p.is_variadic else p.name for p in parameters]
        header = [
            f"{word}={self.module.name(p.default, p.name)}" if p.has_default else word
            for word, p in zip(spread, parameters)
        ]
        if not any(parameter.is_variadic for parameter in parameters):
            header.append("*")
        return self._define(template, name, header=", ".join(header), arguments=_sequence(spread), **parts)

    def _rule(self, template: str, name: str, rule: str, **parts: object) -> types.FunctionType:
        adapter = self.adapter
        named = [p for index, p in enumerate(adapter.parameters) if adapter.is_named(index, rule)]
        takes_result = rule == "jvp" or adapter.takes_result
        header = ["residuals_", *(["result_"] if takes_result else []), *(parameter.name for parameter in named)]
        arguments = (
            "None" if p not in named else f"*{p.name}" if p.is_variadic else p.name for p in adapter.parameters
        )
        result = "result_" if takes_result else "None"
        return self._define(
            template, name, header=", ".join(header), arguments=_sequence(arguments), result=result, **parts
        )

    def _define(self, template: str, name: str, **parts: object) -> types.FunctionType:
        lines = self.module.fill(template, name=name, adapter=self.adapter, all_needed=Needs(), **parts)
        function: types.FunctionType = self.module.define(name, lines)
        vars(function)["_declop_calls"] = self.adapter.info.methods  # so that a graph is guarded on their closures
        return function


def stands_for(generated: Method, written: Method) -> None:
    """Errors then quote the line of the author's function."""
    vars(generated)["_declop_stands_for"] = written


def _sequence(words: typing.Iterable[str]) -> str:
    return f"[{', '.join(words)}]"


def _autocast_keys() -> dict[str, str]:
    """The dispatch key of each device type that may be in use here."""
    accelerator = torch.accelerator.current_accelerator()
    devices = {"cpu", "cuda", *([accelerator.type] if accelerator else [])}
    named = {key: keys.autocast_device(keys.key_set(key)) for key in keys.AUTOCAST}
    return {key: device for key, device in named.items() if device in devices}


def _copied(examples: typing.Sequence[object], device: torch.device) -> tuple[object, ...]:
    return tuple(map_tensors(lambda tensor: tensor.to(device, copy=True), value) for value in examples)
