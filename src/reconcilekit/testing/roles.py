"""Fills the `view`, `edit` and `admin` roles of a new control plane."""

from collections.abc import Callable
from typing import Any

from reconcilekit.model.errors import SetupError

_ROLES = "/apis/rbac.authorization.k8s.io/v1/clusterroles"


def fill_default_roles(request: Callable[..., Any]) -> None:
    """Does the first round of the aggregation controller, which takes seconds to start."""
    roles = {role["metadata"]["name"]: role for role in request("GET", _ROLES).get("items", ())}
    # In this order, because each is a part of the next.
    for name in filter(roles.__contains__, ("view", "edit", "admin")):
        label = f"rbac.authorization.k8s.io/aggregate-to-{name}"
        parts = [one for one in roles.values() if label in one["metadata"].get("labels", {})]
        roles[name]["rules"] = [rule for part in parts for rule in part["rules"]]
        reply = request("PUT", f"{_ROLES}/{name}", roles[name])
        if reply["kind"] != "ClusterRole":
            raise SetupError(f"Cannot fill the role {name}: {reply['message']}")
