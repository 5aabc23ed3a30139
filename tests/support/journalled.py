"""An operator that keeps a journal: `reconcilekit run tests.support.journalled`.

The variable JOURNAL names the file. Each line on stdin is an order, and the first, whatever it
says, lets it start:

    hold     passes stay open before their writes
    release  they go on
    freeze   the next pass stops the process with SIGSTOP, just before its write
"""

import os
import signal
import sys
import threading
from pathlib import Path

import anyio

import reconcilekit as rk
from tests.support.gadgets import QUICK_RETRIES, Gadget
from tests.support.journal import Journal
from tests.support.processes import SLOTS

journal = Journal(Path(os.environ["JOURNAL"]))
last_order = None


class Counter(rk.Reconciler[Gadget]):
    """Writes in both ways: through `ctx.client`, and with the status that is saved at the end."""

    async def reconcile(self, gadget, ctx):
        seen = int(gadget.status.note or 0)
        with journal.noting_pass(rk.Key.of(gadget), seen) as number:
            gadget.status.observed_generation = gadget.metadata.generation
            # Long enough that an owner too many is soon caught.
            await anyio.sleep(0.25)
            while last_order == "hold":
                await anyio.sleep(0.02)
            if last_order == "freeze":
                freeze()
            await ctx.client.patch_status(gadget, {"note": str(seen + 1)})
            journal.note("stored", id=number, count=seen + 1)


def freeze():
    """From inside a pass, so that on waking its write comes before any timer has had a turn."""
    global last_order
    last_order = None
    journal.note("frozen")
    signal.raise_signal(signal.SIGSTOP)


def take_orders(orders):
    global last_order
    for line in orders:
        last_order = line.decode().strip()
    os._exit(1)  # The test has gone.


journal.note_writes()
manager = rk.Manager(sharding=rk.Sharding(group="unnamed", by=rk.by_object, slots=SLOTS))
manager.add(Counter(), workers=2 * SLOTS, backoff=QUICK_RETRIES)

# Unbuffered, because a thread that holds a buffer's lock aborts the interpreter's exit.
stdin = sys.stdin.buffer.raw
stdin.readline()
threading.Thread(target=take_orders, args=[stdin], daemon=True).start()
