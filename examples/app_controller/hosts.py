"""Which servers tenants may make the controller talk to."""

import re
import string
from urllib.parse import quote, urlsplit

from yarl import URL

import reconcilekit as rk

from .problems import Problem

# A name or an address, with nothing that git, curl and aiohttp could read in different ways.
_HOST = re.compile(r"[a-z0-9_.-]+|[0-9a-f:]+")


class Hosts:
    """An allow-list such as "git.example.com, *.example.org:8443, http://mirror:8080".

    An entry without a scheme means HTTPS, and one without a port means the scheme's own.
    """

    def __init__(self, entries: str = "") -> None:
        self._allowed = [_parse_entry(entry) for entry in entries.replace(",", " ").split()]

    def check(self, text: str) -> URL:
        """The URL to use in place of `text`, which no message quotes: it may hold a token."""
        url = _http_url(text)
        if url is None or not _HOST.fullmatch(url.raw_host or ""):
            raise Problem("InvalidURL", "The URL must look like https://host/path. Correct it.")
        if "@" in url.raw_authority:
            raise Problem("InvalidURL", "The URL holds credentials. Move them to a Secret.")
        if not self.allows(url):
            raise Problem(
                "HostNotAllowed",
                f"{url.origin()} is not an allowed host. Ask the administrator to allow it.",
            )
        # yarl would rewrite escapes such as %2F and %7E, and so break a signature.
        parts = urlsplit(text)
        rest = f"{parts.path}?{parts.query}" if parts.query else parts.path
        return URL(f"{url.origin()}{quote(rest, safe=string.punctuation)}", encoded=True)

    def allows(self, url: URL) -> bool:
        return any(_covers(entry, url) for entry in self._allowed)


def _http_url(text: str) -> URL | None:
    try:
        url = URL(text)
        return url if url.scheme in ("http", "https") and url.host and url.port else None
    except ValueError:
        return None


def _parse_entry(entry: str) -> URL:
    url = _http_url(entry if "://" in entry else f"https://{entry}")
    if (
        url is None
        or url.path_qs != "/"
        or "@" in url.raw_authority
        or not _HOST.fullmatch((url.raw_host or "").removeprefix("*."))
    ):
        raise rk.SetupError(
            f"Cannot allow the host {entry.rpartition('@')[2]!r}. Write it like example.com, "
            "*.example.com:8443 or http://example.com, with no path or user."
        )
    return url


def _covers(entry: URL, url: URL) -> bool:
    allowed, host = entry.raw_host or "", url.raw_host or ""
    is_named = host.endswith(allowed[1:]) if allowed.startswith("*.") else host == allowed
    return is_named and (entry.scheme, entry.port) == (url.scheme, url.port)
