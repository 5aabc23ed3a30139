"""Fetches a list of sources into one set of files."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence

import anyio

import reconcilekit as rk

from ..problems import Problem
from ..settings import Settings
from ..sources import Http, Inline, Source
from .archives import is_archive, unpack, unpack_chart
from .charts import pull_chart
from .download import check_sha256, get
from .files import MANIFEST_SUFFIXES, Collector, clean_path, path_filter
from .git import export_commit
from .local import ConfigMap, Secret, read_authorization, read_keys


async def gather(
    sources: Sequence[Source], into: Collector, ctx: rk.Context, settings: Settings
) -> str:
    """Returns what was fetched, in words for the status. They never hold a URL."""
    return ", ".join([await _fetch(source, into, ctx, settings) for source in sources])


@contextlib.contextmanager
def within_fetch_time(settings: Settings) -> Iterator[None]:
    with anyio.move_on_after(settings.fetch_seconds) as scope:
        yield
    if scope.cancelled_caught:
        raise Problem(
            "TimedOut",
            f"A fetch took over {settings.fetch_seconds:g} s. Check the source's server.",
        )


async def _fetch(source: Source, into: Collector, ctx: rk.Context, settings: Settings) -> str:
    authorization = (
        await read_authorization(ctx, source.remote.secret_ref) if source.remote else None
    )
    is_wanted = path_filter(source)

    def add(files: Iterable[tuple[str, bytes]]) -> None:
        for name, data in files:
            into.count(len(data))
            if is_wanted(clean_path(name)):
                into.add(source.path, name, data)

    async def add_archive(archive: bytes, sub_path: str) -> None:
        await ctx.run_blocking(
            unpack,
            archive,
            into,
            settings,
            sub_path=sub_path,
            folder=source.path,
            is_wanted=is_wanted,
        )

    if git := source.git:
        with within_fetch_time(settings):
            archive, commit = await export_commit(git, authorization, is_wanted, settings)
        await add_archive(archive, git.sub_path)
        return f"git {commit}"
    if chart := source.helm_chart:
        with within_fetch_time(settings):
            archive, version = await pull_chart(chart, authorization, ctx, settings)
        files = await ctx.run_blocking(unpack_chart, archive, Collector(settings), settings)
        files.pop(".helmignore", None)  # helm heeds it only in a folder, never in a package.
        add(files.items())
        return f"chart {chart.name} {version}"
    if http := source.http:
        with within_fetch_time(settings):
            data = (await get(http.url, authorization, settings)).content()
        sha256 = check_sha256(data, http.sha256, "If you trust it, put that in the spec.")
        if is_archive(data):
            await add_archive(data, http.sub_path)
        else:
            add([(_file_name(http, sha256, settings), data)])
        return f"sha256 {sha256}"
    add(await _inline_files(source.inline or Inline(), ctx))
    return "inline"


def _file_name(source: Http, sha256: str, settings: Settings) -> str:
    name = settings.source_hosts.check(source.url).name.lstrip(".")
    return name if name.lower().endswith(MANIFEST_SUFFIXES) else f"download-{sha256[:8]}.yaml"


async def _inline_files(inline: Inline, ctx: rk.Context) -> list[tuple[str, bytes]]:
    files = [(name, text.encode()) for name, text in inline.paths.items()]
    for entry in inline.paths_from:
        for kind, reference in ((ConfigMap, entry.config_map_ref), (Secret, entry.secret_ref)):
            if reference:
                folder = clean_path(reference.directory_path) or "."
                keys = await read_keys(ctx, kind, reference.name)
                files += [(f"{folder}/{key}", data) for key, data in keys.items()]
    return files
