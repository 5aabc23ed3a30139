"""What the driver must know of the objects in a trial."""

import abc
from typing import Any

import attrs

from benchmarks.parameters import Setup
from reconcilekit import Key


def namespace_of(trial_name: str, suffix: str) -> str:
    return f"{trial_name}-{suffix}"


@attrs.frozen
class Kind(abc.ABC):
    """A kind of object as the driver sees it: its paths, a manifest, and when it is done."""

    trial_name: str
    """Trials share one server. This keeps their objects apart."""
    setup: Setup

    @property
    @abc.abstractmethod
    def watch_path(self) -> str:
        """The collection that holds all of the trial's objects, and no others."""

    @abc.abstractmethod
    def path_in(self, namespace: str) -> str: ...

    @abc.abstractmethod
    def manifest(self, key: Key) -> dict[str, Any]: ...

    @abc.abstractmethod
    def is_done(self, obj: dict[str, Any]) -> bool: ...

    def classes_to_install(self) -> list[type[Any]]:
        return []
