"""`nox` runs every check. The other sessions run by name. Arguments after `--` are passed on."""

import nox

nox.options.sessions = ["check"]


def run_tests(session: nox.Session, *paths: str, **variables: str) -> None:
    arguments = session.posargs or paths
    # Hundreds of tests start Python. Without bytecode, each would compile the library anew.
    variables["PYTHONDONTWRITEBYTECODE"] = ""
    # Three processes for two cores, because tests spend a third of their time waiting.
    session.run("pytest", "--numprocesses=3", "--dist=loadfile", *arguments, env=variables)


@nox.session(reuse_venv=True)
def check(session: nox.Session) -> None:
    """Lint, type-check and test, in one virtualenv because installing is the slow part."""
    session.install("--editable", ".[dev]")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy", "--strict", "src", "examples")
    session.run("lint-imports")
    run_tests(session)


@nox.session(reuse_venv=True)
@nox.parametrize("version", ["1.29", "1.34"], ids=["1.29", "1.34"])
def kubernetes(session: nox.Session, version: str) -> None:
    """Test on the oldest and the newest supported Kubernetes."""
    session.install("--editable", ".[dev]")
    # Programs in KUBEBUILDER_ASSETS would be used whatever their version.
    run_tests(session, RECONCILEKIT_KUBERNETES_VERSION=version, KUBEBUILDER_ASSETS="")


@nox.session(python=["3.11", "3.13"], reuse_venv=True)
def python(session: nox.Session) -> None:
    """Test on the oldest and the newest supported Python."""
    session.install("--editable", ".[dev]")
    run_tests(session)


@nox.session
def oldest(session: nox.Session) -> None:
    """Test the library's core on the oldest dependencies that the project allows."""
    session.install("uv")
    session.run_install("uv", "pip", "install", "--resolution=lowest-direct", "--editable", ".")
    # pip leaves alone what is already satisfied.
    session.install("--editable", ".[dev]")
    run_tests(session, "tests/api", "tests/model", "tests/runtime", "tests/webhooks")


@nox.session(reuse_venv=True)
def soak(session: nox.Session) -> None:
    """Put three sharded replicas through 20 minutes of faults. See docs/soak.md."""
    session.install("--editable", ".[dev]")
    session.run("python", "-m", "tests.soak", *session.posargs)
