"""Random creates, edits, deletes and re-creates, and damage to children."""

import itertools

import anyio

from reconcilekit.concurrency import background_tasks

_WRITES_A_SECOND = 10
# They get many edits, so that passes are under way on them whenever a slot moves.
_HOT_OBJECTS = 10


class Workload:
    """Each write of a spec has a larger `size` than any before it, whichever object it is for."""

    def __init__(self, cluster, rng, tasks):
        self.names = []
        self.changes = 0
        self._cluster = cluster
        self._rng = rng
        self._tasks = tasks
        self._numbers = itertools.count(1)
        self._returning = set()

    async def populate(self, count):
        self.names = [f"gadget-{next(self._numbers)}" for _ in range(count)]
        waiting = iter(self.names)

        async def create_some():
            for name in waiting:
                await self._create(name)

        async with background_tasks(wait=True) as tasks:
            for _ in range(4):
                tasks.start_soon(create_some)

    async def churn(self, until):
        """Never cancel it, or a write could land after the audit."""
        changes = [self._remove_child, self._spoil_child, self._replace, self._recreate, self._edit]
        while not until.is_set():
            change = self._rng.choices(changes, weights=[1, 1, 1, 1, 6])[0]
            is_hot = change != self._replace and self._rng.random() < 0.3
            await self._make(
                change, self._rng.choice(self.names[: _HOT_OBJECTS if is_hot else None])
            )
            await anyio.sleep(1 / _WRITES_A_SECOND)

    async def probe(self):
        """Some of each change, on separate objects, so that none makes up for another."""
        changes = [self._remove_child, self._edit, self._spoil_child, self._replace, self._recreate]
        names = iter(self._rng.sample(self.names, 6 * len(changes)))
        for change in changes:
            for name in itertools.islice(names, 6):
                await self._make(change, name)

    async def _make(self, change, name):
        if name not in self._returning:
            await change(name)
            self.changes += 1

    async def _create(self, name):
        head = {"apiVersion": "runtime.example.com/v1", "kind": "Gadget"}
        gadget = head | {"metadata": {"name": name}, "spec": {"size": next(self._numbers)}}
        await self._cluster.call("POST", "gadgets", gadget, accept=[409])

    async def _edit(self, name):
        await self._cluster.call(
            "PATCH", f"gadgets/{name}", {"spec": {"size": next(self._numbers)}}
        )

    async def _replace(self, name):
        """By a name never used, so that whatever is kept for each key grows."""
        await self._cluster.call("DELETE", f"gadgets/{name}", accept=[404])
        self.names[self.names.index(name)] = successor = f"gadget-{next(self._numbers)}"
        await self._create(successor)

    async def _recreate(self, name):
        async def create_when_gone():
            pauses = itertools.chain([0.05] * 10, itertools.repeat(1))
            while await self._cluster.call("GET", f"gadgets/{name}", accept=[404]):
                await anyio.sleep(next(pauses))
            await self._create(name)
            self._returning.remove(name)

        self._returning.add(name)
        await self._cluster.call("DELETE", f"gadgets/{name}", accept=[404])
        self._tasks.start_soon(create_when_gone)

    async def _remove_child(self, name):
        await self._cluster.call("DELETE", f"configmaps/{name}", accept=[404])

    async def _spoil_child(self, name):
        spoilt = {"data": {"size": "spoilt"}}
        await self._cluster.call("PATCH", f"configmaps/{name}", spoilt, accept=[404])
