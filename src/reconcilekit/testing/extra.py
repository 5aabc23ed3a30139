"""Tells the user how to get the libraries that only the local control plane needs."""

from importlib.util import find_spec

from reconcilekit.model.errors import SetupError


def require_local_extra(*modules: str) -> None:
    missing = [module for module in modules if find_spec(module) is None]
    if missing:
        # Never by bare name: on PyPI that is somebody else's package.
        raise SetupError(
            f"The local control plane needs the `local` extra (missing: {', '.join(missing)}). "
            'In a clone of reconcilekit, run: pip install ".[local]". '
            'From git: pip install "reconcilekit[local] @ git+URL".'
        )
