"""Rewrites a kind's objects in its storage version, so that its other versions can be dropped.

It keeps no state. Each write is conditional and a repeated one changes nothing, so it can be
interrupted and run again.
"""

import base64
import hashlib
import re
from collections.abc import Callable
from types import ModuleType
from typing import Any

import anyio
import attrs
import msgspec

from reconcilekit.api.discovery import ApiResource
from reconcilekit.api.errors import ApiError, Conflict, Forbidden, KindNotServed, NotFound
from reconcilekit.api.listwatch import list_pages
from reconcilekit.api.rest import RestClient, connect
from reconcilekit.api.write import MERGE_PATCH
from reconcilekit.cli.loading import conversions_of, resource_classes_of
from reconcilekit.concurrency import background_tasks
from reconcilekit.model.codec import codec_for
from reconcilekit.model.crd import by_crd_name, storage_class
from reconcilekit.model.errors import SetupError
from reconcilekit.model.managed_fields import restated
from reconcilekit.model.resource import require_definition
from reconcilekit.model.structural import pruned_path
from reconcilekit.model.versions import (
    ConversionError,
    Versions,
    Wire,
    body_schema,
    name_of,
    versions_by_kind,
)
from reconcilekit.runtime.manager import Manager, spec_of

Say = Callable[[str], None]

_CRDS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
_WRITERS = 8
_ATTEMPTS = 10
_SWITCH_SECONDS = 30.0
_MOST_NAMED = 20
_UNANSWERED = re.compile(r"webhook .*\bPost \"https:")
_RUN_IT = "\nThe operator must be running, to convert its objects."


async def migrate(
    module: ModuleType, say: Say, *, kubeconfig: str | None, context: str | None, dry_run: bool
) -> None:
    """Migrates each kind that has a class with `storage=True`. Raises `SetupError` if one fails."""
    own = [cls for cls in resource_classes_of(module) if not require_definition(cls).external]
    stored = [cls for kind in by_crd_name(own).values() if (cls := storage_class(kind))]
    if not stored:
        raise SetupError(
            "No class says which version to migrate to. Give that one @rk.resource(storage=True)."
        )
    manager = getattr(module, "manager", None)
    spec = spec_of(manager) if isinstance(manager, Manager) else None
    kinds = versions_by_kind(conversions_of(module))
    coded = (spec.settings.kubeconfig, spec.settings.context) if spec else (None, None)
    problems = []
    async with connect(kubeconfig or coded[0], context or coded[1]) as client:
        for cls in stored:
            definition = require_definition(cls)
            versions = kinds.get((definition.group, definition.kind))
            try:
                await _Migration(client, cls, versions, say, dry_run).run()
            except (ApiError, SetupError) as error:
                advice = _RUN_IT if _UNANSWERED.search(str(error)) else ""
                problems.append(f"{definition.crd_name} is not migrated. {error}{advice}")
    if problems:
        raise SetupError("\n".join(problems))


@attrs.define
class _Migration:
    """That of one kind, to the version of `cls`."""

    client: RestClient
    cls: type
    versions: Versions | None
    say: Say
    dry_run: bool
    seen: int = 0
    written: int = 0
    failures: list[str] = attrs.Factory(list)

    async def run(self) -> None:
        definition = require_definition(self.cls)
        name, version = definition.crd_name, definition.version
        crd = await self._crd()
        _check_nothing_is_pruned(crd, version)
        resource = await self._once_stored(codec_for(self.cls).api_version)
        await self._rewrite_all(resource, everything=crd["status"]["storedVersions"] != [version])
        if self.failures:
            named = "".join(f"\n  {one}" for one in sorted(self.failures)[:_MOST_NAMED])
            raise SetupError(
                f"{len(self.failures)} of {self.seen} objects could not be rewritten. "
                f"Correct or delete them, and run this again.{named}"
            )
        if self.dry_run:
            self.say(f"{name}: the API server would accept all {self.seen} objects as {version}.")
            return
        await self._trim(crd)
        self.say(f"{name}: rewrote {self.written} of {self.seen} objects. All are in {version}.")
        if managers := await self._managers_of_other_versions(resource):
            raise SetupError(
                f"{', '.join(sorted(managers))} wrote in another version meanwhile, and apply "
                f"would fail once that is dropped. Move them to {version}, and run this again."
            )

    async def _crd(self) -> Wire:
        definition = require_definition(self.cls)
        advice = "Apply this release's CRD first."
        try:
            crd = await self._request("GET", f"{_CRDS}/{definition.crd_name}")
        except NotFound:
            raise SetupError(f"The cluster has no such CRD. {advice}") from None
        live = next(one for one in crd["spec"]["versions"] if one["storage"])
        if live["name"] != definition.version:
            raise SetupError(
                f"The cluster stores {live['name']}, not {definition.version}. {advice}"
            )
        if not live["served"]:
            raise SetupError(f"{live['name']} is not served. Give it served=True.")
        return crd

    async def _once_stored(self, api_version: str) -> ApiResource:
        """Waits until the API server has taken in the CRD. Until then it writes the old version."""
        definition = require_definition(self.cls)
        digest = hashlib.sha256(f"{api_version}/{definition.kind}".encode()).digest()
        wanted = definition.plural, base64.b64encode(digest[:8]).decode()
        with anyio.move_on_after(_SWITCH_SECONDS):
            while True:
                try:
                    served = (await self._request("GET", f"/apis/{api_version}"))["resources"]
                except NotFound:
                    served = []
                if any((one["name"], one.get("storageVersionHash")) == wanted for one in served):
                    return await self.client.discovery.resolve(api_version, definition.kind)
                await anyio.sleep(0.1)
        raise SetupError(f"The API server does not store {api_version} yet. Run this again.")

    async def _rewrite_all(self, resource: ApiResource, *, everything: bool) -> None:
        async def write(waiting: list[Wire]) -> None:
            while waiting:
                wire = waiting.pop()
                try:
                    await self._rewrite(resource, wire)
                except (ApiError, ConversionError) as error:
                    # A webhook's denial concerns one object. These would come for every one.
                    is_rbac = isinstance(error, Forbidden) and " cannot patch " in str(error)
                    if isinstance(error, KindNotServed) or is_rbac or _is_outage(error):
                        raise
                    self.failures.append(f"{name_of(wire)}: {error}")

        async for page in list_pages(self.client.connection, resource):
            if page.first:
                self.seen, self.failures = 0, []
            objects = [msgspec.json.decode(item) for item in page.items]
            due = [one for one in reversed(objects) if everything or _stale_managers(one)]
            async with background_tasks(wait=True) as tasks:
                for _ in range(_WRITERS):
                    tasks.start_soon(write, due)
            self.seen += len(objects)
            if page.remaining:
                self.say(f"{resource.plural}: {self.seen} done, {page.remaining} to go")

    async def _rewrite(self, resource: ApiResource, wire: Wire) -> None:
        place = wire["metadata"].get("namespace", ""), wire["metadata"]["name"]
        for attempt in range(_ATTEMPTS):
            try:
                if attempt:
                    wire = await self._request("GET", resource.path(*place))
                version = wire["metadata"]["resourceVersion"]
                metadata: dict[str, Any] = {"resourceVersion": version}
                # By /status it needs no leave of admission, but cannot set managedFields.
                subresource = "status" if resource.has_status else ""
                if _stale_managers(wire):
                    entries = restated(wire, body_schema(self.cls), self.versions)
                    # An empty list would mean "as they are".
                    metadata["managedFields"], subresource = entries or [{}], ""
                path = resource.path(*place, subresource)
                stored = await self._request("PATCH", path, {"metadata": metadata})
            except KindNotServed:
                raise
            except NotFound:
                return
            except Conflict:
                continue
            self.written += stored["metadata"]["resourceVersion"] != version
            return
        raise Conflict(f"It was changed during each of {_ATTEMPTS} attempts.")

    async def _trim(self, before: Wire) -> None:
        version, now = require_definition(self.cls).version, await self._crd()
        # Somebody may have gone back to the old version for a while. A new bundle counts too.
        if any(now["metadata"][key] != before["metadata"][key] for key in ("uid", "generation")):
            raise SetupError("Its CRD was changed meanwhile. Run this again.")
        patch = {
            "metadata": {"resourceVersion": now["metadata"]["resourceVersion"]},
            "status": {"storedVersions": [version]},
        }
        await self._request("PATCH", f"{_CRDS}/{now['metadata']['name']}/status", patch)

    async def _managers_of_other_versions(self, resource: ApiResource) -> set[str]:
        managers: set[str] = set()
        async for page in list_pages(self.client.connection, resource):
            managers.update(*(_stale_managers(msgspec.json.decode(item)) for item in page.items))
        return managers

    async def _request(self, method: str, path: str, patch: Wire | None = None) -> Wire:
        params = {"fieldManager": "reconcilekit-migrate"}
        reply: Wire = msgspec.json.decode(
            await self.client.connection.request(
                method,
                path,
                params=params | ({"dryRun": "All"} if self.dry_run else {}) if patch else None,
                body=msgspec.json.encode(patch) if patch else None,
                content_type=MERGE_PATCH if patch else None,
            )
        )
        return reply


def _check_nothing_is_pruned(crd: Wire, version: str) -> None:
    """Without a webhook the API server only changes `apiVersion`, and drops what does not fit."""
    if crd["spec"]["conversion"]["strategy"] == "Webhook":
        return
    schemas = {one["name"]: one["schema"]["openAPIV3Schema"] for one in crd["spec"]["versions"]}
    for old in crd["status"]["storedVersions"]:
        if (path := pruned_path(schemas[old], schemas[version])) is not None:
            raise SetupError(
                f"It has no conversion webhook, so {path[1:] or 'fields'} of {old} would be lost. "
                "Call manager.add_conversion, and apply what `reconcilekit manifests` prints."
            )


def _stale_managers(wire: Wire) -> set[str]:
    entries = wire["metadata"].get("managedFields") or ()
    return {one.get("manager", "") for one in entries if one["apiVersion"] != wire["apiVersion"]}


def _is_outage(error: Exception) -> bool:
    return isinstance(error, ApiError) and error.status in (0, 401)
