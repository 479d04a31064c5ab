"""An example library on SciPy. Each op wraps code that PyTorch cannot see into, and has its derivatives."""

from .filters import LinearFilter
from .ode import NeuralODE
from .roots import Kepler
from .sparse import SparseSolve
from .special import BesselJ

__all__ = [
    "BesselJ",
    "Kepler",
    "LinearFilter",
    "NeuralODE",
    "SparseSolve",
]
