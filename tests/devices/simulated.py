"""A stand-in for two GPUs, `sim:0` and `sim:1`, in host memory. Importing this module adds them to the process.

Like CUDA, it has its own dispatch keys, an autograd thread and a generator for each device, a current device for each
thread, autocast, and errors for mixed devices. It counts what would make the host wait, and while it is "capturing"
that raises. It has no streams, asynchrony, sparse tensors, `Generator(device)`, Triton or Inductor.

It becomes the accelerator of its process, and must come before any backward pass. So its tests run in a process of
their own: `python -m pytest -p tests.devices.simulated tests/devices`.
"""

import contextlib
import ctypes
import hashlib
import os
import sys
import tempfile
import types
from pathlib import Path

import torch

SOURCE = Path(__file__).with_suffix(".cpp")


def _built():
    """The library is kept between runs. It is built aside, so that a run that is killed leaves no lock behind."""
    digest = hashlib.sha256(SOURCE.read_bytes() + f"{torch.__version__} {sys.version}".encode()).hexdigest()[:16]
    root = Path(os.environ.get("TORCH_EXTENSIONS_DIR") or Path.home() / ".cache" / "torch_extensions")
    library = root / f"declop_simulated_{digest}.so"
    if not library.exists():
        from torch.utils import cpp_extension

        root.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=root) as folder:
            options = {"build_directory": folder, "is_python_module": False}
            os.replace(cpp_extension.load("simulated", [str(SOURCE)], ["-O0"], **options), library)
    return str(library)


torch.utils.rename_privateuse1_backend("sim")
_native = ctypes.CDLL(_built())  # A library that the build has just loaded is not loaded again: it is the same file.


@contextlib.contextmanager
def _switched_on(switch):
    switch(1)
    try:
        yield
    finally:
        switch(0)


def _index(device=None):
    index = device if isinstance(device, int) else None if device is None else torch.device(device).index
    return _native.sim_device(-1) if index is None else index


@contextlib.contextmanager
def _device(device):
    before = _native.sim_device(_index(device))
    try:
        yield
    finally:
        _native.sim_device(before)


_generators = tuple(torch.ops.simdevice.generator(index) for index in range(2))
_module = types.ModuleType("torch.sim")
vars(_module).update(
    is_available=lambda: True,
    is_initialized=lambda: True,
    _initialized=True,
    _lazy_init=lambda: None,
    _is_in_bad_fork=lambda: False,
    device_count=lambda: 2,
    current_device=_index,
    set_device=lambda device: _native.sim_device(_index(device)),
    device=_device,
    synchronize=lambda device=None: torch.accelerator.synchronize(_index(device)),
    is_current_stream_capturing=lambda: bool(_native.sim_capturing(-1)),
    default_generators=_generators,
    manual_seed=lambda seed: _generators[_index()].manual_seed(seed),
    manual_seed_all=lambda seed: [generator.manual_seed(seed) for generator in _generators],
    get_rng_state=lambda device=None: _generators[_index(device)].get_state(),
    set_rng_state=lambda state, device=None: _generators[_index(device)].set_state(state),
    get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
    # The rest has no counterpart in `torch.cuda`.
    waits=_native.sim_syncs,
    capturing=lambda: _switched_on(_native.sim_capturing),  # nothing is recorded
    without_float64=lambda: _switched_on(_native.sim_no_float64),  # as on MPS
)
torch._register_device_module("sim", _module)
torch.utils.generate_methods_for_privateuse1_backend()
