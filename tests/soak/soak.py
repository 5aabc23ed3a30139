"""Three replicas, their cluster, and the rounds that they are put through."""

import collections
import contextlib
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
from tests.soak.replica import Replica
from tests.soak.tokens import Tokens
from tests.soak.workload import Workload
from tests.support.gadgets import Gadget
from tests.support.journal import violations

# A silent watch is replaced within 115 s, and the longest pause of a watch is 30 s.
RECOVERY_SECONDS = 180
# Less than any watch lasts, so that a deaf one is seldom saved by its renewal.
PROBE_SECONDS = 45


class Soak:
    def __init__(self, cluster, workload, replicas, faults, records):
        self.workload = workload
        self.replicas = replicas
        self.struck = collections.Counter()
        self._cluster = cluster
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
            writers.start_soon(self.workload.churn, is_over)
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
            found = checks.audit(await self._observe())
            if len(found) < fewest:
                fewest, progressed_at = len(found), began
            if not found or began - progressed_at > patience:
                return found
            # Looking must leave a slow machine time for the work.
            pause = min(max(0.25, 2 * (time.monotonic() - began), (began - progressed_at) / 5), 10)

    async def probe(self, patience=PROBE_SECONDS):
        """Is it still listening? No fault or restart is at hand to make up for a lost event."""
        await self.workload.probe()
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

    async def _observe(self):
        return checks.State(
            names=set(self.workload.names),
            gadgets=await self._cluster.by_name("gadgets"),
            children=await self._cluster.by_name("configmaps"),
            records={one.name for one in self._records.iterdir()},
            caches={one.name: await one.ask("versions") for one in self.replicas},
        )


def control_plane():
    # Children are served from etcd, because the watch cache keeps a history of its own.
    return ControlPlane(api_server_flags=["--watch-cache-sizes=configmaps#0"])


@contextlib.asynccontextmanager
async def soaking(plane, folder, *, seed, objects, lease_duration, plant=""):
    await plane.install(Gadget)
    namespace = plane.create_namespace()
    (records := folder / "records").mkdir()
    flags = ["--namespace", namespace, "--lease-namespace", namespace]
    flags += ["--lease-duration", str(lease_duration)]
    async with contextlib.AsyncExitStack() as stack:
        cluster = await stack.enter_async_context(connect(plane, namespace))
        tokens = Tokens(cluster, folder / "token")
        stack.callback(tokens.file.unlink, missing_ok=True)
        await tokens.set_up()
        replicas = []
        for name in ("steady", "second", "third"):
            replica = Replica(
                name,
                await stack.enter_async_context(FaultProxy(plane)),
                folder=folder,
                token_file=tokens.file,
                flags=flags,
                variables={"RECORDS": str(records), "PLANT": plant},
            )
            await replica.start()
            stack.push_async_callback(replica.end, signal.SIGKILL)
            replicas.append(replica)
        tasks = await stack.enter_async_context(background_tasks())
        workload = Workload(cluster, random.Random(seed), tasks)
        await workload.populate(objects)
        faults = Faults(cluster, tokens, replicas, lease_duration)
        yield Soak(cluster, workload, replicas, faults, records)
