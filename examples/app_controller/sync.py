"""Takes a rendered revision through its phases. Each step can be cut short and done again."""

import attrs

import reconcilekit as rk

from .deploy.apply import apply
from .deploy.hooks import run_hooks
from .deploy.jobs import JOB, remembering_jobs
from .deploy.keeping import is_kept
from .deploy.marks import DIGEST, annotation, has_drifted
from .deploy.order import CRD
from .deploy.plan import Step, find_in, plan
from .deploy.prune import prune
from .deploy.rollout import Rollout
from .deploy.takeover import hooks_that_ran, jobs_that_ran
from .deploy.target import Target
from .digests import digest_of
from .journal import Journal
from .problems import Waiting
from .render.pipeline import Rendered
from .resources import App
from .revisions import FORMAT, Phase, Revision, number_for


@attrs.frozen
class Sync:
    app: App
    journal: Journal
    target: Target
    ctx: rk.Context

    async def deploy(self, rendered: Rendered) -> Rollout:
        """Runs the first hooks, and applies what differs. Raises Waiting if it cannot go on yet."""
        self.target.is_confidential |= rendered.has_read_secrets
        if not self.journal.revision or self.journal.revision.digest != rendered.digest:
            await self._begin(rendered)
        revision = self.journal.current
        if rendered.is_chart and not revision.is_applied:
            self._strike_from_inventory(rendered)
        if revision.phase == Phase.PRE_HOOKS:
            await run_hooks(f"pre-{revision.action}", rendered.hooks, self.journal, self.target)
            revision.phase = Phase.APPLYING

        steps = await self._plan(rendered)
        await self._apply(steps, rendered)
        if revision.phase == Phase.APPLYING:
            revision.phase = Phase.PRUNING if rendered.is_chart else Phase.DONE
            events = {event for hook in rendered.hooks for event in hook.events}
            revision.delete_events = sorted(events & {"pre-delete", "post-delete"})
            self.ctx.event("Deployed", f"Revision {revision.number}, from {rendered.source}")
        self.journal.show_deployed(rendered.source)
        return Rollout.of(steps, rendered)

    async def finish(self, rollout: Rollout) -> None:
        """Prunes, and runs the last hooks once all is ready. Raises Waiting until that is done."""
        self.target.is_confidential |= rollout.has_read_secrets
        revision, leaving = self.journal.current, None
        if not rollout.is_chart or revision.phase == Phase.PRUNING:
            if not (rollout.is_chart and revision.is_taken_over):
                leaving = await prune(self.app.status, self.target, keep=rollout.wanted)
            if rollout.is_chart and not leaving:
                revision.phase = Phase.POST_HOOKS
        await rollout.wait_until_ready(revision.jobs, self.target)
        if leaving:
            raise Waiting(f"{leaving} to be deleted")
        if revision.phase == Phase.POST_HOOKS:
            await run_hooks(f"post-{revision.action}", rollout.hooks, self.journal, self.target)
            revision.phase, revision.hooks = Phase.DONE, {}

    async def _begin(self, rendered: Rendered) -> None:
        last, status = self.journal.revision, self.app.status
        revision = Revision(
            v=FORMAT,
            number=number_for(rendered.digest, last),
            digest=rendered.digest,
            phase=Phase.PRE_HOOKS if rendered.hooks else Phase.APPLYING,
            is_taken_over=(last is None and any(item.uid for item in status.inventory)) or None,
            delete_events=last.delete_events if last else [],
            # Each upgrade of a chart makes again a Job that has gone.
            jobs=last.jobs if last and not rendered.is_chart else {},
        )
        if rendered.hooks:  # No hook runs for a revision that would then be refused.
            await plan(rendered.manifests, status.inventory, self.target)
        if revision.is_taken_over:
            revision.hooks = await hooks_that_ran(rendered, status.inventory, self.target)
            revision.jobs = jobs_that_ran(status)
        self.journal.revision = revision
        if rendered.is_chart:
            await self.journal.save()

    def _strike_from_inventory(self, rendered: Rendered) -> None:
        """As under helm, hooks and the CRDs of crds/ outlast the App."""
        status = self.app.status
        find = find_in(status.inventory, self.target)
        hooks = [hook.manifest for hook in rendered.hooks if not is_kept(hook.manifest)]
        outlasting = [*map(find, rendered.crds), *map(find, hooks)]
        if self.journal.current.is_taken_over:  # Nothing tells whether one came from crds/.
            outlasting += [item for item in status.inventory if item.group_kind == CRD]
        ordinary = list(map(find, rendered.manifests))
        struck = {i.identity for i in outlasting if i} - {i.identity for i in ordinary if i}
        status.inventory = [item for item in status.inventory if item.identity not in struck]

    async def _plan(self, rendered: Rendered) -> list[Step]:
        inventory = self.app.status.inventory
        if not (rendered.is_chart and self.journal.current.is_applied):
            return await plan(rendered.manifests, inventory, self.target)
        # After a restart a chart renders other random values, which serve only to repair drift.
        manifests = list(filter(find_in(inventory, self.target), rendered.manifests))
        steps = await plan(manifests, inventory, self.target)
        for step in steps:
            step.is_settled = bool(step.live and not has_drifted(step.item, step.live, self.target))
        return steps

    async def _apply(self, steps: list[Step], rendered: Rendered) -> None:
        # A chart's Jobs need no digest: they are remembered for one revision only.
        digests = {
            str(step.item): None if rendered.is_chart else await self._digest_of(step)
            for step in steps
            if step.item.group_kind == JOB
        }
        with remembering_jobs(steps, digests, self.journal.current):
            self.journal.stage()
            blocked = await apply(steps, self.app, self.target, self.ctx)
        if blocked:
            raise Waiting(f"the CRD of {blocked.item} to serve {blocked.item.api_version}")

    async def _digest_of(self, step: Step) -> str:
        return await digest_of(annotation(step.manifest, DIGEST), self.app, self.ctx)
