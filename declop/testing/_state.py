"""Seeding and restoring generators and modes, so that checks repeat exactly and leave the caller's state alone."""

from __future__ import annotations

import contextlib
import random
import sys
import warnings
from collections.abc import Iterable, Iterator

import torch

from .._torch import keys


def _accelerators(devices: Iterable[torch.device]) -> list[torch.device]:
    return [device for device in set(devices) if device.type not in ("cpu", "meta")]


def seed_devices(devices: Iterable[torch.device], seed: int) -> None:
    """Unlike `torch.manual_seed`, this leaves alone the devices that take no part."""
    torch.default_generator.manual_seed(seed)
    for device in _accelerators(devices):
        with torch.accelerator.device_index(device.index):
            torch.get_device_module(device).manual_seed(seed)


@contextlib.contextmanager
def isolated(devices: Iterable[torch.device], generators: Iterable[torch.Generator] = ()) -> Iterator[None]:
    """A block with autograd on and autocast off, after which every generator is where it was."""
    with contextlib.ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        numpy_random = sys.modules.get("numpy.random")
        if numpy_random is not None:
            undo.callback(numpy_random.set_state, numpy_random.get_state(legacy=False))
        for generator in (torch.default_generator, *generators):
            undo.callback(generator.set_state, generator.get_state())
        for device in _accelerators(devices):
            module = torch.get_device_module(device)
            undo.callback(module.set_rng_state, module.get_rng_state(device), device)
        with torch.inference_mode(False), torch.enable_grad(), keys.without_autocast(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about inputs that the caller never chose
            yield
