"""Puts in a chart's charts/ folder what it depends on, as `helm dependency build` would."""

import re
from collections.abc import Sequence
from typing import Any

import attrs

import reconcilekit as rk

from ..problems import Problem
from ..render.yamltext import YamlReader
from ..settings import Settings
from ..sources import CHART_NAME, ChartRepository, HelmChart
from ..versions import choose_chart_version
from .archives import unpack_chart
from .charts import pull_chart
from .files import Collector, Files, files_in, follow
from .gather import within_fetch_time
from .local import read_authorization

_PACKAGED = re.compile(r"((?:charts/[^/]+/)*charts/[^/._][^/]*)\.tgz")
_MAX_DEPTH = 8
# Matching ranges to pins takes quadratic time in both, and no timeout can stop it.
_MAX_LISTED, _MAX_VERSION_LENGTH = 200, 256


@attrs.frozen
class Dependencies:
    fetched: Collector
    logins: Sequence[ChartRepository]
    ctx: rk.Context
    settings: Settings

    async def complete(self, folder: str, depth: int = 0) -> Files:
        """The files of the chart in this folder, with those of its missing dependencies."""
        chart = files_in(folder, self.fetched.files)
        if "Chart.yaml" not in chart or depth > _MAX_DEPTH:
            raise _unusable(f"in {folder!r}", "it has no Chart.yaml, or depends on itself")
        missing = await self.ctx.run_blocking(_missing, chart, self.settings)
        for number, (name, version, url) in enumerate(missing):
            if url.startswith("file://"):
                files = await self.complete(follow(folder, url.removeprefix("file://")), depth + 1)
                added = {f"charts/{name}-{number}/{path}": data for path, data in files.items()}
            else:
                added = {f"charts/{name}-{number}.tgz": await self._pull(name, version, url)}
            for data in added.values():
                self.fetched.count(len(data))
            chart |= added
        return chart

    async def _pull(self, name: str, version: str, url: str) -> bytes:
        if not url.startswith(("https://", "http://", "oci://")):
            raise _unusable(name, "it is missing in charts/, and its repository is not a URL")
        # A chart's author must not choose where a tenant's credentials go.
        login = next((one for one in self.logins if one.url.rstrip("/") == url.rstrip("/")), None)
        authorization = await read_authorization(self.ctx, login.secret_ref if login else None)
        wanted = HelmChart(name=name, version=version, repository=ChartRepository(url=url))
        try:
            with within_fetch_time(self.settings):
                archive, _ = await pull_chart(wanted, authorization, self.ctx, self.settings)
        except Problem as problem:
            raise Problem(problem.reason, f"The dependency {name}: {problem}") from None
        return archive


def with_subcharts_unpacked(chart: Files, settings: Settings) -> Files:
    """This also holds packaged subcharts to the limits, before helm opens them."""
    total, unpacked, waiting = Collector(settings), {}, list(chart.items())
    while waiting:
        path, data = waiting.pop()
        if packaged := _PACKAGED.fullmatch(path):
            files = unpack_chart(data, total, settings)
            waiting += [(f"{packaged[1]}.d/{name}", content) for name, content in files.items()]
        else:
            unpacked[path] = data
    return unpacked


def _missing(chart: Files, settings: Settings) -> list[tuple[str, str, str]]:
    """The name, version and repository of each."""
    reader = YamlReader(settings)

    def read(path: str, files: Files = chart) -> dict[str, Any]:
        documents = reader.documents(files.get(path, b""), path)
        return documents[0] if documents and isinstance(documents[0], dict) else {}

    def listed(*paths: str) -> list[tuple[str, str, str]]:
        entries: object = next(filter(None, (read(path).get("dependencies") for path in paths)), [])
        if not isinstance(entries, list) or not all(isinstance(one, dict) for one in entries):
            raise _unusable("list", "each entry needs a name, version and repository")
        if len(entries) > _MAX_LISTED:
            raise _unusable("list", f"it has over {_MAX_LISTED} entries")
        if any(len(str(one.get("version"))) > _MAX_VERSION_LENGTH for one in entries):
            raise _unusable("list", f"a version in it has over {_MAX_VERSION_LENGTH} characters")
        return [
            (str(one.get("name")), str(one.get("version") or "*"), str(one.get("repository") or ""))
            for one in entries
        ]

    if not (wanted := listed("requirements.yaml", "Chart.yaml")):
        return []
    files = with_subcharts_unpacked(chart, settings)
    heads = [path for path in files if re.fullmatch(r"charts/[^/]+/Chart\.yaml", path)]
    present = [read(path, files).get("name") for path in heads]
    locked, missing = listed("Chart.lock", "requirements.lock"), []
    for name, version, url in wanted:
        if not re.fullmatch(CHART_NAME, name):
            raise _unusable("list", "a name in it is not valid")
        if name not in present:
            pins = [pin for other, pin, home in locked if (other, home) == (name, url)]
            missing.append((name, (pins and choose_chart_version(version, pins)) or version, url))
    return list(dict.fromkeys(missing))


def _unusable(name: str, cause: str) -> Problem:
    return Problem("FetchFailed", f"Cannot use the dependency {name}: {cause}. Correct Chart.yaml.")
