"""The tests on the oldest, the default and the newest torch, and on each Python. Run `make matrix`."""

import nox

nox.options.default_venv_backend = "uv|virtualenv"


@nox.session(python=["3.10", "3.11", "3.12", "3.13"])
@nox.parametrize("torch", ["2.11.0", "2.13.0", "2.16.0"])
def tests(session, torch):
    session.install(f"torch=={torch}", "--editable", ".[test]")
    session.run("python", "-m", "pytest", "-n", "auto", "--maxprocesses", "8", "--dist", "loadfile", *session.posargs)
