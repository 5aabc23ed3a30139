"""Random creates, edits, deletes and re-creates, and damage to children."""

import itertools

import anyio

from reconcilekit.concurrency import background_tasks
from reconcilekit.scheduling.fairness import CLUSTER_LABEL
from tests.soak.checks import COPY

# They get many edits, so that passes are under way on them whenever a slot moves.
_HOT_OBJECTS = 10
_ONE_WITH_COPIES_IN = 4


class Workload:
    """That of one cluster. Each write of a spec has a larger `size` than any before it there."""

    writes_a_second = 2
    probes_of_each_change = 1

    def __init__(self, cluster, rng, tasks, run):
        self.names = []
        self.changes = 0
        self.cluster = cluster
        self._rng = rng
        self._tasks = tasks
        self._run = run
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
            await anyio.sleep(1 / self.writes_a_second)

    async def probe(self):
        """Some of each change, on separate objects, so that none makes up for another."""
        changes = [self._remove_child, self._edit, self._spoil_child, self._replace, self._recreate]
        names = iter(self._rng.sample(self.names, self.probes_of_each_change * len(changes)))
        for change in changes:
            for name in itertools.islice(names, self.probes_of_each_change):
                await self._make(change, name)

    async def _make(self, change, name):
        if name not in self._returning:
            await change(name)
            self.changes += 1

    async def _create(self, name):
        head = {"apiVersion": "runtime.example.com/v1", "kind": "Gadget"}
        metadata = {"name": name, "labels": self._labels(name)}
        gadget = head | {"metadata": metadata, "spec": self._spec(name)}
        await self.cluster.call("POST", "gadgets", gadget, accept=[409])

    def _labels(self, _):
        return {"soak": self._run}

    def _spec(self, _):
        return {"size": next(self._numbers)}

    async def _edit(self, name):
        await self.cluster.call("PATCH", f"gadgets/{name}", {"spec": self._spec(name)})

    async def _replace(self, name):
        """By a name never used, so that whatever is kept for each key grows."""
        await self.cluster.call("DELETE", f"gadgets/{name}", accept=[404])
        self.names[self.names.index(name)] = successor = f"gadget-{next(self._numbers)}"
        await self._create(successor)

    async def _recreate(self, name):
        async def create_when_gone():
            pauses = itertools.chain([0.05] * 10, itertools.repeat(1))
            while await self.cluster.call("GET", f"gadgets/{name}", accept=[404]):
                await anyio.sleep(next(pauses))
            await self._create(name)
            self._returning.remove(name)

        self._returning.add(name)
        await self.cluster.call("DELETE", f"gadgets/{name}", accept=[404])
        self._tasks.start_soon(create_when_gone)

    async def _remove_child(self, name):
        await self.cluster.call("DELETE", f"configmaps/{name}", accept=[404])

    async def _spoil_child(self, name):
        spoilt = {"data": {"size": "spoilt"}}
        await self.cluster.call("PATCH", f"configmaps/{name}", spoilt, accept=[404])


class HomeWorkload(Workload):
    """Some of its objects also have copies, in the members that their `spec.source` names."""

    writes_a_second = 10
    probes_of_each_change = 6

    def __init__(self, cluster, rng, tasks, run, members):
        super().__init__(cluster, rng, tasks, run)
        self._members = {one.name: one.cluster for one in members}
        self._places = {}

    async def churn(self, until):
        async with background_tasks(wait=True) as tasks:
            tasks.start_soon(super().churn, until)
            while not until.is_set():
                change = self._rng.choice([self._move_copies, self._remove_copy, self._spoil_copy])
                await self._make(change, self._rng.choice(self._with_copies()))
                await anyio.sleep(0.5)

    async def probe(self):
        await super().probe()
        changes = [self._remove_copy, self._spoil_copy, self._move_copies, self._move_copies]
        for change, name in zip(changes, self._rng.sample(self._with_copies(), 4), strict=True):
            await self._make(change, name)

    def _with_copies(self):
        return [name for name in self.names if name in self._places]

    def _labels(self, name):
        """The shard key follows from the name. An object with no copies has a key of its own."""
        members, number = list(self._members), int(name.rpartition("-")[2])
        key = members[number % len(members)] if name in self._places else name
        return super()._labels(name) | {CLUSTER_LABEL: key}

    def _spec(self, name):
        return super()._spec(name) | {"source": ",".join(self._places.get(name, ()))}

    async def _create(self, name):
        if self.names.index(name) % _ONE_WITH_COPIES_IN == 0:
            self._choose_other_places(name)
        await super()._create(name)

    def _choose_other_places(self, name):
        others = [one for one in self._members if one not in self._places.get(name, ())]
        self._places[name] = self._rng.sample(others, self._rng.randint(1, min(2, len(others))))

    async def _move_copies(self, name):
        self._choose_other_places(name)
        moved = {"spec": {"source": ",".join(self._places[name])}}
        # The other stream of changes may delete it meanwhile.
        await self.cluster.call("PATCH", f"gadgets/{name}", moved, accept=[404])

    async def _remove_copy(self, name):
        await self._damage_copy(name, "DELETE", None)

    async def _spoil_copy(self, name):
        await self._damage_copy(name, "PATCH", {"data": {"size": "spoilt"}})

    async def _damage_copy(self, name, method, body):
        if gadget := await self.cluster.call("GET", f"gadgets/{name}", accept=[404]):
            path = f"configmaps/{COPY}{gadget['metadata']['uid']}"
            await self._members[self._places[name][0]].call(method, path, body, accept=[404])
