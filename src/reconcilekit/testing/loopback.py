"""Has the local API server call an operator's webhooks over loopback, for as long as it runs."""

import contextlib
import functools
import re
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any

import anyio
import attrs
import msgspec

from reconcilekit.api.discovery import ApiResource
from reconcilekit.api.errors import ApiError, NotFound
from reconcilekit.api.rest import RestClient, connect
from reconcilekit.api.write import JSON_PATCH, Write
from reconcilekit.model.errors import SetupError
from reconcilekit.model.key import Key
from reconcilekit.runtime.manager_runtime import ManagerRuntime
from reconcilekit.runtime.settings import Settings
from reconcilekit.runtime.webhooks.configurations import (
    CRDS,
    configurations_for,
    conversion_for,
    converted_crds,
)
from reconcilekit.runtime.webhooks.endpoint import Url
from reconcilekit.testing.certificates import Authority
from reconcilekit.testing.control_plane import ControlPlane

_TIMEOUT = 30.0
_POLL_SECONDS = 0.01
# A kind that hardly any operator reviews.
_PROBED = ApiResource("v1", "PodTemplate", "podtemplates", True, False)
_MARK = re.compile(r"port-\d+-loopback")
LASTING = "dev.loopback"
"""The name of the webhook configurations that `wire_lastingly` leaves in place."""


def wire(plane: ControlPlane, runtime: ManagerRuntime) -> Settings:
    """Returns what it must run with: a free port, and a certificate that goes with the plane."""
    runtime.add_server(functools.partial(_wired, plane.kubeconfig, lasts=False))
    return _settings(plane.kubeconfig)


def wire_lastingly(kubeconfig: Path, runtime: ManagerRuntime) -> Settings:
    """As `wire`, but the wiring stays until the next run replaces it.

    Between runs the server then refuses what it cannot have reviewed or converted, as in a cluster.
    """
    runtime.add_server(functools.partial(_wired, kubeconfig, lasts=True))
    return _settings(kubeconfig)


def _settings(kubeconfig: Path) -> Settings:
    folder, authority = Path(tempfile.mkdtemp(dir=kubeconfig.parent)), Authority()
    certificate, key = authority.issue_server()
    for name, pem in (
        ("ca.crt", authority.certificate),
        ("tls.crt", certificate),
        ("tls.key", key),
    ):
        (folder / name).write_text(pem, encoding="ascii")
    return Settings(webhook_address="127.0.0.1:0", webhook_cert_dir=str(folder), webhook_service="")


@contextlib.asynccontextmanager
async def _wired(
    kubeconfig: Path, runtime: ManagerRuntime, settings: Settings, *, lasts: bool
) -> AsyncIterator[None]:
    """A `Server` that follows the webhooks' own. Its changes are in force when the block begins."""
    if not (port := runtime.webhook_port):  # It was stopped while it started.
        yield
        return
    authority = Path(str(settings.webhook_cert_dir), "ca.crt").read_text(encoding="ascii")
    run = f"port-{port}.loopback"
    url = Url(LASTING if lasts else run, f"https://127.0.0.1:{port}", authority)
    async with connect(kubeconfig, None) as client, contextlib.AsyncExitStack() as stack:
        wiring = _Wiring(client, url, run, None if lasts else stack)
        for name in converted_crds(runtime.spec):
            await wiring.convert(name)
        for resource, manifest in configurations_for(runtime.spec, settings, url).items():
            await wiring.configure(resource, manifest)
        yield


@attrs.frozen
class _Wiring:
    """Points the API server at one run's webhooks. Each method returns once that is heeded."""

    client: RestClient
    url: Url
    run: str
    """Tells this run's wiring from that of another."""
    undoing: contextlib.AsyncExitStack | None

    async def configure(self, resource: ApiResource, manifest: dict[str, Any]) -> None:
        """The API server takes a moment to heed a configuration, and does not say when it has.

        So this adds a webhook that fails the dry run of one object, and tries that until it fails.
        """
        client, url = self.client, self.url
        key, mark = Key("", url.configuration), f"{resource.kind.lower()}.{self.run}"
        rule = {"apiGroups": [""], "apiVersions": ["v1"], "resources": [_PROBED.plural]}
        sentinel = {
            "name": mark,
            "admissionReviewVersions": ["v1"],
            "clientConfig": url.client_config("/not-served"),
            "rules": [rule | {"operations": ["CREATE"]}],
            "objectSelector": {"matchLabels": {"probe": mark}},
            "sideEffects": "None",
        }
        probe = {
            "metadata": {"name": "probe", "labels": {"probe": mark}},
            "template": {"spec": {"containers": [{"name": "none", "image": "none"}]}},
        }

        async def is_heeded() -> bool:
            try:
                await client.write(
                    Write(_PROBED, Key("default", ""), "create", probe, dry_run=True)
                )
            except ApiError as error:
                return mark in str(error)
            return False

        async def remove() -> None:
            await client.write(Write(resource, key, "delete", {}))
            await _wait_for(is_heeded, False, resource.kind)

        self._undo_with(remove)
        manifest["webhooks"].insert(0, sentinel)
        await client.write(client.apply_write(resource, key, manifest))
        await _wait_for(is_heeded, True, resource.kind)

    async def convert(self, name: str) -> None:
        """A category goes along with the conversion, since discovery shows when that is heeded."""
        client, key, mark = self.client, Key("", name), self.run.replace(".", "-")
        spec = msgspec.json.decode(await client.read(CRDS, key, live=True))["spec"]
        categories = [
            one for one in spec["names"].get("categories", ()) if not _MARK.fullmatch(one)
        ]

        async def is_heeded() -> bool:
            crd = msgspec.json.decode(await client.read(CRDS, key, live=True))
            served = next(one["name"] for one in crd["spec"]["versions"] if one["served"])
            found = await client.connection.request("GET", f"/apis/{spec['group']}/{served}")
            return any(
                one["name"] == spec["names"]["plural"] and mark in one.get("categories", ())
                for one in msgspec.json.decode(found)["resources"]
            )

        async def change(conversion: object, categories: list[str]) -> None:
            patch = [
                {"op": "add", "path": "/spec/conversion", "value": conversion},
                {"op": "add", "path": "/spec/names/categories", "value": categories},
            ]
            await client.write(Write(CRDS, key, "patch", patch, JSON_PATCH))
            await _wait_for(is_heeded, mark in categories, f"conversion of {name}")

        self._undo_with(lambda: change(spec["conversion"], categories))
        await change(conversion_for(self.url), [*categories, mark])

    def _undo_with(self, undo: Callable[[], Awaitable[None]]) -> None:
        async def surely() -> None:
            with anyio.CancelScope(shield=True), contextlib.suppress(NotFound):
                await undo()

        if self.undoing is not None:
            self.undoing.push_async_callback(surely)


async def _wait_for(check: Callable[[], Awaitable[bool]], wanted: bool, subject: str) -> None:
    with anyio.move_on_after(_TIMEOUT):
        while await check() != wanted:
            await anyio.sleep(_POLL_SECONDS)
        return
    raise SetupError(f"The local API server did not heed the {subject} within {_TIMEOUT:g} s.")
