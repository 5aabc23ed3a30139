"""kopf in `usual`, with the arguments and the job of `benchmarks.operators.usual`."""

import asyncio
import collections
import datetime
import sys
from pathlib import Path
from typing import Any

import aiohttp

from benchmarks.ipc.pass_counts import PassCounts
from benchmarks.ipc.pipes import POLL, exit_with_driver
from benchmarks.kinds import site_children
from benchmarks.kopf.lightest import Body, import_kopf, lightest_settings

kopf = import_kopf()

CHILD_KINDS = (("", "configmaps"), ("", "services"), ("apps", "deployments"))


class SiteOperator:
    """Keeps the Sites and their children in dicts, and applies only a child that differs."""

    def __init__(self, namespace: str, workers: int, pass_counts: PassCounts) -> None:
        self._namespace = namespace
        self._room = asyncio.Semaphore(workers)
        self._pass_counts = pass_counts
        self._sites: dict[str, Body] = {}
        self._children: dict[tuple[str, str], Body] = {}
        self._locks: dict[str, asyncio.Lock] = collections.defaultdict(asyncio.Lock)

    async def on_startup(self, settings: Any, **_: object) -> None:
        # kopf has no client for other objects. Its own aiohttp is the lightest that there is.
        login = kopf.login_with_kubeconfig(settings=settings)
        self._session = aiohttp.ClientSession(
            login.server,
            headers=login.as_http_headers() | site_children.APPLY_HEADERS,
            connector=aiohttp.TCPConnector(ssl=login.as_ssl_context()),
            raise_for_status=True,
        )
        self._loop = asyncio.get_running_loop()
        # An index would also hold the first pass back, but makes a restart many times slower.
        for _group, plural in CHILD_KINDS:
            path = site_children.children_path(plural, self._namespace)
            async with self._session.get(path) as response:
                for child in (await response.json())["items"]:
                    self._keep(plural, child)

    async def on_child(self, resource: Any, event: Body, name: str, **_: object) -> None:
        if event["type"] == "DELETED":
            self._children.pop((resource.plural, name), None)
        else:
            self._keep(resource.plural, event["object"])
        if event["type"] is None or name not in self._sites:
            return  # The Site's own first event brings a pass.
        async with self._locks[name]:
            wanted = site_children.children_of(self._sites[name])[resource.plural]
            if site_children.is_as_wanted(self._children.get((resource.plural, name)), wanted):
                return
        await self._reconcile(name)

    async def on_site(self, event: Body, name: str, patch: Body, **_: object) -> None:
        if event["type"] == "DELETED":
            self._sites.pop(name, None)
            return
        site, known = event["object"], self._sites.get(name)
        site["metadata"].pop("managedFields", None)
        self._sites[name] = site
        if not known or known["metadata"]["generation"] != site["metadata"]["generation"]:
            await self._reconcile(name)
        if not site_children.has_status(site):
            now = datetime.datetime.now(datetime.UTC)
            patch["status"] = site_children.status_of(site, since=f"{now:%Y-%m-%dT%H:%M:%SZ}")

    def order_poll(self) -> None:
        asyncio.run_coroutine_threadsafe(self._poll(), self._loop)

    async def _poll(self) -> None:
        await asyncio.gather(*map(self._reconcile, self._sites))

    async def _reconcile(self, name: str) -> None:
        async with self._locks[name], self._room:
            for plural, wanted in site_children.children_of(self._sites[name]).items():
                if not site_children.is_as_wanted(self._children.get((plural, name)), wanted):
                    path = site_children.children_path(plural, wanted["metadata"]["namespace"])
                    url = f"{path}/{name}?{site_children.APPLY_QUERY}"
                    async with self._session.patch(url, json=wanted) as response:
                        self._keep(plural, await response.json())
            self._pass_counts.note_pass(name)

    def _keep(self, plural: str, child: Body) -> None:
        meta = child["metadata"]
        kept = {part: child.get(part) for part in ("spec", "data")}
        kept["metadata"] = {key: meta.get(key) for key in ("name", "namespace", "ownerReferences")}
        self._children[plural, meta["name"]] = kept


def main(namespace: str, workers: int, pass_counts: PassCounts) -> None:
    operator = SiteOperator(namespace, workers, pass_counts)
    exit_with_driver({POLL: operator.order_poll})
    kopf.on.startup()(operator.on_startup)
    kopf.on.event(site_children.GROUP, "v1", "sites")(operator.on_site)
    for group, plural in CHILD_KINDS:
        kopf.on.event(group, "v1", plural, id=plural)(operator.on_child)
    kopf.run(settings=lightest_settings(), standalone=True, namespaces=[namespace])


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), PassCounts(Path(sys.argv[3])))
