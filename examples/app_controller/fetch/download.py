"""Downloads an archive from an allowed host."""

import hashlib

import aiohttp
from yarl import URL

from ..problems import Problem, over_limit
from ..settings import Settings
from ..sources import Http

_REDIRECTS = 5


async def download(source: Http, authorization: str | None, settings: Settings) -> bytes:
    url = first = settings.source_hosts.check(source.url)
    # A session for each download: tenants share no cookies or connections.
    async with aiohttp.ClientSession(auto_decompress=False) as session:
        for _ in range(_REDIRECTS + 1):
            headers = {"Accept-Encoding": "identity"}
            if authorization and url.origin() == first.origin():
                headers["Authorization"] = authorization
            try:
                async with session.get(url, headers=headers, allow_redirects=False) as response:
                    if response.status not in (301, 302, 303, 307, 308):
                        return _verified(await _body(response, settings), source)
                    target = url.join(URL(response.headers.get("Location", "")))
            except aiohttp.ClientSSLError:
                raise _failed(url, "its certificate is not trusted") from None
            except (aiohttp.ClientError, OSError, ValueError):
                # aiohttp's own words would quote the URL, and a signed one is a secret.
                raise _failed(url, "the connection failed") from None
            url = settings.source_hosts.check(str(target))
    raise _failed(first, f"it redirects more than {_REDIRECTS} times")


async def _body(response: aiohttp.ClientResponse, settings: Settings) -> bytes:
    if response.status != 200:
        raise _failed(response.url, f"it answered {response.status}")
    body = bytearray()
    async for piece in response.content.iter_any():
        body += piece
        if len(body) > settings.download_bytes:
            raise over_limit("The download's size in bytes", settings.download_bytes)
    return bytes(body)


def _verified(archive: bytes, source: Http) -> bytes:
    if (found := hashlib.sha256(archive).hexdigest()) != source.sha256.lower():
        raise Problem(
            "ChecksumMismatch",
            f"The download's sha256 is {found}. If you trust it, put that in the spec.",
        )
    return archive


def _failed(url: URL, cause: str) -> Problem:
    return Problem(
        "FetchFailed", f"Cannot download from {url.origin()}: {cause}. Check the url and secretRef."
    )
