"""The steps of a trial in which replicas serve a fleet. Its members all lead to one API server."""

import asyncio
import base64
import contextlib
import functools
import itertools
import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import attrs

from benchmarks.ipc.process import operator_process
from benchmarks.kinds.base import namespace_of
from benchmarks.kinds.fleet_widgets import PROBE, SHARED, FleetWidgets
from benchmarks.parameters import TrialFailed
from benchmarks.trials.base import Trial
from benchmarks.trials.fleet_replicas import FleetReplica, FleetReplicas
from reconcilekit import Key
from reconcilekit.concurrency import background_tasks

T = TypeVar("T")

OWN_NAMES = (PROBE, "own-1", "own-2", "own-3", "own-4")
"""The Widgets that each member has to itself, in a namespace of its own."""
_REQUESTS_AT_ONCE = 8


@attrs.define
class FleetTrial(Trial):
    """A trial with members that each see the shared namespace, and one of their own."""

    kind_class = FleetWidgets

    shared: list[Key] = attrs.Factory(list)
    _starts: list[FleetReplicas] = attrs.Factory(list)
    _stamps: dict[Key, int] = attrs.Factory(dict)
    _edits: Iterator[int] = attrs.field(factory=lambda: itertools.count(1), init=False)
    _done: dict[Key, tuple[int, float]] = attrs.Factory(dict)
    """For each Widget, the last edit that its status has seen, and when the watch told of that."""

    @property
    def most_at_once(self) -> int:
        return max(start.most_at_once for start in self._starts)

    @property
    def objects_of_a_member(self) -> int:
        return len(self.shared) + len(OWN_NAMES)

    def namespace(self, suffix: str) -> str:
        return namespace_of(self.cluster.kind.trial_name, suffix)

    def own_keys(self, members: Iterable[str]) -> list[Key]:
        return [Key(self.namespace(member), name) for member in members for name in OWN_NAMES]

    async def prepare(self, members: Sequence[str]) -> None:
        """Makes the namespaces, and the members' own Widgets."""
        self.cluster.on_seen = self._note
        await _each(self.cluster.create_namespace, ["fleet", "shared", "empty", *members])
        await self.create(self.own_keys(members))

    async def grow_to(self, objects: int) -> None:
        """Adds shared Widgets, until the members would cache so many objects in all."""
        wanted = objects // self.setup.members - len(OWN_NAMES)
        numbers = range(len(self.shared), wanted)
        await self.create(keys := [Key(self.namespace("shared"), f"{SHARED}{n}") for n in numbers])
        self.shared += keys

    async def join(
        self, members: Iterable[str], *, server: str = "", sees: Sequence[str] | None = None
    ) -> None:
        """Writes their Secrets, as Argo CD has them. `sees` replaces the usual two namespaces."""
        await _each(functools.partial(self._join, server or self.plane.url, sees), members)

    async def leave(self, members: Iterable[str]) -> None:
        await _each(lambda name: self.cluster.request("DELETE", self._secret(name)), members)

    @contextlib.asynccontextmanager
    async def replicas(self, count: int) -> AsyncIterator[FleetReplicas]:
        """Starts them all at once, as a Deployment does. One alone is not sharded."""
        kind = self.cluster.kind
        assert isinstance(kind, FleetWidgets)
        self._starts.append(started := FleetReplicas(self.say))
        async with contextlib.AsyncExitStack() as stack:
            for number in range(count):
                role = {"fleet": self.namespace("fleet"), "stamp": len(self._starts)}
                role["identity"] = f"replica-{len(self._starts)}-{number}"
                role["is_alone"] = count == 1
                arguments = [kind.group, self.setup.to_json(), json.dumps(role)]
                started.each.append(replica := FleetReplica())
                replica.process = await stack.enter_async_context(
                    operator_process(
                        "benchmarks.operators.fleet", arguments, self.kubeconfig, replica.record
                    )
                )
            yield started

    async def wait_all_served(self, replicas: FleetReplicas, members: Sequence[str]) -> float:
        """The seconds since they began to serve. It checks each own Widget's new status."""
        served_at = await replicas.wait_shared(members, self.objects_of_a_member)
        keys, stamp = self.own_keys(members), len(self._starts)
        await self.wait("statuses", lambda: sum(self._stamps.get(key) != stamp for key in keys))
        reports = await replicas.progress()
        cached = sum(one.cached for one in reports)
        if cached != (expected := len(members) * self.objects_of_a_member):
            raise TrialFailed(f"the replicas cache {cached} objects, and not {expected}")
        return served_at - min(one.began_at for one in reports if one.began_at)

    async def edit(self, keys: Iterable[Key]) -> int:
        """Gives the number of this edit, for `wait_edited`."""
        change = {"spec": {"edit": (number := next(self._edits))}}
        await _each(lambda key: self.cluster.patch(key, change), keys)
        return number

    async def wait_edited(self, keys: Sequence[Key], edit: int) -> float:
        """When the watch saw the last of their statuses take it in."""
        await self.wait("edits", lambda: sum(self._done[key][0] < edit for key in keys))
        return max(self._done[key][1] for key in keys)

    async def probe(self, members: Sequence[str]) -> list[float]:
        """Edits one Widget in each of several members. Gives the latencies, in pass times."""
        seconds, began, edits = self.setup.pass_seconds, time.monotonic(), []
        self.say(f"editing in {self.setup.edits} live members")
        for slot, member in enumerate(self.rng.sample(members, self.setup.edits)):
            await asyncio.sleep(began + (slot + self.rng.random()) * seconds / 2 - time.monotonic())
            keys, sent_at = [Key(self.namespace(member), PROBE)], time.monotonic()
            edits.append((keys, await self.edit(keys), sent_at))
        return [(await self.wait_edited(keys, edit) - at) / seconds for keys, edit, at in edits]

    def check_backlog(self, probe: Key, backlog: int) -> None:
        """Its probes wait behind no backlog."""

    def check_work(self) -> None:
        """The scripts wait for all passes."""
        if written := [key for key in self.shared if key in self._stamps]:
            raise TrialFailed(f"a pass wrote to {written[0]}, which the members share")
        if self.most_at_once > self.setup.workers:
            raise TrialFailed(f"{self.most_at_once} passes ran on {self.setup.workers} workers")

    def _note(self, widget: dict[str, Any]) -> None:
        key = Key(widget["metadata"]["namespace"], widget["metadata"]["name"])
        if "status" in widget:
            self._stamps[key] = widget["status"].get("stamp", 0)
        edit = widget["spec"].get("edit", 0)
        if self.cluster.kind.is_done(widget) and self._done.get(key, (-1, 0))[0] < edit:
            self._done[key] = edit, time.monotonic()

    def _secret(self, member: str) -> str:
        return f"/api/v1/namespaces/{self.namespace('fleet')}/secrets/{member}"

    async def _join(self, server: str, sees: Sequence[str] | None, member: str) -> None:
        authority = base64.b64encode(self.plane.ca_file.read_bytes()).decode()
        config = {"bearerToken": self.plane.token, "tlsClientConfig": {"caData": authority}}
        namespaces = ",".join(map(self.namespace, sees or ("shared", member)))
        secret = {
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": {"name": member, "labels": {"argocd.argoproj.io/secret-type": "cluster"}},
            "stringData": {
                "server": server,
                "config": json.dumps(config),
                "namespaces": namespaces,
            },
        }
        headers = {"Content-Type": "application/apply-patch+yaml"}
        path = f"{self._secret(member)}?fieldManager=driver"
        await self.cluster.request("PATCH", path, secret, headers=headers)


async def _each(send: Callable[[T], Awaitable[object]], items: Iterable[T]) -> None:
    remaining = iter(items)

    async def send_remaining() -> None:
        for item in remaining:
            await send(item)

    async with background_tasks(wait=True) as tasks:
        for _ in range(_REQUESTS_AT_ONCE):
            tasks.start_soon(send_remaining)
