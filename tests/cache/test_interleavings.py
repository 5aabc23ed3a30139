"""Drives an informer by hand through any order of writes, responses, events and lists."""

import itertools
import json
import operator
import types

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import reconcilekit as rk
from reconcilekit import concurrency
from reconcilekit.api.discovery import ApiResource
from reconcilekit.api.write import Write
from reconcilekit.cache import client as responses
from reconcilekit.cache.informer import SharedInformer
from reconcilekit.cache.reflector import ListWatch
from reconcilekit.cache.relist import Listing
from reconcilekit.concurrency import Notifier
from reconcilekit.model.selector import Selector

THINGS = ApiResource("example.com/v1", "Thing", "things", namespaced=True, has_status=True)
BY_SPEC = rk.Index(
    rk.Untyped.of("example.com/v1", "Thing"), by=lambda thing: str(thing["spec"] % 2)
)
KEYS = [rk.Key("space", "a"), rk.Key("space", "b")]
keys = st.sampled_from([KEYS[0], *KEYS])
edits = st.sampled_from(["spec", "status", "label", "delete"])


def encoded(document):
    return json.dumps(document).encode()


def body_of(entry):
    return entry and entry.body


def stamped(document, version):
    return {**document, "metadata": {**document["metadata"], "resourceVersion": str(version)}}


class Interleavings(RuleBasedStateMachine):
    @initialize(selector=st.sampled_from([None, "on=yes"]))
    def start(self, selector):
        list_watch = ListWatch(None, THINGS.api_version, "Thing", Selector.parse(selector), False)
        self.informer = SharedInformer(list_watch, THINGS, Notifier())
        self.store = self.informer.store
        # The reflector is never started, since the rules below stand in for it.
        self.informer.change_namespaces([""], (), types.SimpleNamespace(start_soon=lambda *_: None))
        self.reflector, self.relister = self.informer.reflector(""), self.informer.relister("")
        self.informer.indexes.append(BY_SPEC)
        self.informer.subscribers.append(self.hear)
        # An informer only logs what a subscriber raises, which would hide a failed check.
        self.informer._tell = operator.call
        # A version is a place in this list of (key, state).
        self.history = [(None, None), (None, None)]
        self.foreign, self.reentered = set(), set()
        self.replies, self.listing, self.commit = [], None, None
        self.floor = dict.fromkeys(KEYS, 0)
        self.heard, self.deltas = {}, []
        # The versions that responses have shown, and those of them that our writes made.
        self.shown, self.written = set(), set()
        self.begin_list()
        self.finish_list()
        self.reflector.has_synced = True

    @property
    def now(self):
        return len(self.history) - 1

    def state(self, key, version):
        return next((doc for at, doc in reversed(self.history[: version + 1]) if at == key), None)

    def visible(self, key, version):
        doc = self.state(key, version)
        return doc if doc and self.informer.selector.matches(doc["metadata"]["labels"]) else None

    def edit(self, key, what, status_field):
        version, old = self.now + 1, self.state(key, self.now)
        if old is None:
            metadata = {**key._asdict(), "uid": f"u{version}", "labels": {"on": "yes"}}
            new = {"apiVersion": "example.com/v1", "kind": "Thing", "metadata": metadata}
            new |= {"spec": 0, "status": {"ours": 0, "theirs": 0}}
        elif what == "delete":
            new = None
        elif what == "label":
            on = "no" if old["metadata"]["labels"]["on"] == "yes" else "yes"
            new = {**old, "metadata": {**old["metadata"], "labels": {"on": on}}}
            if on == "yes" and self.informer.selector:
                self.reentered.add(old["metadata"]["uid"])
        elif what == "status":
            new = {**old, "status": {**old["status"], status_field: version}}
        else:
            new = {**old, "spec": version}
        self.history.append((key, new and stamped(new, version)))

    def hear(self, delta):
        old, new = delta.old, delta.new
        if body_of(self.heard.get(delta.key)) != body_of(old):
            # It starts from what a response showed, which only a list can have skipped.
            assert self.informer.lists > 1
            assert old is None or int(old.resource_version) in self.shown
        if old and new:
            assert int(old.resource_version) < int(new.resource_version)
        elif old and self.informer.watches_namespace(delta.key.namespace):
            since = [
                self.visible(delta.key, at) for at in range(int(old.resource_version), self.now + 1)
            ]
            assert None in since
        if not delta.superseded:
            self.heard[delta.key] = delta.new
        self.deltas.append(delta)
        if delta.echo_of and delta.echo_of.is_status_or_finalizer:
            assert int(delta.new.resource_version) not in self.foreign

    def has_heard_the_end_of(self, version):
        """Whether whoever relies on that state has been woken since."""
        key, _ = self.history[version]
        deltas = [delta for delta in self.deltas if delta.key == key]
        if self.visible(key, version):
            return any(delta.old and delta.old.resource_version == str(version) for delta in deltas)
        return any(not one.old and int(one.new.resource_version) > version for one in deltas)

    @rule(key=keys, what=edits)
    def foreign_write(self, key, what):
        self.edit(key, what, "theirs")
        self.foreign.add(self.now)

    @rule(key=keys, what=edits | st.just("nothing"), locked=st.booleans(), at_once=st.booleans())
    def own_write(self, key, what, locked, at_once):
        old = self.state(key, self.now)
        if old is None:
            write = Write(THINGS, key, "create", {"spec": 0})
        elif what == "delete":
            write = Write(THINGS, key, "delete", {})
        else:
            lock = {"resourceVersion": old["metadata"]["resourceVersion"]} if locked else {}
            to_status = what in ("status", "nothing")
            body = {"status": {"ours": 1}} if to_status else {"spec": 1}
            subresource = "status" if to_status else ""
            write = Write(THINGS, key, "patch", {**body, "metadata": lock}, subresource=subresource)
        pending = responses.before_write(self.informer, write, None)
        if old is None or what != "nothing":
            self.edit(key, what, "ours")
        reply = self.state(key, self.now) or {"details": {"uid": old["metadata"]["uid"]}}
        # To a watch, leaving the selector looks like the deletion that it is waiting for.
        is_ambiguous = write.verb == "delete" and old["metadata"]["uid"] in self.reentered
        self.replies.append((pending, write, reply, 0 if is_ambiguous else self.now))
        if at_once:
            self.answer(-1, lost=False)

    @precondition(lambda self: self.replies)
    @rule(which=st.integers(0, 3), lost=st.booleans())
    def answer(self, which, lost):
        pending, write, reply, version = self.replies.pop(which % len(self.replies))
        if lost:
            responses.on_error(self.informer, pending, rk.Unreachable("cut"))
        else:
            self.shown.add(int(reply.get("metadata", {}).get("resourceVersion", 0)))
            responses.on_response(self.informer, pending, write, encoded(reply))
            if pending.resource_version:
                self.written.add(int(pending.resource_version))
        self.floor[write.key] = max(self.floor[write.key], version)

    @precondition(
        lambda self: self.listing is None and int(self.reflector.last_resource_version) < self.now
    )
    @rule(bookmark=st.booleans())
    def event(self, bookmark):
        version = int(self.reflector.last_resource_version) + 1
        key, _ = self.history[version]
        new = self.visible(key, version)
        if shown := new or self.visible(key, version - 1):
            kind = "MODIFIED" if new else "DELETED"
            self.informer.apply_event(encoded(stamped(shown, version)), kind)
        self.reflector.advance_to(str(version))
        if bookmark:
            self.informer.catch_up(self.reflector)

    @precondition(lambda self: self.listing is None)
    @rule()
    def begin_list(self):
        if self.reflector.last_resource_version:
            self.informer.catch_up(self.reflector)  # As the end of a watch does.
        self.listing = Listing(self.store.next_sequence(), str(self.now))

    @precondition(lambda self: self.listing)
    @rule(turns=st.integers(1, 4))
    def commit_part_of_list(self, turns):
        if self.commit is None:
            for key in KEYS:
                if doc := self.visible(key, int(self.listing.resource_version)):
                    self.relister.add(self.listing, self.informer.parse(encoded(doc)))
            self.commit = self.informer.commit_list(self.relister, self.listing).__await__()
        if len(list(itertools.islice(self.commit, turns))) < turns:
            self.listing = self.commit = None

    @precondition(lambda self: self.listing)
    @rule()
    def finish_list(self):
        while self.listing:
            self.commit_part_of_list(1)

    @rule(key=keys)
    def live_read(self, key):
        if doc := self.state(key, self.now):
            self.shown.add(int(doc["metadata"]["resourceVersion"]))
            responses.on_found(self.informer, encoded(doc), self.store.next_sequence())
        elif key in self.store.stale_keys:
            responses.on_absent(self.informer, key, str(self.now), self.store.next_sequence())
        assert key not in self.store.stale_keys or self.relister.applying_list_version

    @invariant()
    def no_read_is_older_than_our_last_write(self):
        for key in set(KEYS) - self.store.stale_keys.keys():
            entry = self.store.get(key)
            since = [self.visible(key, at) for at in range(self.floor[key], self.now + 1)]
            assert (entry and json.loads(entry.body)) in since

    @invariant()
    def indexes_agree_with_the_entries(self):
        for value in "01":
            entries = self.store.entries()
            filed = [one.key for one in entries if str(json.loads(one.body)["spec"] % 2) == value]
            assert sorted(self.store.indexes.keys(BY_SPEC, value, None)) == sorted(filed)

    def teardown(self):
        if not hasattr(self, "informer"):
            return
        while self.replies:
            self.answer(0, lost=False)
        self.finish_list()
        while int(self.reflector.last_resource_version) < self.now:
            self.event(bookmark=False)
        self.informer.catch_up(self.reflector)
        assert self.informer.writes.is_idle()
        assert not self.store._assumed
        for version in self.written:
            key, _ = self.history[version]
            is_current = self.visible(key, version) == self.visible(key, self.now)
            assert is_current or self.has_heard_the_end_of(version)
        for key in KEYS:
            entry = self.store.get(key)
            assert (entry and json.loads(entry.body)) == self.visible(key, self.now)
            assert self.heard.get(key) is entry
            self.live_read(key)


@pytest.fixture(autouse=True)
def pause_after_every_object(monkeypatch):
    monkeypatch.setattr(concurrency, "ITEMS_BETWEEN_LOOKS", 1)
    monkeypatch.setattr(concurrency, "TURN_SECONDS", 0)
    # So that of two changed objects in a list, one is packed.
    monkeypatch.setattr("reconcilekit.cache.relist.UNPACKED_BYTES", 300)


# These are async only because a Reflector's cancel scopes need a running loop.


async def test_any_order_ends_at_the_truth():
    run_state_machine_as_test(Interleavings, settings=settings(stateful_step_count=30))


@pytest.mark.parametrize("what", ["spec", "delete"])
@pytest.mark.parametrize("turns", range(9))
@pytest.mark.parametrize("key", KEYS)
async def test_a_late_response_at_any_point_of_storing_a_list(key, turns, what):
    world = Interleavings()
    world.start(selector=None)
    for one in KEYS:
        world.foreign_write(one, "spec")
        world.event(bookmark=False)
    world.own_write(key, "spec", locked=False, at_once=False)
    for one in KEYS:
        world.foreign_write(one, what)
    world.begin_list()
    world.commit_part_of_list(turns)
    before = world.store.get(key)
    is_stored = (before and json.loads(before.body)) == world.state(key, world.now)

    world.answer(0, lost=False)

    world.no_read_is_older_than_our_last_write()
    assert world.store.get(key) is before or not is_stored
    world.teardown()


def replacing_a_by_b(turns):
    world = Interleavings()
    world.start(selector=None)
    world.foreign_write(KEYS[0], "spec")
    world.event(bookmark=False)
    world.foreign_write(KEYS[0], "delete")
    world.foreign_write(KEYS[1], "spec")
    world.begin_list()
    world.commit_part_of_list(turns)
    return world


@pytest.mark.parametrize("turns", range(9))
async def test_a_list_removes_nothing_before_all_that_is_new_is_there(turns):
    world = replacing_a_by_b(turns)

    assert len(world.store)
    assert any(world.heard.values())
    world.teardown()


@pytest.mark.parametrize("turns", range(1, 9))
async def test_leaving_a_namespace_at_any_point_of_a_list_reports_all_as_deleted(turns):
    world = replacing_a_by_b(turns)

    world.informer.change_namespaces((), [""], None)

    assert not len(world.store)
    assert not any(world.heard.values())


@pytest.mark.parametrize("turns", range(1, 9))
async def test_a_list_does_not_bring_back_what_was_pruned_while_it_was_read(turns):
    world = replacing_a_by_b(turns)

    world.informer.shard_filter = types.SimpleNamespace(has=lambda entry: False)
    await world.informer.prune()
    world.finish_list()

    assert not len(world.store)
