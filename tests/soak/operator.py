"""The operator under soak: `reconcilekit run tests.soak.operator`.

A Gadget has a ConfigMap, which the garbage collector removes, and a record outside the cluster,
which only `finalize` removes. One at home may also have copies in members. The variables JOURNAL
and RECORDS say where to write, FLEET where the members' Secrets are, BY what to shard by, and
PLANTS which bugs to have. Each line on stdin is answered with a report on stdout.
"""

import asyncio
import collections
import contextlib
import gc
import json
import os
import sys
import threading
from pathlib import Path

import anyio
from kubernetes_asyncio.client import V1ConfigMap, V1ObjectMeta

import reconcilekit as rk
from tests.soak.checks import COPY
from tests.soak.plants import PLANTS
from tests.support.gadgets import FINALIZER, Gadget
from tests.support.journal import Journal

journal = Journal(Path(os.environ["JOURNAL"]))
records = Path(os.environ["RECORDS"])
# Long enough that two owners of an object would be at work together.
PASS_SECONDS = 0.02


class Keeper(rk.Reconciler[Gadget]):
    owns = (V1ConfigMap,)
    finalizer = FINALIZER

    async def reconcile(self, gadget, ctx):
        meta, size = gadget.metadata, gadget.spec.size
        with journal.noting_pass(f"{ctx.cluster}/{meta.name}", size) as number:
            await anyio.sleep(PASS_SECONDS)
            (records / ctx.cluster / meta.uid).touch()
            wanted = V1ConfigMap(metadata=V1ObjectMeta(name=meta.name), data={"size": str(size)})
            child = await ctx.client.get_or_none(V1ConfigMap, meta.name)
            owners = [one.uid for one in child.metadata.owner_references] if child else []
            if owners != [meta.uid] or child.data != wanted.data:
                await ctx.apply(wanted)
            await self.keep_copies(gadget, ctx)
            if gadget.status.observed_generation != meta.generation:
                gadget.status.observed_generation = meta.generation
                # The others are saved as the pass ends.
                if size % 2:
                    await ctx.save(gadget)
                    journal.note("stored", id=number, count=size)

    async def finalize(self, gadget, ctx):
        with journal.noting_pass(f"{ctx.cluster}/{gadget.metadata.name}", gadget.spec.size):
            await anyio.sleep(PASS_SECONDS)
            (records / ctx.cluster / gadget.metadata.uid).unlink(missing_ok=True)

    async def keep_copies(self, gadget, ctx):
        """An object in a member has none."""


class HomeKeeper(Keeper):
    name = "home"
    owns = (V1ConfigMap, rk.Watch(V1ConfigMap, in_fleet=True))
    prunes = (V1ConfigMap,)
    loop = None

    async def keep_copies(self, gadget, ctx):
        self.loop = asyncio.get_running_loop()
        places, data = gadget.spec.source, {"size": str(gadget.spec.size)}
        for member, labels in ctx.clusters().items() if places else ():
            if member in places.split(","):
                meta = V1ObjectMeta(name=COPY + gadget.metadata.uid, namespace=labels["namespace"])
                with contextlib.suppress(rk.ClusterUnavailable):  # Its return wakes us.
                    await ctx.apply(V1ConfigMap(metadata=meta, data=data), cluster=member)
        await ctx.prune(keep=[gadget.metadata.name])

    async def versions(self):
        """By cluster. They are read from the stores, since no pass sees all of them."""
        runtime, found = manager._runtime, collections.defaultdict(dict)

        def note(cluster, informers, resource=None):
            for informer in informers:
                for entry in informer.store.entries("" if cluster else os.environ["FLEET"]):
                    if resource or not entry.key.name.startswith(COPY):
                        path = f"{resource or informer.kind.lower() + 's'}/{entry.key.name}"
                        found[cluster][path] = entry.resource_version

        note("", [*runtime.clusters[""].informers, *runtime.fleet.provider.informers])
        for name, engagement in runtime.fleet.engagements.items():
            note(name, engagement.objects.informers())
            note(name, engagement.children.informers(), "copies")
        return found

    async def usage(self):
        gc.collect()
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        return {
            "resident KiB": pages * os.sysconf("SC_PAGE_SIZE") // 1024,
            "heap blocks": sys.getallocatedblocks(),
            "tasks": len(asyncio.all_tasks()),
            "threads": threading.active_count(),
            "sockets": sum(one.is_socket() for one in Path("/proc/self/fd").iterdir()),
        }


def answer(questions):
    """With null until its first pass. A thread, so that it also ends an operator that hangs."""
    for line in questions:
        report = getattr(keeper, line.decode().strip())
        asked = keeper.loop and asyncio.run_coroutine_threadsafe(report(), keeper.loop)
        if asked:
            asked.add_done_callback(lambda done: say(done.result()))
        else:
            say(None)
    os._exit(1)  # The soak has gone.


def say(report):
    with contextlib.suppress(BrokenPipeError):
        print(json.dumps(report), flush=True)


journal.note_writes()
keeper = HomeKeeper()
for plant in os.environ["PLANTS"].split():
    PLANTS[plant](keeper)
sharding = rk.Sharding(group="soak", by=getattr(rk, f"by_{os.environ['BY']}"))
manager = rk.Manager(sharding=sharding, fleet=rk.Fleet(namespace=os.environ["FLEET"]))
# A resync would make up for a lost event, and hide it.
manager.add(keeper, workers=4, resync=None)
manager.add(Keeper(), workers=4, resync=None, in_fleet=True)

# Unbuffered, because a thread that holds a buffer's lock aborts the interpreter's exit.
threading.Thread(target=answer, args=[sys.stdin.buffer.raw], daemon=True).start()
