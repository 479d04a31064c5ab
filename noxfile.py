"""The tests on a set that covers both ends of the ranges of Python and of torch. Run `make matrix`."""

import nox

nox.options.default_venv_backend = "uv|virtualenv"

# `make test` covers Python 3.11 with torch 2.13.
COVERING_SET = [("3.10", "2.11.0"), ("3.14", "2.14.1"), ("3.15", "2.16.0")]


@nox.session
@nox.parametrize(("python", "torch"), COVERING_SET)
def tests(session, torch):
    session.install(f"torch=={torch}", "--editable", ".[test]")
    session.run("python", "-m", "pytest", "-n", "auto", "--maxprocesses", "8", "--dist", "loadfile", *session.posargs)
