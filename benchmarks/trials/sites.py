"""The steps of a trial in which each object owns a ConfigMap, a Service and a Deployment."""

import asyncio
import compileall
import contextlib
import time
from collections.abc import AsyncIterator
from pathlib import Path

import attrs

import reconcilekit
from benchmarks.ipc.pass_counts import PassCounts, new_pass_counts
from benchmarks.ipc.pipes import POLL
from benchmarks.ipc.process import Process, operator_process
from benchmarks.kinds import site_children
from benchmarks.kinds.site_children import CHILD_VERSIONS, Body, children_path
from benchmarks.kinds.sites import SharedSites, Sites
from benchmarks.parameters import KOPF, RELEASED, TrialFailed
from benchmarks.trials.base import Trial
from benchmarks.trials.released import released_library
from reconcilekit import Key
from reconcilekit.concurrency import background_tasks

_LOOK_SECONDS = 0.05
_MOST_QUIET_LOAD = 0.1
_SET_UPS_AT_ONCE = 16

# The resourceVersion of each Site and child, by its plural and name.
Versions = dict[tuple[str, str], str]


@attrs.frozen(kw_only=True)
class Usage:
    """What one phase took."""

    seconds: float
    cpu_seconds: float
    writes_an_object: float
    resident_megabytes: float
    peak_megabytes: float


@attrs.frozen
class SiteProcess:
    """The running operator of a `SiteTrial`."""

    process: Process
    pass_counts: PassCounts

    async def last_busy_at(self, *, quiet_seconds: float) -> float:
        """Returns once it has had no pass, and used next to no CPU, for so long."""
        busy_at = time.monotonic()
        while time.monotonic() - busy_at < quiet_seconds:
            cpu_seconds, passes = self.process.cpu_seconds(), self.pass_counts.read()
            await asyncio.sleep(_LOOK_SECONDS)
            load = (self.process.cpu_seconds() - cpu_seconds) / _LOOK_SECONDS
            if load > _MOST_QUIET_LOAD or self.pass_counts.read() != passes:
                busy_at = time.monotonic()
        return busy_at


def check_children(sites: list[Body], children: dict[str, list[Body]]) -> None:
    """Fails unless each Site has its status, and exactly their children exist, as wanted."""
    left = {
        (plural, one["metadata"]["name"]): one for plural in children for one in children[plural]
    }
    for site in sites:
        name = site["metadata"]["name"]
        if not site_children.has_status(site):
            raise TrialFailed(f"sites/{name} has a wrong status: {site.get('status')}")
        for plural, wanted in site_children.children_of(site).items():
            if not site_children.is_as_wanted(left.pop((plural, name), None), wanted):
                raise TrialFailed(f"{plural}/{name} is missing or wrong")
    if strays := [key for key, one in left.items() if "ownerReferences" in one["metadata"]]:
        raise TrialFailed(f"{'/'.join(strays[0])} is a child that no Site wants")


@attrs.define
class SiteTrial(Trial):
    """A trial that measures the time, CPU, writes and memory of an operator with children."""

    kind_class = Sites

    @property
    def namespace(self) -> str:
        assert isinstance(self.cluster.kind, Sites)
        return self.cluster.kind.namespace

    @property
    def keys(self) -> list[Key]:
        return [Key(self.namespace, site_children.site_name(n)) for n in range(self.setup.objects)]

    @property
    def most_at_once(self) -> int:
        """Not measured: a pass reports only its end."""
        return 0

    def check_backlog(self, probe: Key, backlog: int) -> None:
        """There are no probes."""

    async def create_sites(self) -> None:
        await self.cluster.request(
            "POST", "/api/v1/namespaces", {"metadata": {"name": self.namespace}}
        )
        await self.create(self.keys)

    @contextlib.asynccontextmanager
    async def started_operator(self, phase: str) -> AsyncIterator[tuple[SiteProcess, Usage]]:
        """Waits for the other contenders' turns. Then starts the operator, and lets it settle."""
        await self.turn.let_others_go()
        module = f"benchmarks.{'kopf' if self.contender == KOPF else 'operators'}.usual"
        ours = contextlib.nullcontext(Path(reconcilekit.__file__).parents[1])
        with (
            released_library() if self.contender == RELEASED else ours as folder,
            new_pass_counts(self.setup.objects) as pass_counts,
        ):
            # An installed library is compiled, so no start must pay for that.
            compileall.compile_dir(folder / "reconcilekit", quiet=1)

            def check_import(_: float, *, library: str) -> None:
                if not Path(library).is_relative_to(folder):
                    raise TrialFailed(f"the operator imported {library}, which is not in {folder}")

            arguments = [self.namespace, str(self.setup.workers), str(pass_counts.path)]
            writes, began = await self._writes_at_rest(), time.monotonic()
            async with operator_process(
                module, arguments, self.kubeconfig, check_import, first_on_path=folder
            ) as process:
                running, passes = SiteProcess(process, pass_counts), bytes(self.setup.objects)
                yield running, await self._settle(phase, running, passes, began, 0.0, writes)

    async def poll(self, running: SiteProcess) -> Usage:
        """Orders one more pass on every object."""
        writes, passes = await self._count_writes(), running.pass_counts.read()
        running.process.reset_peak()
        began, cpu_seconds = time.monotonic(), running.process.cpu_seconds()
        running.process.order(POLL)
        return await self._settle("poll", running, passes, began, cpu_seconds, writes)

    async def _settle(
        self,
        phase: str,
        running: SiteProcess,
        passes_before: bytes,
        began: float,
        cpu_seconds_before: float,
        writes_before: int,
    ) -> Usage:
        process, objects = running.process, self.setup.objects
        await self.wait(
            phase, lambda: sum(map(int.__eq__, running.pass_counts.read(), passes_before))
        )
        await self.wait(f"{phase}, statuses", lambda: objects - len(self.cluster.done_at))
        ended = await running.last_busy_at(quiet_seconds=self.setup.window_seconds)
        return Usage(
            seconds=ended - began,
            cpu_seconds=process.cpu_seconds() - cpu_seconds_before,
            writes_an_object=(await self._count_writes() - writes_before) / objects,
            resident_megabytes=await process.resident_megabytes(),
            peak_megabytes=process.peak_megabytes(),
        )

    async def _count_writes(self) -> int:
        return await self.cluster.count_writes(CHILD_VERSIONS)

    async def _writes_at_rest(self) -> int:
        """A new API server writes some ConfigMaps and a Service of its own."""
        before, now = None, await self._count_writes()
        while now != before:
            await asyncio.sleep(self.setup.window_seconds / 2)
            before, now = now, await self._count_writes()
        return now

    async def checked_versions(self) -> Versions:
        """Fails unless every child and status is right."""
        sites = list((await self.cluster.read_all()).values())
        if len(sites) != self.setup.objects:
            raise TrialFailed(f"there are {len(sites)} Sites, and not {self.setup.objects}")
        children = {plural: await self._list(plural) for plural in CHILD_VERSIONS}
        check_children(sites, children)
        return {
            (plural, one["metadata"]["name"]): one["metadata"]["resourceVersion"]
            for plural, objects in (children | {"sites": sites}).items()
            for one in objects
        }

    async def check_unchanged(self, before: Versions) -> None:
        if changed := before.items() ^ (await self.checked_versions()).items():
            raise TrialFailed(f"there was nothing to do, but {'/'.join(min(changed)[0])} changed")

    async def check_drift_is_repaired(self) -> None:
        """Damages a child of each kind, each of another Site. Skipping must not hide that."""
        self.say("waiting for drift to be repaired")
        damage = {
            "configmaps": ("PATCH", {"data": {"index.html": "defaced"}}),
            "services": ("DELETE", None),
            "deployments": ("PATCH", {"spec": {"replicas": 7}}),
        }
        sites = await self.cluster.read_all()
        for key, (plural, (method, change)) in zip(self.keys, damage.items(), strict=False):
            path = children_path(plural, self.namespace)
            await self.cluster.request(method, f"{path}/{key.name}", change)
            wanted = site_children.children_of(sites[key])[plural]
            while not any(
                site_children.is_as_wanted(child, wanted)
                for child in await self._list(plural, f"?fieldSelector=metadata.name={key.name}")
            ):
                await asyncio.sleep(_LOOK_SECONDS)

    async def _list(self, plural: str, query: str = "") -> list[Body]:
        listed = await self.cluster.request("GET", children_path(plural, self.namespace) + query)
        return list(listed["items"])


@attrs.define
class SharedSiteTrial(SiteTrial):
    """A `SiteTrial` over Sites and children that the driver makes once for all contenders."""

    kind_class = SharedSites

    async def create_settled_sites(self) -> None:
        """Leaves what a first run would have, unless another contender's trial already has."""
        if await self.cluster.read_all():
            return
        await self.create_sites()
        remaining = iter((await self.cluster.read_all()).items())

        async def settle_remaining() -> None:
            for key, site in remaining:
                for plural, child in site_children.children_of(site).items():
                    path = f"{children_path(plural, self.namespace)}/{key.name}"
                    await self.cluster.request(
                        "PATCH",
                        f"{path}?{site_children.APPLY_QUERY}",
                        child,
                        headers=site_children.APPLY_HEADERS,
                    )
                status = site_children.status_of(site, since=site["metadata"]["creationTimestamp"])
                path = f"{self.cluster.kind.watch_path}/{key.name}/status"
                await self.cluster.request("PATCH", path, {"status": status})

        async with background_tasks(wait=True) as tasks:
            for _ in range(_SET_UPS_AT_ONCE):
                tasks.start_soon(settle_remaining)
            await self.wait_done("making the children", self.keys)
