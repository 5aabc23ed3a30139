"""Makes a change to a ConfigMap, Secret or Package a change to the Apps that use it."""

from collections.abc import Iterator
from typing import Any

import reconcilekit as rk

from .fetch.local import ConfigMap, Secret
from .journal import SYNC
from .resources import App, Package


def _input_names(app: App) -> Iterator[str]:
    yield from (f"{kind}/{name}" for kind, name in app.spec.references())
    if app.spec.package_ref:
        yield f"Package/{app.spec.package_ref.ref_name}"


by_input = rk.Index(App, by=_input_names)


def _apps_reading(obj: rk.Untyped, cache: rk.Cache) -> list[rk.Key]:
    metadata = obj["metadata"]
    return cache.keys(by_input, f"{obj.kind}/{metadata['name']}", namespace=metadata["namespace"])


def _apps_following(package: Package, cache: rk.Cache) -> list[rk.Key]:
    return cache.keys(by_input, f"Package/{package.spec.ref_name}")


WATCHES: tuple[rk.Watch[Any], ...] = (
    # The cluster's ConfigMaps and Secrets would not fit in memory. A pass reads the few it needs.
    rk.Watch(ConfigMap, to=_apps_reading, metadata_only=True),
    rk.Watch(Secret, to=_apps_reading, metadata_only=True),
    rk.Watch(Package, to=_apps_following, when=(rk.generation_changed,)),
)


def inputs_of(app: App, package: Package | None, cache: rk.Cache) -> object:
    """Differs once anything has changed that the App is rendered from, other than a remote file."""
    versions: list[object] = [
        (one.metadata.uid, one.metadata.generation) for one in (app, package) if one
    ]
    versions.append(app.metadata.annotations.get(SYNC))
    for kind, name in app.spec.references():
        found = cache.get(rk.Untyped.of("v1", kind), name, namespace=app.metadata.namespace)
        versions.append(found and found["metadata"]["resourceVersion"])
    return versions
