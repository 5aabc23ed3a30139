"""Shows helm the target cluster, for `lookup` and `.Capabilities`, without giving it credentials.

It is a server on loopback that lives for one run, and passes on reads as the tenant.
"""

import contextlib
import json
import re
import secrets
from collections.abc import AsyncIterator
from typing import Any

import anyio
from aiohttp import web

from ..deploy.reads import Reader, open_reader
from ..deploy.target import HARMLESS, Target
from ..problems import Problem
from ..resources import HelmTemplate
from ..settings import Settings

# Discovery, a list or an object. Never a subresource, such as a Pod's proxy.
_READ = re.compile(
    r"/version|/apis?|(?P<api>/api/v1|/apis/[-a-z0-9.]+/[-a-z0-9]+)"
    r"(?:(?:/namespaces/[-a-z0-9]+)?/(?P<plural>[-a-z0-9]+)(?:/(?!\.\.?$)[^/]+)?)?"
)
_AT_ONCE = 4


class Gateway:
    def __init__(self, reader: Reader, template: HelmTemplate) -> None:
        self.url = ""
        self.has_read_secrets = False
        self.refusal = ""
        """The last permission that was lacking."""
        self.problem: Problem | None = None
        self._reader = reader
        self._template = template
        # Other processes can reach loopback too, and client-go sends a token only over TLS.
        self.prefix = f"/{secrets.token_hex(16)}"
        self._turns = anyio.Semaphore(_AT_ONCE)

    async def handle(self, request: web.BaseRequest) -> web.Response:
        prefix, path = request.rel_url.raw_path[:33], request.rel_url.raw_path[33:]
        read = _READ.fullmatch(path)
        is_helm = secrets.compare_digest(prefix.encode(), self.prefix.encode())
        if not is_helm or request.method != "GET":
            return web.Response(status=403)
        if not read or "%2f" in path.lower():
            return web.Response(status=404)  # helm asks for such a path to look up an unknown kind.
        try:
            async with self._turns:
                status, body = await self._reader.get(path)
        except Problem as problem:
            self.problem = problem
            return web.Response(status=400)
        self.has_read_secrets |= status == 200 and read["plural"] == "secrets"
        if status == 403 and (
            lacking := HARMLESS.search(body.decode(errors="replace").replace("\\", ""))
        ):
            self.refusal = lacking[0]
        if not read["plural"] and (told := self._as_told(path, body if status == 200 else b"{}")):
            return web.json_response(told)
        return web.Response(status=status, body=body, content_type="application/json")

    def _as_told(self, path: str, body: bytes) -> dict[str, Any] | None:
        """The reply to discovery, if helmTemplate names a version or more APIs."""
        version, apis = self._template.kubernetes_version, self._template.kubernetes_apis
        if path == "/version" and version:
            major, minor, patch, *_ = *version.version.lstrip("v").split("."), "0"
            return {"major": major, "minor": minor, "gitVersion": f"v{major}.{minor}.{patch}"}
        told = None
        for api in apis.group_versions if apis else ():
            name, _, kind = api.rpartition("/") if re.search("/[A-Z]", api) else (api, "", "")
            group, _, number = name.rpartition("/")
            if path == "/apis" and group:
                told = told or json.loads(body)
                versions = [{"groupVersion": name, "version": number}]
                told.setdefault("groups", []).append({"name": group, "versions": versions})
            elif path == (f"/apis/{name}" if group else f"/api/{name}") and kind:
                told = told or json.loads(body) | {"groupVersion": name}
                told.setdefault("resources", []).append({"name": kind.lower(), "kind": kind})
        return told


@contextlib.asynccontextmanager
async def open_gateway(
    target: Target, template: HelmTemplate, settings: Settings
) -> AsyncIterator[Gateway]:
    async with open_reader(target, limit=settings.yaml_bytes) as reader:
        gateway = Gateway(reader, template)
        server = web.Server(gateway.handle, handler_cancellation=True, access_log=None)
        runner = web.ServerRunner(server, shutdown_timeout=0.1)
        await runner.setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", 0).start()
            gateway.url = f"http://127.0.0.1:{runner.addresses[0][1]}{gateway.prefix}"
            yield gateway
        finally:
            with anyio.CancelScope(shield=True):
                await runner.cleanup()
