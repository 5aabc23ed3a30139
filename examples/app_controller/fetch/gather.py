"""Fetches a list of sources into one set of files."""

from collections.abc import Sequence

import anyio

import reconcilekit as rk

from ..problems import Problem
from ..settings import Settings
from ..sources import Git, Http, Inline, Source
from .archives import unpack
from .download import download
from .files import Collector, Files, clean_path
from .git import export_commit
from .local import ConfigMap, Secret, read_authorization, read_keys


async def gather(sources: Sequence[Source], ctx: rk.Context, settings: Settings) -> Files:
    collector = Collector(settings)
    for source in sources:
        if source.inline:
            for name, data in await _inline_files(source.inline, ctx):
                collector.count(len(data))
                collector.add(source.path, name, data)
        elif remote := source.http or source.git:
            archive = await _archive(remote, ctx, settings)
            await ctx.run_blocking(
                unpack, archive, collector, settings, sub_path=remote.sub_path, folder=source.path
            )
    return collector.files


async def _inline_files(inline: Inline, ctx: rk.Context) -> list[tuple[str, bytes]]:
    files = [(name, text.encode()) for name, text in inline.paths.items()]
    for entry in inline.paths_from:
        for kind, reference in ((ConfigMap, entry.config_map_ref), (Secret, entry.secret_ref)):
            if reference:
                folder = clean_path(reference.directory_path) or "."
                keys = await read_keys(ctx, kind, reference.name)
                files += [(f"{folder}/{key}", data) for key, data in keys.items()]
    return files


async def _archive(remote: Http | Git, ctx: rk.Context, settings: Settings) -> bytes:
    authorization = await read_authorization(ctx, remote.secret_ref)
    with anyio.move_on_after(settings.fetch_seconds):
        if isinstance(remote, Http):
            return await download(remote, authorization, settings)
        return await export_commit(remote, authorization, settings)
    raise Problem(
        "TimedOut", f"A fetch took over {settings.fetch_seconds:g} s. Check the source's server."
    )
