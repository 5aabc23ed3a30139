"""Stands in for a kubelet on loopback, so that the real API server has logs and exec to relay."""

import contextlib
import ssl

from aiohttp import web

from reconcilekit.testing.certificates import Authority


def pod(name, namespace, *, labels=None, **spec):
    metadata = {"name": name, "namespace": namespace, "labels": labels or {}}
    spec["containers"] = [{"name": "main", "image": "none"}]
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


@contextlib.asynccontextmanager
async def node(client, name, folder, *, log=b""):
    """Makes a Node whose only address is 127.0.0.1. Gives the queries that it was sent."""
    queries = []

    async def logs(request):
        queries.append(dict(request.query))
        return web.Response(body=log, content_type="text/plain")

    async def run(request):
        socket = web.WebSocketResponse(protocols=["v4.channel.k8s.io"])
        await socket.prepare(request)
        await socket.send_bytes(b"\x01" + " ".join(request.query.getall("command")).encode())
        await socket.close()
        return socket

    app = web.Application()
    app.add_routes([web.get("/containerLogs/{_:.*}", logs), web.get("/exec/{_:.*}", run)])
    (pair := folder / "kubelet.pem").write_text("".join(Authority().issue_server()))
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(pair)
    runner = web.AppRunner(app, shutdown_timeout=0.1)
    await runner.setup()
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
        status = {
            "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": runner.addresses[0][1]}},
        }
        head = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}}
        stack.push_async_callback(client.delete, await client.create(head | {"status": status}))
        yield queries
