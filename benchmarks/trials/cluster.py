"""The driver's view of the API server. Plain HTTP, so that the library does not time itself."""

import asyncio
import contextlib
import json
import ssl
import time
from collections.abc import AsyncIterator, Callable, Container, Iterable, Mapping
from typing import Any

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.kinds.base import Kind, namespace_of
from benchmarks.parameters import TrialFailed
from reconcilekit import Key
from reconcilekit.concurrency import background_tasks
from reconcilekit.testing import ControlPlane

_CREATES_AT_ONCE = 8
_WRITE_VERBS = ("APPLY", "PATCH", "POST", "PUT")
_LEASES = "/apis/coordination.k8s.io/v1/namespaces/default/leases"


class Cluster:
    """Creates and edits a trial's objects, and watches for their statuses to say done."""

    def __init__(self, session: aiohttp.ClientSession, kind: Kind) -> None:
        self.kind = kind
        self.created_at: dict[Key, float] = {}
        """When each create request was sent."""
        self.accepted_at: dict[Key, float] = {}
        """When it was answered."""
        self.done_at: dict[Key, float] = {}
        """When the watch first saw each status say done."""
        self.on_seen: Callable[[dict[str, Any]], None] = lambda _: None
        self._session = session

    async def create_namespace(self, suffix: str) -> str:
        name = namespace_of(self.kind.trial_name, suffix)
        await self.request("POST", "/api/v1/namespaces", {"metadata": {"name": name}})
        return name

    async def create(self, key: Key) -> None:
        self.created_at[key] = time.monotonic()
        await self.request("POST", self.kind.path_in(key.namespace), self.kind.manifest(key))
        self.accepted_at[key] = time.monotonic()

    async def patch(self, key: Key, change: dict[str, Any]) -> None:
        await self.request("PATCH", f"{self.kind.path_in(key.namespace)}/{key.name}", change)

    async def create_all(self, keys: Iterable[Key], *, status: object = None) -> None:
        remaining = iter(keys)

        async def create_remaining() -> None:
            for key in remaining:
                await self.create(key)
                if status:
                    path = f"{self.kind.path_in(key.namespace)}/{key.name}/status"
                    await self.request("PATCH", path, {"status": status})

        async with background_tasks(wait=True) as tasks:
            for _ in range(_CREATES_AT_ONCE):
                tasks.start_soon(create_remaining)

    async def read_all(self) -> dict[Key, dict[str, Any]]:
        listed = await self.request("GET", self.kind.watch_path)
        return {
            Key(obj["metadata"]["namespace"], obj["metadata"]["name"]): obj
            for obj in listed["items"]
        }

    async def last_renewal(self, identity: str) -> str:
        leases = await self.request("GET", _LEASES)
        specs = [lease["spec"] for lease in leases["items"]]
        return max(
            (one["renewTime"] for one in specs if one.get("holderIdentity") == identity), default=""
        )

    async def count_writes(self, plurals: Container[str]) -> int:
        """All that the API server has answered for these kinds, from anyone, refused or not."""
        async with self._session.get("/metrics", raise_for_status=True) as response:
            lines = (await response.text()).splitlines()
        counts = "\n".join(line for line in lines if line.startswith("apiserver_request_total{"))
        return sum(
            int(sample.value)
            for family in text_string_to_metric_families(counts)
            for sample in family.samples
            if sample.labels["resource"] in plurals and sample.labels["verb"] in _WRITE_VERBS
        )

    async def sum_metric(self, name: str, /, **labels: str) -> float:
        """One of the API server's metrics, over its series with these labels."""
        async with self._session.get("/metrics", raise_for_status=True) as response:
            lines = (await response.text()).splitlines()
        series = "\n".join(line for line in lines if line.startswith(f"{name}{{"))
        return sum(
            sample.value
            for family in text_string_to_metric_families(series)
            for sample in family.samples
            if labels.items() <= sample.labels.items()
        )

    async def watch(self) -> None:
        while True:
            # The server ends a watch that falls behind. A list makes up for what was missed.
            listed = await self.request("GET", self.kind.watch_path)
            for obj in listed["items"]:
                self._observe(obj)
            query = {"watch": "true", "resourceVersion": listed["metadata"]["resourceVersion"]}
            async with self._session.get(self.kind.watch_path, params=query) as response:
                if response.ok:
                    async for line in response.content:
                        event = json.loads(line)
                        if event["type"] != "ERROR":
                            self._observe(event["object"])
            await asyncio.sleep(0.1)

    def _observe(self, obj: dict[str, Any]) -> None:
        self.on_seen(obj)
        if self.kind.is_done(obj):
            meta = obj["metadata"]
            self.done_at.setdefault(Key(meta["namespace"], meta["name"]), time.monotonic())

    async def request(
        self,
        method: str,
        path: str,
        body: object = None,
        *,
        headers: Mapping[str, str] | None = None,
    ) -> Any:
        if method == "PATCH":
            headers = headers or {"Content-Type": "application/merge-patch+json"}
        while True:
            async with self._session.request(method, path, json=body, headers=headers) as response:
                if response.ok:
                    return await response.json()
                # 429 is also the answer while the cache of a new kind fills.
                if response.status != 429:
                    raise TrialFailed(f"{method} {path}: {response.status} {await response.text()}")
            await asyncio.sleep(0.2)


@contextlib.asynccontextmanager
async def watched_cluster(plane: ControlPlane, kind: Kind) -> AsyncIterator[Cluster]:
    async with (
        aiohttp.ClientSession(
            plane.url,
            headers={"Authorization": f"Bearer {plane.token}"},
            connector=aiohttp.TCPConnector(ssl=ssl.create_default_context(cafile=plane.ca_file)),
            timeout=aiohttp.ClientTimeout(),  # The trial has one deadline for everything.
        ) as session,
        background_tasks() as tasks,
    ):
        cluster = Cluster(session, kind)
        tasks.start_soon(cluster.watch)
        yield cluster
