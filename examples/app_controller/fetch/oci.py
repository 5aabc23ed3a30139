"""Reads a chart from an OCI registry."""

import contextlib
import json
import re
from collections.abc import Iterator
from urllib.parse import urljoin

from yarl import URL

from ..problems import Problem
from ..settings import Settings
from .download import Reply, check_sha256, failed, get

_MANIFEST = "application/vnd.oci.image.manifest.v1+json"
_CHARTS = "application/vnd.cncf.helm.chart.content.v1.tar+gzip", "application/tar+gzip"
_MOST_PAGES = 50


def address_of(url: str, settings: Settings) -> URL:
    """The allowed URL for this one. oci:// means HTTPS, unless the host is allowed only as HTTP."""
    if url.startswith("oci://"):
        for scheme in ("https", "http"):
            with contextlib.suppress(Problem):
                return settings.source_hosts.check(url.replace("oci", scheme, 1))
    return settings.source_hosts.check(re.sub("^oci:", "https:", url))


class Registry:
    """One chart's place in a registry."""

    def __init__(self, url: str, authorization: str | None, settings: Settings) -> None:
        self._url = address_of(url, settings)
        self._base = f"{self._url.origin()}/v2{self._url.raw_path}"
        self._login = self._authorization = authorization
        self._settings = settings

    async def versions(self) -> list[str]:
        url, tags = f"{self._base}/tags/list", list[str]()
        for _ in range(_MOST_PAGES):
            reply = await self._get(url)
            with self._reading("list of tags"):
                # A tag cannot hold a plus sign, so helm writes an underscore.
                tags += [tag.replace("_", "+") for tag in json.loads(reply.content())["tags"] or ()]
                more = re.match(r'<([^>]+)>; *rel="?next', reply.headers.get("Link", ""))
                if not more:
                    return tags
                url = urljoin(self._base, more[1])
            if not url.startswith(f"{self._base}/") or len(tags) > 100_000:
                break
        raise failed(self._url, "its tags cannot all be listed, so name one version")

    async def pull(self, version: str) -> bytes:
        manifest = await self._get(f"{self._base}/manifests/{version.replace('+', '_')}", _MANIFEST)
        with self._reading("manifest of a Helm chart"):
            layers = json.loads(manifest.content())["layers"]
            [digest] = [layer["digest"] for layer in layers if layer["mediaType"] in _CHARTS]
            if not re.fullmatch("sha256:[0-9a-f]{64}", digest):
                raise ValueError("not a digest")
        archive = (await self._get(f"{self._base}/blobs/{digest}")).content()
        check_sha256(archive, digest, "The registry's manifest has another. Tell its publisher.")
        return archive

    async def _get(self, url: str, accept: str = "*/*") -> Reply:
        reply = await get(url, self._authorization, self._settings, accept=accept)
        challenge = reply.headers.get("WWW-Authenticate", "")
        # A host that we were redirected to has no say in where the credentials go.
        is_ours = reply.url.origin() == self._url.origin()
        if reply.status == 401 and is_ours and challenge.lower().startswith("bearer "):
            self._authorization = f"Bearer {await self._token(challenge)}"
            reply = await get(url, self._authorization, self._settings, accept=accept)
        return reply

    async def _token(self, challenge: str) -> str:
        asked = dict(re.findall(r'(\w+)="([^"]*)"', challenge))
        realm = self._settings.source_hosts.check(asked.get("realm", ""))
        if self._login and (self._url.scheme, realm.scheme) == ("https", "http"):
            raise failed(self._url, "it wants the credentials sent without TLS")
        scope = f"repository:{self._url.path.strip('/')}:pull"
        realm = realm.update_query(service=asked.get("service", ""), scope=scope)
        reply = await get(str(realm), self._login, self._settings)
        with self._reading("token"):
            granted = json.loads(reply.content())
            token: str = granted.get("token") or granted["access_token"]
            if not token.isprintable():
                raise ValueError("not a token")
        return token

    @contextlib.contextmanager
    def _reading(self, what: str) -> Iterator[None]:
        try:
            yield
        except (AttributeError, LookupError, RecursionError, TypeError, ValueError):
            raise failed(self._url, f"its reply is not a {what}") from None
