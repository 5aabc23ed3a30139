"""Loopback relays that lead only to the test's own API server."""

import asyncio
import contextlib
import ssl

from yarl import URL


@contextlib.asynccontextmanager
async def tunnel(plane, *, status=200):
    """A CONNECT proxy. Gives its URL and the requests."""
    requests = []

    async def serve(reader, writer):
        requests.append((await reader.readuntil(b"\r\n\r\n")).decode())
        writer.write(f"HTTP/1.1 {status} X\r\n\r\n".encode())
        await _relay(plane, reader, writer)

    async with _listening(serve) as port:
        yield f"http://me:hunter2@127.0.0.1:{port}", requests


@contextlib.asynccontextmanager
async def front(plane, pair_file):
    """Serves the API under another certificate. Gives its URL."""
    near = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    near.load_cert_chain(pair_file)
    far = ssl.create_default_context(cafile=plane.ca_file)
    async with _listening(lambda *pair: _relay(plane, *pair, tls=far), tls=near) as port:
        yield f"https://127.0.0.1:{port}"


@contextlib.asynccontextmanager
async def _listening(serve, *, tls=None):
    async with asyncio.TaskGroup() as tasks:
        server = await asyncio.start_server(
            lambda *pair: tasks.create_task(serve(*pair)), "127.0.0.1", 0, ssl=tls
        )
        with contextlib.closing(server):
            yield server.sockets[0].getsockname()[1]


async def _relay(plane, reader, writer, *, tls=None):
    port = URL(plane.url).port
    far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port, ssl=tls)
    await asyncio.gather(_pipe(reader, far_writer), _pipe(far_reader, writer))


async def _pipe(reader, writer):
    with contextlib.suppress(OSError), contextlib.closing(writer):
        while data := await reader.read(65536):
            writer.write(data)
