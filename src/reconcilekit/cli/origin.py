"""Where a new project gets this library from. Never PyPI: that name is somebody else's."""

import importlib.metadata
import json
import re
import urllib.parse
import urllib.request
from pathlib import Path

import attrs

from reconcilekit.model.errors import SetupError

_WAY_OUT = "Give --library the path of a clone or wheel, or a URL such as git+https://HOST/REPO."


@attrs.frozen
class Origin:
    url: str
    """What follows the `@` of a requirement."""
    path: Path | None
    """The folder or file, if it is on this machine."""


def origin_of(given: str | None) -> Origin:
    text = _as_installed() if given is None else given
    is_url = re.match(r"(git\+(https?|ssh|file)|https?|file)://", text)
    if not text or (not is_url and re.search(r"://|^\w+@.+:", text)):
        raise SetupError(f"pip cannot install from that --library. {_WAY_OUT}")
    url = text if is_url else Path(text).resolve().as_uri()
    try:
        parts = urllib.parse.urlsplit(url)
    except ValueError:
        raise SetupError(f"The library's URL is broken. {_WAY_OUT}") from None
    # Over HTTP, a user name alone is often a token.
    if parts.password or (parts.username and parts.scheme != "git+ssh"):
        raise SetupError(
            "The library's URL holds credentials, which would be written into the project. "
            "Give --library a URL without them, and use a git credential helper."
        )
    if not re.fullmatch(r"[-\w.~:/@%+#=&?]+", url, re.ASCII):
        raise SetupError("The library's URL has characters that need percent-encoding.")
    return Origin(url, _local_path(parts) if parts.scheme.endswith("file") else None)


def _as_installed() -> str:
    record = importlib.metadata.distribution("reconcilekit").read_text("direct_url.json")
    if record is None:
        raise SetupError(f"This copy does not know where it was installed from. {_WAY_OUT}")
    source = json.loads(record)
    url = str(source["url"])
    if checkout := source.get("vcs_info"):
        url = f"{checkout['vcs']}+{url}@{checkout['commit_id']}"
    if folder := source.get("subdirectory"):
        url += f"#subdirectory={urllib.parse.quote(folder)}"
    return url


def _local_path(url: urllib.parse.SplitResult) -> Path:
    location = url.path.rsplit("@", 1)[0] if url.scheme == "git+file" else url.path
    path = Path(urllib.request.url2pathname(location))
    if not path.exists():
        raise SetupError(f"The library is not at {path}. {_WAY_OUT}")
    if re.search(r"""["'$\\*?\[]""", str(path)) or not str(path).isprintable():
        raise SetupError(f"A Dockerfile cannot name {path}. Move it to a plainer path. {_WAY_OUT}")
    return path
