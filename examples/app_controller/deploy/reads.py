"""Reads by URL path, for what has no type: discovery, and lists of metadata."""

import contextlib
import importlib
from collections.abc import AsyncIterator
from typing import Any

import aiohttp
import anyio
import anyio.to_thread
import attrs

import reconcilekit as rk

from ..problems import Problem, over_limit
from .target import UNREACHABLE, Target


@attrs.frozen
class Reader:
    _api: Any
    _limit: int
    _seconds: float

    async def get(self, path: str, accept: str = "application/json") -> tuple[int, bytes]:
        """The status and the body."""
        body = bytearray()
        try:
            call = self._api.call_api(
                path, "GET", header_params={"Accept": accept}, _preload_content=False
            )
            with anyio.fail_after(self._seconds):
                async with await call as response:
                    async for piece in response.content.iter_any():
                        body += piece
                        if len(body) > self._limit:
                            raise over_limit("The size of a cluster's reply", self._limit)
        except (rk.ApiError, aiohttp.ClientError, OSError):
            raise Problem(UNREACHABLE, "The cluster did not answer. Check that it is up.") from None
        return response.status, bytes(body)


@contextlib.asynccontextmanager
async def open_reader(target: Target, *, limit: int) -> AsyncIterator[Reader]:
    # Its first use would import it, and hold up every other pass for most of a second.
    await anyio.to_thread.run_sync(importlib.import_module, "kubernetes_asyncio.client")
    async with target.client.api_client() as api:
        yield Reader(api, limit, target.request_seconds)
