import pytest

from ..support import past_first_calls


@pytest.fixture(autouse=True)
def steady():
    with past_first_calls():
        yield
