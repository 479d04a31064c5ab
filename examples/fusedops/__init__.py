"""An example library of kernels. Each op is one class, written on declop's public API."""

from .attention import Attended, Attention
from .cache import CacheWrite
from .loss import LinearCrossEntropy
from .nms import NMS
from .norm import AddRMSNorm
from .quantize import Granularity, Quantize, Quantized
from .rms_norm import RMSNorm
from .rotary import Rotary
from .swiglu import SwiGLU

__all__ = [
    "NMS",
    "AddRMSNorm",
    "Attended",
    "Attention",
    "CacheWrite",
    "Granularity",
    "LinearCrossEntropy",
    "Quantize",
    "Quantized",
    "RMSNorm",
    "Rotary",
    "SwiGLU",
]
