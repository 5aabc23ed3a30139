"""From a spec to its files, and from those to its manifests."""

import attrs

import reconcilekit as rk

from ..deploy.crds import install_crds
from ..deploy.target import Target
from ..digests import digest_of
from ..fetch.dependencies import Dependencies
from ..fetch.files import Collector, Files, clean_path
from ..fetch.gather import gather
from ..problems import Problem, over_limit
from ..resources import App, HelmTemplate, Kustomize, Package, PackageRepository
from ..settings import Settings
from .helm import Release
from .kustomize import build
from .manifests import Hook, Manifest
from .plain import render_plain
from .unsupported import KUSTOMIZATIONS
from .values import Values, read_values

# Less text than this is parsed sooner than a thread could be asked to.
_SMALL_BYTES = 4096


@attrs.frozen(kw_only=True, repr=False)
class Fetched:
    """All that a revision is made from."""

    files: Files
    values: Values
    tool: HelmTemplate | Kustomize | None
    digest: str
    source: str


@attrs.frozen(kw_only=True, repr=False)
class Rendered:
    manifests: list[Manifest]
    digest: str
    source: str
    is_chart: bool = False
    hooks: list[Hook] = attrs.Factory(list)
    crds: list[Manifest] = attrs.Factory(list)
    """Those of crds/, cut down to their names."""
    has_read_secrets: bool = False


async def fetch_app(
    app: App, package: Package | None, namespace: str, ctx: rk.Context, settings: Settings
) -> Fetched:
    recipe, collector = package.spec if package else app.spec, Collector(settings)
    sources = recipe.fetch or ()
    values = await read_values(app.spec, package.spec.values if package else None, ctx, settings)
    source = await gather(sources, collector, ctx, settings)
    files, tool = collector.files, recipe.helm_template or recipe.kustomize
    charts = [one for one in sources if one.helm_chart]
    if not tool and charts:
        tool = HelmTemplate(path=charts[0].path)
    elif not tool and any(name in files for name in KUSTOMIZATIONS):
        tool = Kustomize()

    if isinstance(tool, HelmTemplate):
        root = clean_path(tool.path)
        if f"{root}/Chart.yaml".lstrip("/") not in files:
            raise Problem(
                "TemplateFailed",
                f"There is no Chart.yaml in {root or '.'!r}. Check helmTemplate.path.",
            )
        own = [one.helm_chart.repository for one in sources if one.helm_chart]
        logins = [*(tool.repositories or ()), *own]
        files = await Dependencies(collector, logins, ctx, settings).complete(root)
        tool = attrs.evolve(tool, path="", repositories=None, name=tool.name or app.metadata.name)
    digest = await digest_of([values, tool and rk.to_dict(tool), namespace], app, ctx, files)
    return Fetched(files=files, values=values, tool=tool, digest=digest, source=source)


async def render_app(
    fetched: Fetched,
    number: int,
    target: Target,
    ctx: rk.Context,
    settings: Settings,
    *,
    is_leaving: bool = False,
) -> Rendered:
    """`number` is the revision's. A chart's CRDs are installed first, so that it sees them."""
    files, tool = fetched.files, fetched.tool
    rendered = Rendered(manifests=[], digest=fetched.digest, source=fetched.source)
    if not isinstance(tool, HelmTemplate):
        if tool:
            output = await build(
                files, tool.path, ctx, settings, is_confidential=target.is_confidential
            )
            files = {"kustomize-output.yaml": output}
        manifests = await _render_plain(files, fetched.values, ctx, settings)
        _check_count(len(manifests), settings)
        return attrs.evolve(rendered, manifests=manifests)

    release = Release(
        name=tool.name or "",
        number=number,
        chart=files,
        values=fetched.values,
        template=tool,
        target=target,
        ctx=ctx,
        settings=settings,
    )
    if crds := [] if is_leaving else await release.crds():
        _check_count(len(crds), settings)
        await install_crds(crds, target)
    manifests, hooks, has_read_secrets = await release.render()
    _check_count(len(manifests) + len(hooks) + len(crds), settings)
    return attrs.evolve(
        rendered,
        manifests=manifests,
        is_chart=True,
        hooks=hooks,
        crds=[{key: crd[key] for key in ("apiVersion", "kind", "metadata")} for crd in crds],
        has_read_secrets=has_read_secrets,
    )


async def render_bundle(
    repository: PackageRepository, ctx: rk.Context, settings: Settings
) -> list[Manifest]:
    collector = Collector(settings)
    await gather(repository.spec.fetch, collector, ctx, settings)
    manifests = await _render_plain(collector.files, None, ctx, settings)
    _check_count(len(manifests), settings)
    return manifests


async def _render_plain(
    files: Files, values: Values | None, ctx: rk.Context, settings: Settings
) -> list[Manifest]:
    if not values and sum(map(len, files.values())) < _SMALL_BYTES:
        return render_plain(files, values, settings)
    return await ctx.run_blocking(render_plain, files, values, settings)


def _check_count(objects: int, settings: Settings) -> None:
    if not objects:
        raise Problem(
            "EmptyRender",
            "The sources gave no objects, so nothing was changed. Check the paths and values, and "
            "that the files end in .yaml, .yml or .json.",
        )
    if objects > settings.objects:
        raise over_limit("The number of objects", settings.objects)
