"""Real operator processes that keep journals, and steady edits for them to work on."""

import collections
import contextlib
import itertools
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import anyio
from kubernetes_asyncio.client import V1Lease

from reconcilekit.concurrency import background_tasks
from reconcilekit.coordination.formats import decode_table, slot_of
from reconcilekit.coordination.transport import STATE_ANNOTATION
from tests.support.gadgets import Gadget, gadget
from tests.support.journal import Journal, violations
from tests.support.journalled import SLOTS
from tests.support.waiting import eventually

OPERATOR = "tests.support.journalled"
GROUP = "faults"
SHARDED = ("--shard-group", GROUP)
ELECTED = ("--leader-election", GROUP)
ALONE = ("--shard-group", "")

_LEASE_DURATION = 3
_EDITS_A_SECOND = 16


def _one_key_in_each_slot(namespace):
    """So that every move of a slot moves an object."""
    keys = {}
    for key in (f"{namespace}/gadget-{number}" for number in itertools.count()):
        keys.setdefault(slot_of(key, SLOTS), key)
        if len(keys) == SLOTS:
            break
    return set(keys.values())


class Process:
    def __init__(self, identity, journal, flags, library):
        self.identity = identity
        self.journal = journal
        self.log = journal.path.with_suffix(".log")
        env = {name: text for name, text in os.environ.items() if "RECONCILEKIT" not in name}
        if library:
            env["PYTHONPATH"] = str(library)
        command = [sys.executable, "-m", "reconcilekit", "run", OPERATOR]
        with self.log.open("wb") as log:
            self._popen = subprocess.Popen(
                [*command, "--identity", identity, *flags],
                cwd=Path(__file__).parents[2],
                env=env | {"JOURNAL": str(journal.path)},
                stdin=subprocess.PIPE,
                stderr=log,
                bufsize=0,
                process_group=0,  # If the test is killed, the system ends a frozen orphan.
            )

    @property
    def is_alive(self):
        return self._popen.poll() is None

    def order(self, order):
        self._popen.stdin.write(f"{order}\n".encode())

    def open_keys(self):
        return {one.key for one in self.journal.passes() if one.is_open}

    def keys_since(self, moment):
        return {one.key for one in self.journal.passes() if one.began_at > moment}

    def has_logged(self, text):
        return text in self.log.read_text()

    async def wait_running(self):
        """On a busy machine, imports alone can use up the time that a handover is given."""
        await eventually(lambda: self.has_logged('"running"') or not self.is_alive, timeout=120)
        assert self.is_alive

    async def stop(self):
        self._popen.terminate()
        await eventually(lambda: not self.is_alive)
        assert self._popen.returncode == 0

    def kill(self):
        if self.is_alive:
            self._popen.kill()
            self._popen.wait()
            self.journal.note("killed")
        self._popen.stdin.close()

    async def freeze(self):
        self.order("freeze")
        await eventually(lambda: any(one.was_frozen for one in self.journal.passes()))

    def wake(self):
        self._popen.send_signal(signal.SIGCONT)


class Fleet:
    def __init__(self, client, namespace, kubeconfig, folder):
        self.processes = []
        self.keys = _one_key_in_each_slot(namespace)
        self._client = client
        self._namespace = namespace
        self._kubeconfig = kubeconfig
        self._folder = folder

    def prepare(self, identity, mode=SHARDED, *, kubeconfig=None, library=None):
        """A process that does its imports, and then waits for the order to start.

        `library` is a folder that holds another version of reconcilekit.
        """
        flags = [
            *mode,
            *("--kubeconfig", kubeconfig or self._kubeconfig),
            *("--namespace", self._namespace, "--lease-namespace", self._namespace),
            *("--lease-duration", str(_LEASE_DURATION)),
        ]
        journal = Journal(self._folder / f"{len(self.processes)}-{identity}.jsonl")
        self.processes.append(process := Process(identity, journal, flags, library))
        return process

    def start(self, identity, mode=SHARDED, **options):
        process = self.prepare(identity, mode, **options)
        process.order("start")
        return process

    def close(self):
        for process in self.processes:
            process.kill()
            # Shown only if the test fails.
            print(f"--- {process.log}\n{process.log.read_text()}")

    async def create_objects(self):
        for key in self.keys:
            await self._client.create(gadget(*key.split("/")))

    @contextlib.asynccontextmanager
    async def steady_edits(self):
        is_over = False

        async def edit():
            for size, key in enumerate(itertools.cycle(self.keys), 2):
                if is_over:
                    return
                await self._client.patch(gadget(*key.split("/")), {"spec": {"size": size}})
                await anyio.sleep(1 / _EDITS_A_SECOND)

        # Not cancelled, or an edit could land after the last check.
        async with background_tasks(wait=True) as tasks:
            tasks.start_soon(edit)
            yield
            is_over = True

    async def holders(self):
        """The identity in each Lease that somebody holds, oldest first."""
        leases = await self._client.list(V1Lease, namespace=self._namespace)
        leases.sort(key=lambda one: (one.metadata.creation_timestamp, one.metadata.name))
        return [one.spec.holder_identity for one in leases if one.spec.holder_identity]

    async def table(self):
        name = f"{GROUP}.shards"
        lease = await self._client.get_or_none(V1Lease, name, namespace=self._namespace)
        return lease and decode_table(lease.metadata.annotations[STATE_ANNOTATION], name)

    def keys_of(self, identity, table, column):
        slots = {slot for slot, one in enumerate(column) if table.members.get(one) == identity}
        return {key for key in self.keys if slot_of(key, len(column)) in slots}

    async def wait_shared(self, *processes, since=None):
        """Until just these share the slots evenly, and each has made passes on all of its own.

        Those passes must be new, unless `since` says otherwise.
        """
        since = time.clock_gettime(time.CLOCK_MONOTONIC) if since is None else since
        for process in processes:
            await process.wait_running()

        async def is_shared():
            assert all(one.is_alive for one in processes)
            table = await self.table()
            if not table or table.wanted != table.holders:
                return False
            counts = collections.Counter(table.holders).values()
            return (
                sorted(table.members.values()) == sorted(one.identity for one in processes)
                and min(counts) == len(table.holders) // len(processes)
                and all(
                    self.keys_of(one.identity, table, table.holders) <= one.keys_since(since)
                    for one in processes
                )
            )

        await eventually(is_shared, every=0.1)

    async def wait_reconciled(self):
        async def is_reconciled():
            gadgets = await self._client.list(Gadget, namespace=self._namespace)
            done = [one.status.observed_generation == one.metadata.generation for one in gadgets]
            return done == [True] * len(self.keys)

        await eventually(is_reconciled, every=0.1)

    def violations(self):
        return violations(one.journal for one in self.processes)

    async def check(self):
        await self.wait_reconciled()
        assert not (found := self.violations()), "\n".join(found)
        for process in self.processes:
            assert not process.has_logged("Traceback"), process.log
