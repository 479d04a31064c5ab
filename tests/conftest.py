import gc
import importlib.util
import os
import sys

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
# Inductor then builds its C++ without vector instructions, and starts no processes to find out which ones there are.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")

import pytest
import torch

import declop
from declop._dispatch import registry

if importlib.util.find_spec("hypothesis"):  # `make test-gpu` does without it
    from hypothesis import HealthCheck, settings

    options = {"derandomize": True, "deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
    settings.register_profile("quick", max_examples=40, **options)
    settings.load_profile("quick")


def pytest_configure(config):
    """No correct op may warn. A test of a faulty one says that it expects the warning."""
    config.addinivalue_line("filterwarnings", "error::declop.DeclopWarning")


def pytest_collection_finish():
    """Spare every later garbage collection a walk through all that torch and the test modules have defined."""
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def isolated():
    """Each test starts from one seed, and takes with it the ops that it defines inside functions."""
    torch.manual_seed(0)
    before = set(registry.operators())
    yield
    for operator in registry.operators():
        if operator not in before and "<locals>" in operator.cls.__qualname__:
            declop.unregister(operator.cls)
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()
