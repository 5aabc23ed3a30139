"""What `dev` was asked to do."""

from pathlib import Path

import attrs

from reconcilekit.runtime.settings import Settings


@attrs.frozen(kw_only=True)
class Options:
    """The arguments of `dev`."""

    target: str
    flags: Settings
    sample_paths: tuple[Path, ...] = ()
    crd_paths: tuple[Path, ...] = ()
    exit_when_settled: bool = False
    reload: bool = False
    rbac: bool = False
