"""Gets one commit from a git server, as a tar archive.

Nothing is checked out, so the repository's links, hooks, filters and submodules never take effect.
"""

import os
import re
from collections.abc import Callable
from pathlib import Path

from yarl import URL

from ..problems import Problem, over_limit
from ..programs import Ended, run_program, scratch_folder
from ..settings import Settings
from ..sources import Git
from .files import clean_path, inside

# No option, and no refspec: neither a leading - or +, nor a colon or a wildcard.
_REF = re.compile(r"\w[\w./+@-]*")
_CONFIG = {
    # git could not check where a redirect leads against the allowed hosts.
    "http.followRedirects": "false",
    # The download stays one file, which is what the size limit applies to.
    "fetch.unpackLimit": "1",
    "maintenance.auto": "false",
}
# git's own words are never shown, because they repeat whatever the server said.
_CAUSES = {
    r"find remote ref|not our ref|unadvertised|invalid refspec": "it has no such ref",
    r"returned error: 30\d": "it redirects, and only the final URL will do",
    r"Authentication failed|read Username|returned error: 40[13]": "it refuses the credentials",
    r"not found|not valid": "there is no repository there",
    r"dumb http": "it does not speak git's smart protocol",
    r"certificate": "its certificate is not trusted",
    r"resolve host|connect to": "the connection failed",
}


async def export_commit(
    source: Git, authorization: str | None, is_wanted: Callable[[str], bool], settings: Settings
) -> tuple[bytes, str]:
    """The archive, and the commit's hash."""
    url = settings.source_hosts.check(source.url)
    if url.query_string:
        raise Problem("InvalidURL", "A git URL has no query. Remove it.")
    if not _REF.fullmatch(ref := source.ref.removeprefix("origin/")):
        raise Problem("InvalidRef", f"{ref!r} is not a git ref. Name a branch, tag or commit.")
    paths = [path] if (path := clean_path(source.sub_path)) else []
    variables = _variables(authorization)

    async with scratch_folder() as folder:

        async def git(*arguments: str, limit: int = settings.unpacked_bytes) -> Ended:
            return await run_program(
                "git",
                *arguments,
                folder=folder,
                variables=variables,
                memory_bytes=settings.program_memory_bytes,
                file_bytes=limit,
            )

        await git("init", "--bare", "--template=")
        _export_everything(folder)
        options = "--depth=1", "--no-tags", "--no-recurse-submodules"
        fetch = await git("fetch", *options, "--", str(url), ref, limit=settings.download_bytes)
        if any(p.stat().st_size > settings.download_bytes for p in folder.glob("objects/pack/*")):
            raise over_limit("The download's size in bytes", settings.download_bytes)
        if not fetch.succeeded:
            raise _failed(url, fetch.errors)

        listing = await git("ls-tree", "-rz", "FETCH_HEAD", "--", *paths)
        _check_listing(listing.output, lambda name: is_wanted(inside(path, name) or name), settings)
        archive = await git("archive", "--format=tar", "FETCH_HEAD", "--", *paths)
        if len(archive.output) > settings.unpacked_bytes:
            raise over_limit("The unpacked size in bytes", settings.unpacked_bytes)
        if not archive.succeeded:
            raise _failed(url, "")
        commit = await git("rev-parse", "FETCH_HEAD^{commit}")
        return archive.output, commit.output.decode().strip()


def _variables(authorization: str | None) -> dict[str, str]:
    config = dict(_CONFIG)
    if authorization:
        config["http.extraHeader"] = f"Authorization: {authorization}"
    if authorities := os.environ.get("SSL_CERT_FILE"):
        config["http.sslCAInfo"] = authorities
    variables = {
        "GIT_DIR": ".",
        "GIT_ALLOW_PROTOCOL": "http:https",
        "GIT_CONFIG_NOSYSTEM": "1",
        "GIT_LITERAL_PATHSPECS": "1",
        "GIT_TERMINAL_PROMPT": "0",
        # Not as arguments, which every process on the machine can read.
        "GIT_CONFIG_COUNT": str(len(config)),
    }
    for number, (key, value) in enumerate(config.items()):
        variables |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": value}
    return variables


def _export_everything(repository: Path) -> None:
    """Overrides .gitattributes, which could leave files out of the archive or rewrite them."""
    (repository / "info").mkdir()
    (repository / "info" / "attributes").write_text("* -export-ignore -export-subst\n")


def _check_listing(listing: bytes, is_wanted: Callable[[str], bool], settings: Settings) -> None:
    if not listing:
        raise Problem("FetchFailed", "The commit has no files there. Check ref and subPath.")
    if listing.count(b"\0") > settings.entries:
        raise over_limit("The number of files", settings.entries)
    # Left out silently, a submodule's objects would be pruned.
    for submodule in re.findall(rb"(?:^|\0)160000 [^\t]*\t([^\0]*)", listing):
        if is_wanted(name := submodule.decode(errors="replace")):
            raise Problem(
                "FetchFailed",
                f"{name!r} is a submodule. Put it in excludePaths, and fetch it by itself.",
            )


def _failed(url: URL, errors: str) -> Problem:
    known = (cause for pattern, cause in _CAUSES.items() if re.search(pattern, errors))
    return Problem(
        "FetchFailed",
        f"Cannot fetch from {url.origin()}: {next(known, 'git failed')}. "
        "Check the url, ref and secretRef.",
    )
