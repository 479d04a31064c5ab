"""The pytest plug-in: `pytest --declop MODULE`.

pytest loads this file in every project that has declop installed, so it imports nothing until the option is given.
"""

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("declop").addoption(
        "--declop",
        action="append",
        default=[],
        metavar="MODULE",
        help="collect one test for each check of each op in MODULE, or of MODULE:Class (may be repeated)",
    )


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("declop"):
        from declop._cli.collecting import Collection

        config.pluginmanager.register(Collection(config.getoption("declop")), "declop-collection")
