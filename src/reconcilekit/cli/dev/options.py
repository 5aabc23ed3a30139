"""What `dev` was asked to do."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import attrs

from reconcilekit.model.errors import SetupError
from reconcilekit.runtime.settings import Settings
from reconcilekit.testing.member_secret import check_member
from reconcilekit.testing.servers import CONTEXT


class ClusterOption(NamedTuple):
    """One --cluster."""

    name: str
    labels: dict[str, str]


@attrs.frozen(kw_only=True)
class Options:
    """The arguments of `dev`."""

    target: str
    flags: Settings
    sample_paths: tuple[Path, ...] = ()
    crd_paths: tuple[Path, ...] = ()
    clusters: tuple[ClusterOption, ...] = ()
    fleet_sample_paths: tuple[Path, ...] = ()
    exit_when_settled: bool = False
    reload: bool = False
    rbac: bool = False


def parse_clusters(texts: Iterable[str]) -> tuple[ClusterOption, ...]:
    """Each is `NAME` or `NAME:KEY=VALUE,KEY=VALUE`."""
    clusters: dict[str, ClusterOption] = {}
    for text in texts:
        name, has_labels, rest = text.partition(":")
        pairs = [one.partition("=") for one in rest.split(",")] if has_labels else []
        labels = {key: value for key, _, value in pairs}
        try:
            if "=" in name or not all(sign for _, sign, _ in pairs):
                raise SetupError("Write a name, and then any labels: paris:region=eu,tier=edge")
            check_member(name, labels)
            if name == CONTEXT:
                raise SetupError("That is the context of the home cluster. Choose another name.")
            if name in clusters or len(labels) < len(pairs):
                raise SetupError("Give each cluster, and each of its labels, only once.")
        except SetupError as error:
            raise SetupError(f"Bad --cluster {text!r}. {error}") from None
        clusters[name] = ClusterOption(name, labels)
    return tuple(clusters.values())
