"""Tests here take a device. An ordinary run gives them the CPU and CUDA, and test_simulated.py the simulated one."""

import pytest
import torch

IS_SIMULATED = hasattr(torch, "sim")
ACCELERATORS = ["sim"] if IS_SIMULATED else [pytest.param("cuda", marks=pytest.mark.cuda)]


@pytest.fixture(params=ACCELERATORS if IS_SIMULATED else ["cpu", *ACCELERATORS])
def device(request):
    return request.param


@pytest.fixture(params=ACCELERATORS)
def accelerator(request):
    """For a test that the CPU has elsewhere, or that means nothing there."""
    return request.param


@pytest.fixture
def second_device(accelerator):
    if torch.get_device_module(accelerator).device_count() < 2:
        pytest.skip("needs two devices")
    return torch.device(accelerator, 1)


@pytest.fixture
def sim():
    """`torch.sim`, for what only the simulation can do."""
    return torch.sim


def pytest_collection_modifyitems(items):
    """Each process leaves out the tests that are the other's."""

    def belongs(item):
        if __package__ != item.module.__package__:
            return True
        if IS_SIMULATED:
            return not {"device", "accelerator", "sim"}.isdisjoint(item.fixturenames)
        return "sim" not in item.fixturenames

    items[:] = filter(belongs, items)
