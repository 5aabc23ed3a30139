"""The tenants and their Apps, as the driver makes, changes and checks them."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Sequence
from typing import Any

from benchmarks.apps.sizes import Size
from benchmarks.kinds.base import Kind
from benchmarks.parameters import TrialFailed
from benchmarks.trials.base import numbered_keys
from benchmarks.trials.cluster import Cluster
from benchmarks.trials.replicas import SLOTS
from examples.app_controller.resources import GROUP
from reconcilekit import Key
from reconcilekit.concurrency import background_tasks
from reconcilekit.coordination.formats import slot_of

CONTROLLER = "app-controller"
QUIET = "quiet"
# In the quiet tenant's slot, so that sharding cannot keep the two apart.
BUSY = next(
    name
    for number in itertools.count()
    if slot_of(name := f"busy-{number}", SLOTS) == slot_of(QUIET, SLOTS)
)

_ACCOUNT = "deployer"
_RBAC = "rbac.authorization.k8s.io"
_PADDING = "x" * 512
_EDITS_AT_ONCE = 32
_MANIFEST = """\
apiVersion: v1
kind: ConfigMap
metadata:
  name: {name}
data:
  app: {namespace}/{name}
  release: $(values.release)
  padding: {padding}
"""
# It cannot write a ConfigMap, so each one that exists was made as a tenant's account.
_CONTROLLER_RULES = [
    {"apiGroups": [GROUP, "coordination.k8s.io"], "resources": ["*"], "verbs": ["*"]},
    {"apiGroups": [""], "resources": ["configmaps", "secrets"], "verbs": ["list", "watch"]},
    {"apiGroups": [""], "resources": ["namespaces"], "verbs": ["get"]},
    {"apiGroups": [""], "resources": ["serviceaccounts"], "verbs": ["impersonate"]},
    {"apiGroups": ["", "events.k8s.io"], "resources": ["events"], "verbs": ["create", "patch"]},
]
_TENANT_RULES = [
    {"apiGroups": [""], "resources": ["configmaps"], "verbs": ["get", "create", "patch", "delete"]}
]


class Apps(Kind):
    """Only the quiet tenant's are watched, so that a backlog does not slow the driver's clock."""

    @property
    def watch_path(self) -> str:
        return self.path_in(QUIET)

    def path_in(self, namespace: str) -> str:
        return f"/apis/{GROUP}/v1/namespaces/{namespace}/apps"

    def manifest(self, key: Key) -> dict[str, Any]:
        text = _MANIFEST.format(namespace=key.namespace, name=key.name, padding=_PADDING)
        return {
            "apiVersion": f"{GROUP}/v1",
            "kind": "App",
            "metadata": {"namespace": key.namespace, "name": key.name},
            "spec": {
                "serviceAccountName": _ACCOUNT,
                "values": {"release": "r0"},
                "fetch": [{"inline": {"paths": {"config.yaml": text}}}],
            },
        }

    def is_done(self, obj: dict[str, Any]) -> bool:
        wanted = "Deployed", "True", obj["metadata"]["generation"]
        conditions = obj.get("status", {}).get("conditions", ())
        return any((c["type"], c["status"], c["observedGeneration"]) == wanted for c in conditions)


class Tenants:
    """Creates, changes and checks the tenants' Apps."""

    def __init__(self, cluster: Cluster, size: Size) -> None:
        self.cluster = cluster
        others = [QUIET, *(f"tenant-{number}" for number in range(size.namespaces - 2))]
        self._namespaces = [BUSY, *others]
        self.busy = numbered_keys(BUSY, "app", size.changed)
        self.apps = self.busy + [
            Key(namespace, f"app-{number}")
            for number, namespace in zip(range(size.apps - size.changed), itertools.cycle(others))
        ]
        self._release = 0

    async def grant_rights(self) -> None:
        await self._grant("Cluster", "", _CONTROLLER_RULES, {"kind": "User", "name": CONTROLLER})
        for namespace in self._namespaces:
            await self._post("/api/v1/namespaces", namespace)
            await self._post(f"/api/v1/namespaces/{namespace}/serviceaccounts", _ACCOUNT)
            account = {"kind": "ServiceAccount", "name": _ACCOUNT}
            await self._grant("", f"/namespaces/{namespace}", _TENANT_RULES, account)

    async def change_busy(self, changed: set[Key]) -> None:
        """Gives each of the busy tenant's Apps a new value, and then adds it to `changed`."""
        self._release += 1
        remaining, change = iter(self.busy), {"spec": {"values": {"release": f"r{self._release}"}}}

        async def change_remaining() -> None:
            for key in remaining:
                await self.cluster.patch(key, change)
                changed.add(key)

        async with background_tasks(wait=True) as tasks:
            for _ in range(_EDITS_AT_ONCE):
                tasks.start_soon(change_remaining)

    async def delete_probes(self, probes: Sequence[Key]) -> None:
        for key in probes:
            await self.cluster.request("DELETE", f"{self.cluster.kind.watch_path}/{key.name}")
        while (await self.cluster.read_all()).keys() & set(probes):
            await asyncio.sleep(0.2)

    async def check(self, keys: Sequence[Key], *, namespace: str = "") -> None:
        """Fails unless these Apps say Deployed, and exactly their ConfigMaps exist as rendered."""
        scope = f"/namespaces/{namespace}" if namespace else ""
        found = {
            key: obj.get("data")
            async for key, obj in self._list(f"/api/v1{scope}/configmaps")
            if key.namespace in self._namespaces
        }
        wanted = {key: self._data_of(key) for key in keys}
        if wrong := [key for key in wanted | found if found.get(key) != wanted.get(key)]:
            raise TrialFailed(f"{len(wrong)} ConfigMaps are missing, wrong or stray: {wrong[0]}")
        apps = self._list(f"/apis/{GROUP}/v1{scope}/apps")
        if undone := wanted.keys() - {key async for key, a in apps if self.cluster.kind.is_done(a)}:
            raise TrialFailed(f"{len(undone)} Apps do not say Deployed: {min(undone)}")

    def _data_of(self, key: Key) -> dict[str, str]:
        release = self._release if key.namespace == BUSY else 0
        return {"app": f"{key.namespace}/{key.name}", "release": f"r{release}", "padding": _PADDING}

    async def _list(self, path: str) -> AsyncIterator[tuple[Key, dict[str, Any]]]:
        for obj in (await self.cluster.request("GET", path))["items"]:
            yield Key(obj["metadata"]["namespace"], obj["metadata"]["name"]), obj

    async def _grant(self, level: str, scope: str, rules: object, subject: dict[str, str]) -> None:
        roles, name = f"/apis/{_RBAC}/v1{scope}/{level.lower()}role", subject["name"]
        await self._post(f"{roles}s", name, rules=rules)
        role = {"apiGroup": _RBAC, "kind": f"{level}Role", "name": name}
        await self._post(f"{roles}bindings", name, roleRef=role, subjects=[subject])

    async def _post(self, path: str, name: str, **fields: object) -> None:
        await self.cluster.request("POST", path, {"metadata": {"name": name}, **fields})
