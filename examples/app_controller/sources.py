"""The `fetch` part of a spec, which Apps, Packages and PackageRepositories share."""

from collections.abc import Iterator

import attrs

import reconcilekit as rk

NAME = r"^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$"
CHART_NAME = r"[A-Za-z0-9][-A-Za-z0-9_.]*"
# An entry whose field is misspelt reaches us empty, and would quietly change what is deployed.
REFERENCE_RULES = [
    rk.Rule(
        "self.all(entry, has(entry.configMapRef) != has(entry.secretRef))",
        message="give each exactly one of configMapRef, secretRef",
    )
]


def exactly_one_of(*names: str) -> rk.Rule:
    count = " + ".join(f"(has(self.{name}) ? 1 : 0)" for name in names)
    return rk.Rule(f"{count} == 1", message=f"set exactly one of {', '.join(names)}")


@attrs.define(kw_only=True)
class Reference:
    """A ConfigMap or Secret in the App's own namespace."""

    name: str = rk.field(pattern=NAME, max_length=253)


@attrs.define(kw_only=True)
class FolderReference(Reference):
    directory_path: str = rk.field(default="", description="The folder for its keys.")


@attrs.define(kw_only=True)
class PathsFrom:
    config_map_ref: FolderReference | None = None
    secret_ref: FolderReference | None = None


@attrs.define(kw_only=True)
class Inline:
    paths: dict[str, str] = rk.field(factory=dict, description="Each file's path and text.")
    paths_from: list[PathsFrom] = rk.field(factory=list, max_items=16, rules=REFERENCE_RULES)


@attrs.define(kw_only=True)
class Http:
    """A tar, tar.gz or zip archive, or one YAML or JSON file."""

    url: str = rk.field(max_length=2048)
    sha256: str | None = rk.field(default=None, pattern="^[0-9a-fA-F]{64}$")
    sub_path: str = ""
    secret_ref: Reference | None = rk.field(default=None, description="username and password.")


@attrs.define(kw_only=True)
class Git:
    url: str = rk.field(max_length=2048)
    ref: str = rk.field(default="HEAD", max_length=255, description="A branch, tag or commit.")
    sub_path: str = ""
    secret_ref: Reference | None = rk.field(default=None, description="username and password.")


@attrs.define(kw_only=True)
class ChartRepository:
    url: str = rk.field(max_length=2048, description="Such as https://host/charts or oci://host/a.")
    secret_ref: Reference | None = rk.field(default=None, description="username and password.")


@attrs.define(kw_only=True)
class HelmChart:
    name: str = rk.field(pattern=f"^{CHART_NAME}$", max_length=253)
    version: str = rk.field(default="*", max_length=256, description="A version, or a range.")
    repository: ChartRepository


@attrs.define(kw_only=True)
class Source:
    inline: Inline | None = None
    http: Http | None = None
    git: Git | None = None
    helm_chart: HelmChart | None = None
    path: str = rk.field(default="", description="The folder for this source's files.")
    include_paths: list[str] | None = rk.field(default=None, max_items=32)
    exclude_paths: list[str] | None = rk.field(default=None, max_items=32)

    @property
    def remote(self) -> Http | Git | ChartRepository | None:
        return self.helm_chart.repository if self.helm_chart else self.http or self.git

    def references(self) -> Iterator[tuple[str, str]]:
        """The kind and name of each object that it reads."""
        for entry in self.inline.paths_from if self.inline else ():
            if entry.config_map_ref:
                yield "ConfigMap", entry.config_map_ref.name
            if entry.secret_ref:
                yield "Secret", entry.secret_ref.name
        if self.remote and self.remote.secret_ref:
            yield "Secret", self.remote.secret_ref.name


FETCH_RULES = [
    rk.Rule(
        "self.all(s, [has(s.inline), has(s.http), has(s.git), has(s.helmChart)]"
        ".exists_one(given, given))",
        message="give each exactly one of inline, http, git, helmChart",
    )
]
