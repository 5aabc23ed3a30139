"""Asks a running operator's debug routes."""

from collections.abc import Mapping
from typing import TypeVar

import aiohttp
import anyio
import msgspec
from yarl import URL

from reconcilekit.model.errors import SetupError
from reconcilekit.runtime.settings import address_of

T = TypeVar("T")

_TIMEOUT = aiohttp.ClientTimeout(total=10)


def ask(address: str, route: str, cls: type[T], query: Mapping[str, str] | None = None) -> T:
    host, port = address_of(address)
    # The operator's own setting, such as `:8080`, works here too.
    host = "127.0.0.1" if host in (None, "0.0.0.0", "::") else host
    url = URL.build(scheme="http", host=str(host), port=port, path=f"/debug/{route}", query=query)
    try:
        status, body = anyio.run(_get, url)
    except (aiohttp.ClientError, TimeoutError):
        raise SetupError(
            f"No operator answers at {address}. Run it with --http, and name that with --http "
            f"here. For one in a cluster: kubectl port-forward deployment/NAME {port}"
        ) from None
    if status in (400, 403):
        raise SetupError(body[:500].decode(errors="replace"))
    try:
        return msgspec.json.decode(body, type=cls)
    except msgspec.MsgspecError:
        raise SetupError(
            f"What answers at {address} is no reconcilekit operator (HTTP {status}). "
            "Name the right address with --http."
        ) from None


async def _get(url: URL) -> tuple[int, bytes]:
    async with aiohttp.request("GET", url, timeout=_TIMEOUT, allow_redirects=False) as reply:
        return reply.status, await reply.read()
