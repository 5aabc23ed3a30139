"""The operator under soak: `reconcilekit run tests.soak.operator`.

A Gadget has a ConfigMap, which the garbage collector removes, and a record outside the cluster,
which only `finalize` removes. The variables JOURNAL and RECORDS say where to write, and PLANT names
a bug to have. Each line on stdin is answered with a report on stdout.
"""

import asyncio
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
    loop = cache = None

    async def reconcile(self, gadget, ctx):
        self.loop, self.cache = asyncio.get_running_loop(), ctx.cache
        meta, size = gadget.metadata, gadget.spec.size
        with journal.noting_pass(meta.name, size) as number:
            await anyio.sleep(PASS_SECONDS)
            (records / meta.uid).touch()
            wanted = V1ConfigMap(metadata=V1ObjectMeta(name=meta.name), data={"size": str(size)})
            child = await ctx.client.get_or_none(V1ConfigMap, meta.name)
            owners = [one.uid for one in child.metadata.owner_references] if child else []
            if owners != [meta.uid] or child.data != wanted.data:
                await ctx.apply(wanted)
            if gadget.status.observed_generation != meta.generation:
                gadget.status.observed_generation = meta.generation
                # The others are saved as the pass ends.
                if size % 2:
                    await ctx.save(gadget)
                    journal.note("stored", id=number, count=size)

    async def finalize(self, gadget, ctx):
        with journal.noting_pass(gadget.metadata.name, gadget.spec.size):
            await anyio.sleep(PASS_SECONDS)
            (records / gadget.metadata.uid).unlink(missing_ok=True)

    async def versions(self):
        return {
            f"{kind}/{one.metadata.name}": one.metadata.resource_version
            for kind, cls in {"gadgets": Gadget, "configmaps": V1ConfigMap}.items()
            for one in self.cache.list(cls)
        }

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
keeper = Keeper()
if plant := os.environ["PLANT"]:
    PLANTS[plant](keeper)
manager = rk.Manager(sharding=rk.Sharding(group="soak", by=rk.by_object))
# A resync would make up for a lost event, and hide it.
manager.add(keeper, workers=4, resync=None)

# Unbuffered, because a thread that holds a buffer's lock aborts the interpreter's exit.
threading.Thread(target=answer, args=[sys.stdin.buffer.raw], daemon=True).start()
