import re

import pytest

from ..support import generally, past_first_calls


@pytest.fixture(autouse=True, params=[past_first_calls, generally], ids=["generated", "general"])
def recording(request):
    """Each test runs with the nodes that are generated for simple ops, and with the general ones."""
    with request.param():
        yield


def pytest_collection_modifyitems(items):
    """A compiler never meets a generated node, so once is enough for what compiles."""

    def repeats(item):
        is_general = getattr(getattr(item, "callspec", None), "params", {}).get("recording") is generally
        return is_general and re.search(r"compile(?!d_autograd)|aot_eager|inductor|manual", item.name)

    items[:] = [item for item in items if not repeats(item)]
