"""Compile kernels.cpp on first use, and keep the result. It includes no header of torch, so this takes a second."""

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
import warnings
from pathlib import Path

import torch

SOURCE = Path(__file__).with_name("kernels.cpp")


@functools.cache
def library() -> ctypes.CDLL | None:
    """The compiled kernels, or None, with one warning, where they cannot be built."""
    try:
        return ctypes.CDLL(str(_built()))
    except (OSError, subprocess.CalledProcessError) as error:
        warnings.warn(
            f"fusedops cannot build its C++ kernels, so each op runs its slower `forward`: "
            f"{getattr(error, 'stderr', None) or error}\nInstall a C++17 compiler, or name one in $CXX.",
            RuntimeWarning,
            stacklevel=1,
        )
        return None


def _built() -> Path:
    # Not -ffast-math: it drops NaN, and loading such a library can flush denormals in the whole process.
    flags = ["-std=c++17", "-O3", "-shared", "-fPIC", "-fopenmp-simd", "-fno-math-errno", "-fno-trapping-math"]
    if torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        flags += ["-mavx2", "-mfma"]
    command = [*shlex.split(os.environ.get("CXX") or "c++"), *flags]
    digest = hashlib.sha256(repr((command, platform.machine())).encode() + SOURCE.read_bytes()).hexdigest()
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fusedops"
    target = folder / f"kernels-{digest[:16]}.so"
    if not target.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:  # Another process may be building it too.
            draft = Path(scratch) / target.name
            subprocess.run([*command, str(SOURCE), "-o", str(draft)], check=True, capture_output=True, text=True)
            draft.replace(target)
    return target
