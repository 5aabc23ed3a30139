"""Runs a chart's hooks as helm does: by weight and name, each after the last has succeeded."""

import attrs

from ..journal import SYNC, Journal
from ..problems import Problem, Waiting
from ..render.manifests import Hook, Manifest
from ..resources import Item
from ..revisions import Run, State
from .apply import apply_object
from .jobs import JOB, POD, TTL, expires, state_of
from .keeping import is_kept
from .marks import check_claim, marked
from .order import CRD, NAMESPACE
from .plan import item_for
from .target import Target

_BEFORE = "before-hook-creation"
_POLICIES = {State.SUCCEEDED: "hook-succeeded", State.FAILED: "hook-failed"}


async def run_hooks(event: str, hooks: list[Hook], journal: Journal, target: Target) -> None:
    """Raises Waiting until all of this event have succeeded. Call it again, and it goes on."""
    due = [hook for hook in hooks if event in hook.events]
    due.sort(key=lambda hook: (hook.weight, hook.manifest["metadata"]["name"]))
    _retry_if_asked(event, journal)
    begun, failed = [], None
    for hook in due:
        item = await item_for(hook.manifest, target)
        begun.append(call := _Call(run_key(event, item), hook, item, journal, target))
        if await call.outcome() == State.FAILED:
            failed = item
            break
    if any(call.run.uid for call in begun):
        await journal.save()  # Before the objects that prove it are deleted.
        for call in reversed(begun):
            await call.tidy_up()
    if failed:
        # The object's own message is not repeated: it could quote a Secret.
        message = (
            f"The {event} hook {failed} has failed. Correct the chart or its values, or run the "
            f"hook again by changing the annotation {SYNC}."
        )
        raise Waiting(f"the hook {failed}", Problem("HookFailed", message))


def run_key(event: str, item: Item) -> str:
    return f"{event} {item}"


def _retry_if_asked(event: str, journal: Journal) -> None:
    runs = journal.current.hooks
    keys = [key for key in runs if key.startswith(f"{event} ")]
    if any(runs[k].state == State.FAILED and runs[k].sync != journal.requested_sync for k in keys):
        # What the failed one needs, such as its account, may have been tidied up.
        for key in keys:
            if runs[key].state == State.FAILED or key.split()[1] not in ("Job", "Pod"):
                del runs[key]


@attrs.frozen
class _Call:
    """One hook in one event."""

    key: str
    hook: Hook
    item: Item
    journal: Journal
    target: Target

    @property
    def run(self) -> Run:
        return self.journal.current.hooks[self.key]

    async def outcome(self) -> State:
        if self.key not in self.journal.current.hooks:
            await self._make_room()
            self.journal.current.hooks[self.key] = Run(state=State.RUNNING)
            if self.item.group_kind in (JOB, POD):
                await self.journal.save()  # After a crash, what is found there is this run's.
        run = self.run
        if run.state == State.RUNNING:
            live = await self.target.read(self.item)
            if run.uid is None:
                live = await self._apply(_without_expiry(self.hook.manifest), live)
                run.uid = live["metadata"]["uid"]
            # As in helm, one that somebody has removed counts as done.
            run.state = state_of(self.item, live) if live else State.SUCCEEDED
            run.sync = self.journal.requested_sync if run.state == State.FAILED else None
        if run.state == State.RUNNING:
            raise Waiting(f"{self.item} to finish, as a {self.key.split()[0]} hook")
        return run.state

    async def tidy_up(self) -> None:
        live = await self.target.read(self.item) if self.run.uid else None
        if live and live["metadata"]["uid"] == self.run.uid:
            inventory = self.journal.app.status.inventory
            if is_kept(live) and self.item.identity not in (one.identity for one in inventory):
                # There it keeps its Namespace from being deleted.
                inventory.append(attrs.evolve(self.item, uid=self.run.uid))
            if self._may_delete(live, _POLICIES[self.run.state]):
                await self.target.delete(self.item, live)
            elif expires(self.hook.manifest):
                await self.target.patch(
                    self.item, live, {"spec": {TTL: self.hook.manifest["spec"][TTL]}}
                )
        self.run.uid = None

    async def _make_room(self) -> None:
        if not (live := await self.target.read(self.item)):
            return
        if not live["metadata"].get("deletionTimestamp"):
            check_claim(self.item, live, self.target)
            # The second is for one whose run was overtaken before it could be tidied up.
            if self._may_delete(live, _BEFORE, _POLICIES.get(state_of(self.item, live))):
                await self.target.delete(self.item, live)
            elif self.item.group_kind in (JOB, POD):
                raise Problem(
                    "HookFailed",
                    f"The hook {self.item} is left from an earlier run, and its annotations do "
                    "not let it be replaced. Delete it.",
                )
            else:
                return
        if await self.target.read(self.item):
            raise Waiting(f"{self.item} to be deleted")

    async def _apply(self, manifest: Manifest, live: Manifest | None) -> Manifest:
        if live:
            check_claim(self.item, live, self.target)
            if self.item.group_kind in (JOB, POD):
                return live
        return await apply_object(
            self.item, marked(manifest, self.item, self.target), live, self.target
        )

    def _may_delete(self, live: Manifest, *policies: str | None) -> bool:
        is_asked = not set(policies).isdisjoint(self.hook.policies or [_BEFORE])
        return is_asked and self.item.group_kind not in (CRD, NAMESPACE) and not is_kept(live)


def _without_expiry(manifest: Manifest) -> Manifest:
    """A Job gets its TTL when its outcome has been stored, or a failure could vanish unseen."""
    if not expires(manifest):
        return manifest
    return manifest | {"spec": {key: one for key, one in manifest["spec"].items() if key != TTL}}
