"""An operator that keeps a journal: `reconcilekit run tests.support.journalled`.

The variable JOURNAL names the file. Each line on stdin is an order, and the first, whatever it
says, lets it start:

    hold     passes stay open before their writes
    release  they go on
    freeze   the next pass stops the process with SIGSTOP, just before its write

Released libraries run it too, so it and its imports use only the public API of the first release.
"""

import os
import signal
import sys
import threading
from pathlib import Path

import anyio
import attrs

import reconcilekit as rk
from tests.support.journal import Journal

SLOTS = 16

last_order = None


@attrs.define
class GadgetSpec:
    size: int = 1


@attrs.define
class GadgetStatus:
    observed_generation: int = 0
    note: str | None = None
    conditions: list[rk.Condition] = attrs.Factory(list)


@rk.resource(group="runtime.example.com", version="v1")
class Gadget(rk.Resource):
    """The kind of `tests.support.gadgets`, which imports private modules."""

    spec: GadgetSpec
    status: GadgetStatus = attrs.Factory(GadgetStatus)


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


manager = rk.Manager(sharding=rk.Sharding(group="unnamed", by=rk.by_object, slots=SLOTS))
manager.add(Counter(), workers=2 * SLOTS, backoff=rk.Backoff(first=0.01, cap=0.05))

# Without the variable, it is only being imported.
if "JOURNAL" in os.environ:
    print(f"The library is {rk.__file__}", file=sys.stderr)
    journal = Journal(Path(os.environ["JOURNAL"]))
    journal.note_writes()
    # Unbuffered, because a thread that holds a buffer's lock aborts the interpreter's exit.
    stdin = sys.stdin.buffer.raw
    stdin.readline()
    threading.Thread(target=take_orders, args=[stdin], daemon=True).start()
