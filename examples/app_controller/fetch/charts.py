"""Pulls a packaged chart. helm itself could not be held to the allowed hosts."""

from collections.abc import Iterator
from typing import NamedTuple
from urllib.parse import urljoin

import yaml

import reconcilekit as rk

from ..problems import Problem
from ..settings import Settings
from ..sources import HelmChart
from ..versions import choose_chart_version, is_version
from .download import check_sha256, failed, get
from .oci import Registry, address_of

_MAX_DEPTH = 100


class _Listed(NamedTuple):
    url: str
    digest: str | None


async def pull_chart(
    chart: HelmChart, authorization: str | None, ctx: rk.Context, settings: Settings
) -> tuple[bytes, str]:
    """The archive, and its version."""
    if chart.repository.url.startswith("oci://"):
        registry = Registry(
            f"{chart.repository.url.rstrip('/')}/{chart.name}", authorization, settings
        )
        version = chart.version
        if not is_version(version):
            version = await ctx.run_blocking(_choose, chart, await registry.versions())
        return await registry.pull(version), version

    home = settings.source_hosts.check(chart.repository.url)
    base, _, query = str(home).partition("?")
    base = f"{base.rstrip('/')}/"
    index = (await get(f"{base}index.yaml?{query}", authorization, settings)).content()
    try:
        listed = await ctx.run_blocking(_versions_in, index, chart.name)
        version = await ctx.run_blocking(_choose, chart, list(listed))
        url = urljoin(base, listed[version].url)
    except (yaml.YAMLError, ValueError):
        raise failed(home, "its index.yaml is not that of a Helm repository") from None
    if address_of(url, settings).origin() != home.origin():
        authorization = None
    if url.startswith("oci://"):
        name = url.rpartition(":")[0] if ":" in url.rpartition("/")[2] else url
        return await Registry(name, authorization, settings).pull(version), version
    if url.startswith(base) and "?" not in url:
        url = f"{url}?{query}"
    archive = (await get(url, authorization, settings)).content()
    check_sha256(archive, listed[version].digest, "index.yaml has another. Tell its publisher.")
    return archive, version


def _choose(chart: HelmChart, offered: list[str]) -> str:
    offered = [version for version in offered if len(version) <= 128]
    if version := choose_chart_version(chart.version, offered):
        return version
    raise Problem(
        "FetchFailed",
        f"The repository has no version of {chart.name} that matches {chart.version!r}, among "
        f"{len(offered)} in all. Check the name and version.",
    )


def _versions_in(index: bytes, name: str) -> dict[str, _Listed]:
    entries: dict[object, dict[str, str]] = {}
    for path, text in _scalars(index):
        match path:
            case ["entries", chart, number, "version" | "digest" as field] if chart == name:
                entries.setdefault(number, {})[field] = text
            case ["entries", chart, number, "urls", 0] if chart == name:
                entries.setdefault(number, {})["url"] = text
            case ["entries", chart, *_] if entries and chart != name:
                break
    return {
        entry["version"]: _Listed(entry["url"], entry.get("digest"))
        for entry in reversed(entries.values())
        if {"version", "url"} <= entry.keys()
    }


def _scalars(data: bytes) -> Iterator[tuple[list[str | int | None], str]]:
    """Each value with its path. A large repository's index would not fit in memory once built."""
    path: list[str | int | None] = []  # A list's position, a mapping's key, or None before a key.
    for event in yaml.parse(data, yaml.CSafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            path.append(0 if isinstance(event, yaml.SequenceStartEvent) else None)
            if len(path) > _MAX_DEPTH:
                raise ValueError("too deep")
            continue
        if isinstance(event, yaml.CollectionEndEvent):
            path.pop()
        if not path:
            continue
        if path[-1] is None:
            path[-1] = str(getattr(event, "value", ""))
            continue
        if isinstance(event, yaml.ScalarEvent):
            yield path, event.value
        path[-1] = path[-1] + 1 if isinstance(path[-1], int) else None
