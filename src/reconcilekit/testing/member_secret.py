"""The Secret that makes a local control plane a member of a fleet."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from reconcilekit.model.errors import SetupError
from reconcilekit.model.selector import Selector
from reconcilekit.runtime.fleet.base import MULTICLUSTER_RUNTIME
from reconcilekit.testing.servers import base64_of

_PART = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_NAME = re.compile(rf"(?=.{{1,253}}$){_PART}(\.{_PART})*")


def check_member(name: str, labels: Mapping[str, str]) -> None:
    """Refuses what the API server would, before seconds are spent on a control plane."""
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise SetupError(
            f"{name!r} cannot name a cluster. Use lower-case letters, digits, hyphens and dots."
        )
    if not isinstance(labels, Mapping):
        raise SetupError(f"labels= takes a dict such as {{'region': 'eu'}}, not {labels!r}.")
    try:
        Selector.parse(labels)
    except SetupError as error:
        raise SetupError(str(error).removeprefix("Bad selector: ")) from None


def labels_of_secret(labels: Mapping[str, str]) -> dict[str, str]:
    return {**labels, MULTICLUSTER_RUNTIME: "true"}


def member_secret(
    namespace: str, name: str, labels: Mapping[str, str], kubeconfig: Path
) -> dict[str, Any]:
    return {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": name, "namespace": namespace, "labels": labels_of_secret(labels)},
        "data": {"kubeconfig": base64_of(kubeconfig.read_text(encoding="utf-8"))},
    }
