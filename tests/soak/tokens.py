"""A service account with the least permissions, and a token that rotates as a pod's does."""

import reconcilekit as rk
from tests.support.rbac import READ, grant, rule

_ACCOUNT = "operator"
MEMBER_RULES = [
    rule("runtime.example.com", "gadgets", [*READ, "patch"]),
    rule("runtime.example.com", "gadgets/status", ["patch"]),
    rule("", "configmaps", [*READ, "create", "patch", "delete"]),
]
HOME_RULES = [
    rule("coordination.k8s.io", "leases", [*READ, "create", "patch", "delete"]),
    rule("", "secrets", READ),
    rule("events.k8s.io", "events", ["create", "patch"]),
]


class Tokens:
    """Each token is bound to a Secret, so the server refuses it soon after that is deleted."""

    def __init__(self, cluster, deliver):
        self._cluster = cluster
        self._deliver = deliver
        self._issued = 0

    async def set_up(self, *, in_namespace, everywhere=()):
        cluster, namespace = self._cluster, self._cluster.namespace
        await cluster.call("POST", "serviceaccounts", {"metadata": {"name": _ACCOUNT}})
        async with rk.Client.connect(kubeconfig=cluster.plane.kubeconfig) as client:
            await grant(client, (namespace, _ACCOUNT), in_namespace, namespace=namespace)
            if everywhere:
                await grant(client, (namespace, _ACCOUNT), everywhere)
        await self.rotate()

    async def rotate(self):
        call, old, new = self._cluster.call, f"token-{self._issued}", f"token-{self._issued + 1}"
        self._issued += 1
        await call("POST", "secrets", {"metadata": {"name": new}}, accept=[409])
        bound = {"apiVersion": "v1", "kind": "Secret", "name": new}
        spec = {"boundObjectRef": bound, "expirationSeconds": 24 * 3600}
        issued = await call("POST", f"serviceaccounts/{_ACCOUNT}/token", {"spec": spec})
        await self._deliver(issued["status"]["token"])
        await call("DELETE", f"secrets/{old}", accept=[404])


async def replace_file(file, token):
    draft = file.with_suffix(".new")
    draft.write_text(token)
    draft.replace(file)
