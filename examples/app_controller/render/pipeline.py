"""From a spec to its manifests."""

import reconcilekit as rk

from ..fetch.files import Files
from ..fetch.gather import gather
from ..problems import Problem, over_limit
from ..resources import App, Package, PackageRepository
from ..settings import Settings
from .helm import Release, render_chart
from .manifests import Manifest
from .plain import render_plain
from .values import Values, read_values

# Less text than this is parsed sooner than a thread could be asked to.
_SMALL_BYTES = 4096


async def render_app(
    app: App, package: Package | None, namespace: str, ctx: rk.Context, settings: Settings
) -> list[Manifest]:
    recipe = package.spec if package else app.spec
    values = await read_values(app.spec, package.spec.values if package else None, ctx, settings)
    files = await gather(recipe.fetch or (), ctx, settings)
    if template := recipe.helm_template:
        release = Release(
            name=template.name or app.metadata.name,
            namespace=namespace,
            values=values,
            is_confidential=app.spec.is_confidential,
        )
        return _checked(await render_chart(files, template, release, ctx, settings), settings)
    return _checked(await _render_plain(files, values, ctx, settings), settings)


async def render_bundle(
    repository: PackageRepository, ctx: rk.Context, settings: Settings
) -> list[Manifest]:
    files = await gather(repository.spec.fetch, ctx, settings)
    return _checked(await _render_plain(files, None, ctx, settings), settings)


async def _render_plain(
    files: Files, values: Values | None, ctx: rk.Context, settings: Settings
) -> list[Manifest]:
    if not values and sum(map(len, files.values())) < _SMALL_BYTES:
        return render_plain(files, values, settings)
    return await ctx.run_blocking(render_plain, files, values, settings)


def _checked(manifests: list[Manifest], settings: Settings) -> list[Manifest]:
    if not manifests:
        raise Problem(
            "EmptyRender",
            "The sources gave no objects, so nothing was changed. Check the paths and values, and "
            "that the files end in .yaml, .yml or .json.",
        )
    if len(manifests) > settings.objects:
        raise over_limit("The number of objects", settings.objects)
    return manifests
