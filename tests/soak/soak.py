"""Three replicas, their clusters, and the rounds that they are put through."""

import collections
import contextlib
import functools
import math
import random
import signal
import time

import anyio

from reconcilekit.concurrency import background_tasks
from reconcilekit.testing import ControlPlane, FaultProxy
from tests.soak import checks
from tests.soak.cluster import connect
from tests.soak.faults import Faults
from tests.soak.members import NAMES, Member
from tests.soak.replica import Replica
from tests.soak.tokens import HOME_RULES, MEMBER_RULES, Tokens, replace_file
from tests.soak.workload import HomeWorkload, Workload
from tests.support.gadgets import Gadget
from tests.support.journal import violations

# A silent watch is replaced within 115 s, and the longest pause of a watch is 30 s.
RECOVERY_SECONDS = 180
# Less than any watch lasts, so that a deaf one is seldom saved by its renewal.
PROBE_SECONDS = 45


class Soak:
    def __init__(self, workloads, replicas, members, faults, records, by):
        self.workloads = workloads
        """By cluster. Home is `""`, and comes first."""
        self.replicas = replicas
        self.struck = collections.Counter()
        self._members = members
        self._by = by
        self._faults = faults
        self._records = records

    async def disturb(self, names, rng):
        """Lets these faults overlap while objects change. Returns when all are over."""
        is_over = anyio.Event()

        async def strike(name, rng):
            await anyio.sleep(rng.uniform(0.2, 0.7 * len(names)))
            if await getattr(self._faults, name)(rng):
                self.struck[name] += 1

        async with background_tasks(wait=True) as writers:
            for workload in self.workloads.values():
                writers.start_soon(workload.churn, is_over)
            async with background_tasks(wait=True) as faults:
                for name in names:
                    faults.start_soon(strike, name, random.Random(rng.random()))
            # Some changes must meet watches that have just been hit.
            await anyio.sleep(1)
            is_over.set()

    async def settle(self, patience=RECOVERY_SECONDS):
        """What is still wrong once so many seconds have brought no progress. It only reads."""
        fewest, progressed_at, pause = math.inf, time.monotonic(), 0.5
        while True:
            await anyio.sleep(pause)
            began = time.monotonic()
            found = checks.audit(*await self._observe())
            if len(found) < fewest:
                fewest, progressed_at = len(found), began
            if not found or began - progressed_at > patience:
                return found
            # Looking must leave a slow machine time for the work.
            pause = min(max(0.25, 2 * (time.monotonic() - began), (began - progressed_at) / 5), 10)

    async def probe(self, patience=PROBE_SECONDS):
        """Is it still listening? No fault or restart is at hand to make up for a lost event."""
        await self._sweep()
        for workload in self.workloads.values():
            await workload.probe()
        return await self.settle(patience)

    async def finish(self):
        """Stops the replicas, and judges all that they did."""
        for replica in self.replicas:
            await replica.end(signal.SIGTERM)
        crashes = [line for replica in self.replicas for line in replica.findings]
        return crashes + violations(self.journals)

    @property
    def journals(self):
        return [journal for replica in self.replicas for journal in replica.journals]

    async def _sweep(self):
        """Deletes the copies that were let go when their member left. No later one is excused."""
        if returned := [one for one in self._members if one.has_been_away]:
            home, states = await self._observe()
            for member in returned:
                for name in checks.strays(home, member.name, states[member.name]):
                    await member.cluster.call("DELETE", f"configmaps/{name}", accept=[404])
                member.has_been_away = False

    async def _observe(self):
        states = {name: await self._state_of(name) for name in self.workloads}
        for replica in self.replicas:
            versions = await replica.ask("versions") or {}
            for name, state in states.items():
                state.caches[replica.name] = versions.get(name)
        return states.pop(""), states

    async def _state_of(self, name):
        workload = self.workloads[name]
        maps = await workload.cluster.by_name("configmaps")
        copies = {key: maps.pop(key) for key in list(maps) if key.startswith(checks.COPY)}
        secrets = "secrets?labelSelector=argocd.argoproj.io/secret-type"
        return checks.State(
            names=set(workload.names),
            gadgets=await workload.cluster.by_name("gadgets"),
            children=maps,
            copies=copies,
            secrets={} if name else await workload.cluster.by_name(secrets),
            records={one.name for one in (self._records / name).iterdir() if one.is_file()},
            caches={},
            holders=self._holders(name),
            has_been_away=any(one.has_been_away for one in self._members if one.name == name),
        )

    def _holders(self, cluster):
        everyone, is_by_cluster = len(self.replicas), self._by == "cluster"
        if cluster:
            return dict.fromkeys(["gadgets", "configmaps"], 1 if is_by_cluster else everyone)
        # By cluster, a child at home does not tell its owner's slot.
        return {"gadgets": 1, "configmaps": everyone if is_by_cluster else 1, "secrets": everyone}


def home_plane():
    # Children are served from etcd, because the watch cache keeps a history of its own.
    return ControlPlane(api_server_flags=["--watch-cache-sizes=configmaps#0"])


@contextlib.asynccontextmanager
async def soaking(
    plane, member_plane, folder, *, seed, objects, lease_duration, by="cluster", plants=()
):
    """`objects` are at home, and each member has a tenth as many."""
    async with background_tasks(wait=True) as installing:
        for one in (plane, member_plane):
            installing.start_soon(one.install, Gadget)
    namespace = plane.create_namespace()
    records, token_file = folder / "records", folder / "token"
    for name in NAMES:
        (records / name).mkdir(parents=True)
    # Not --namespace, which would hold for the members too.
    flags = ["--selector", f"soak={namespace}", "--lease-namespace", namespace]
    flags += ["--lease-duration", str(lease_duration)]
    variables = {"RECORDS": str(records), "FLEET": namespace, "BY": by, "PLANTS": " ".join(plants)}
    async with contextlib.AsyncExitStack() as stack:
        enter = stack.enter_async_context
        cluster = await enter(connect(plane, namespace))
        tokens = Tokens(cluster, functools.partial(replace_file, token_file))
        stack.callback(token_file.unlink, missing_ok=True)
        await tokens.set_up(in_namespace=HOME_RULES, everywhere=MEMBER_RULES)
        members = []
        for name in NAMES:
            its = await enter(connect(member_plane, member_plane.create_namespace()))
            members.append(Member(name, cluster, its, await enter(FaultProxy(member_plane))))
        replicas = []
        for name in ("steady", "second", "third"):
            replica = Replica(
                name,
                await enter(FaultProxy(plane)),
                folder=folder,
                token_file=token_file,
                flags=flags,
                variables=variables,
            )
            await replica.start()
            stack.push_async_callback(replica.end, signal.SIGKILL)
            replicas.append(replica)
        tasks = await enter(background_tasks())
        workloads = {"": HomeWorkload(cluster, random.Random(seed), tasks, namespace, members)}
        for member in members:
            await member.set_up()
            rng = random.Random(f"{seed} {member.name}")
            workloads[member.name] = Workload(member.cluster, rng, tasks, namespace)
        for name, workload in workloads.items():
            await workload.populate(objects // 10 if name else objects)
        faults = Faults(cluster, tokens, replicas, members, lease_duration)
        yield Soak(workloads, replicas, members, faults, records, by)
