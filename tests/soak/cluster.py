"""The soak's own way to the cluster. It uses no code of the client that is under test."""

import contextlib
import ssl

import aiohttp
import anyio
import anyio.to_thread
import msgspec

from reconcilekit.testing import servers
from reconcilekit.testing.control_plane import servers_of

_GROUPS = {"gadgets": "apis/runtime.example.com/v1"}
_LONGEST_OUTAGE_SECONDS = 180


class Cluster:
    def __init__(self, plane, namespace, session):
        self.plane = plane
        self.namespace = namespace
        self._session = session

    async def call(self, method, path, body=None, *, accept=()):
        """Repeats until the server decides, so a write may land twice. An `accept`ed is None."""
        group = _GROUPS.get(path.partition("/")[0], "api/v1")
        url = f"{self.plane.url}/{group}/namespaces/{self.namespace}/{path}"
        headers = {"Content-Type": "application/merge-patch+json"} if method == "PATCH" else {}
        with anyio.fail_after(_LONGEST_OUTAGE_SECONDS):
            while True:
                with contextlib.suppress(aiohttp.ClientError):
                    async with self._session.request(
                        method, url, json=body, headers=headers
                    ) as reply:
                        data = await reply.read()
                    # A server that is starting says in plain text that it knows no such path.
                    is_decided = reply.content_type == "application/json"
                    if is_decided and reply.status in accept:
                        return None
                    if is_decided and reply.status < 500 and reply.status != 429:
                        assert reply.ok, f"{method} {path}: {data}"
                        return msgspec.json.decode(data)
                await anyio.sleep(0.25)

    async def by_name(self, resource):
        return {one["metadata"]["name"]: one for one in (await self.call("GET", resource))["items"]}

    async def compact(self):
        """Returns once etcd has forgotten all that was written before the call.

        The API server's own timer would do it so often that, on a slow machine, no list could end.
        """
        running = servers_of(self.plane)
        now = int((await self.call("GET", "configmaps?limit=1"))["metadata"]["resourceVersion"])
        earlier = f"configmaps?limit=1&resourceVersionMatch=Exact&resourceVersion={now - 1}"
        etcdctl = running.binaries.etcd.with_name("etcdctl")
        command = [etcdctl, f"--endpoints={servers._ETCD}", "compact", str(now)]
        with anyio.fail_after(_LONGEST_OUTAGE_SECONDS):
            while await self.call("GET", earlier, accept=[410]):
                # It fails while etcd restarts.
                await anyio.run_process(command, cwd=running.sandbox.folder, env={}, check=False)

    async def restart_etcd(self):
        running = servers_of(self.plane)

        def restart():
            running.etcd.kill()
            running.start_etcd()
            running.wait_ready()

        await anyio.to_thread.run_sync(restart)

    async def restart_api_server(self):
        running = servers_of(self.plane)

        def restart():
            running.api_server.kill()
            running.start_api_server()

        await anyio.to_thread.run_sync(restart)


@contextlib.asynccontextmanager
async def connect(plane, namespace):
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(ssl=ssl.create_default_context(cafile=plane.ca_file)),
        headers={"Authorization": f"Bearer {plane.token}"},
        skip_auto_headers=["Accept-Encoding"],
    ) as session:
        yield Cluster(plane, namespace, session)
