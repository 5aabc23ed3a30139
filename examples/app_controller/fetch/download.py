"""Downloads from allowed hosts."""

import hashlib
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import urljoin

import aiohttp
from yarl import URL

from ..problems import Problem, over_limit
from ..settings import Settings

_REDIRECTS = 5


class Reply(NamedTuple):
    url: URL
    status: int
    headers: Mapping[str, str]
    body: bytes

    def content(self) -> bytes:
        if self.status != 200:
            raise failed(self.url, f"it answered {self.status}")
        return self.body


async def get(
    address: str, authorization: str | None, settings: Settings, *, accept: str = "*/*"
) -> Reply:
    url = first = settings.source_hosts.check(address)
    # A session for each download: tenants share no cookies or connections.
    async with aiohttp.ClientSession(auto_decompress=False) as session:
        for _ in range(_REDIRECTS + 1):
            headers = {"Accept": accept, "Accept-Encoding": "identity"}
            if authorization and url.origin() == first.origin():
                headers["Authorization"] = authorization
            try:
                async with session.get(url, headers=headers, allow_redirects=False) as response:
                    if response.status not in (301, 302, 303, 307, 308):
                        body = await _body(response, settings) if response.status == 200 else b""
                        return Reply(url, response.status, response.headers, body)
                    target = urljoin(str(url), response.headers.get("Location", ""))
            except aiohttp.ClientSSLError:
                raise failed(url, "its certificate is not trusted") from None
            except (aiohttp.ClientError, OSError, ValueError):
                # aiohttp's own words would quote the URL, and a signed one is a secret.
                raise failed(url, "the connection failed") from None
            url = settings.source_hosts.check(target)
    raise failed(first, f"it redirects more than {_REDIRECTS} times")


async def _body(response: aiohttp.ClientResponse, settings: Settings) -> bytes:
    body = bytearray()
    async for piece in response.content.iter_any():
        body += piece
        if len(body) > settings.download_bytes:
            raise over_limit("The download's size in bytes", settings.download_bytes)
    return bytes(body)


def check_sha256(data: bytes, expected: str | None, way_out: str) -> str:
    """Returns the hash."""
    found = hashlib.sha256(data).hexdigest()
    if expected and found != expected.lower().removeprefix("sha256:"):
        raise Problem("ChecksumMismatch", f"The download's sha256 is {found}. {way_out}")
    return found


def failed(url: URL, cause: str) -> Problem:
    return Problem(
        "FetchFailed", f"Cannot download from {url.origin()}: {cause}. Check the url and secretRef."
    )
