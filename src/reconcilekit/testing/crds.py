"""Installs CRDs, and waits until their kinds can be used."""

import json
import time
from collections.abc import Callable, Sequence
from typing import Any

from reconcilekit.model.errors import SetupError

_TIMEOUT = 60


def install_crds(kubectl: Callable[..., str], crds: Sequence[dict[str, Any]]) -> None:
    manifests = json.dumps({"apiVersion": "v1", "kind": "List", "items": crds})
    kubectl("apply", "--server-side", "--force-conflicts", "--filename=-", input=manifests)
    wait_served(kubectl, {crd["metadata"]["name"] for crd in crds})


def wait_served(kubectl: Callable[..., str], names: set[str]) -> None:
    deadline = time.monotonic() + _TIMEOUT
    while True:
        found = json.loads(kubectl("get", "crd", *names, "--output=json"))
        # api-resources also refreshes the list of kinds that kubectl has cached.
        if all(map(_is_established, found.get("items", [found]))) and names <= set(
            kubectl("api-resources", "--output=name").split()
        ):
            return
        if time.monotonic() > deadline:
            raise SetupError(
                f"The API server did not serve {', '.join(sorted(names))} within {_TIMEOUT} s. "
                "Check that each has a version with `served: true`."
            )
        time.sleep(0.05)


def _is_established(crd: dict[str, Any]) -> bool:
    conditions = {each["type"]: each for each in crd.get("status", {}).get("conditions") or ()}
    if (names := conditions.get("NamesAccepted")) and names["status"] == "False":
        raise SetupError(
            f"The CRD {crd['metadata']['name']} clashes with another: {names['message']}. "
            "Give it another kind, plural or group."
        )
    return bool(conditions.get("Established", {}).get("status") == "True")
