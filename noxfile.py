"""`nox` runs every check. Arguments after `--` go to pytest."""

import nox


@nox.session(reuse_venv=True)
def check(session: nox.Session) -> None:
    """Lint, type-check and test, in one virtualenv because installing is the slow part."""
    session.install("--editable", ".[dev]")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy", "--strict", "src", "examples")
    session.run("lint-imports")
    session.run("pytest", "--numprocesses=2", "--dist=loadfile", *session.posargs)
