"""A kind in three versions, each of which holds something that the others cannot."""

import attrs

import reconcilekit as rk

GROUP = "versions.example.com"
V1, V2, V3 = (f"{GROUP}/v{number}" for number in (1, 2, 3))
STASH = "reconcilekit/conversion-data"


@attrs.define(kw_only=True)
class VolumeStatus:
    seen: str = ""


@attrs.define(kw_only=True)
class MountV1:
    name: str
    path: str | None = None


@attrs.define(kw_only=True)
class SpecV1:
    size: int
    zone: str | None = None
    legacy: str | None = None
    mounts: list[MountV1] | None = rk.field(default=None, list_type="map", list_map_keys=["name"])


@attrs.define(kw_only=True)
class Mount(MountV1):
    read_only: bool | None = None


@attrs.define(kw_only=True)
class Spec:
    capacity: int
    zones: list[str] | None = None
    replicas: int | None = rk.field(default=None, minimum=1, maximum=5)
    notes: str | None = None
    mounts: list[Mount] | None = rk.field(default=None, list_type="map", list_map_keys=["name"])


@attrs.define(kw_only=True)
class SpecV3:
    capacity: int
    tier: str | None = None


def up(wire):
    spec = wire.get("spec", {})
    if "size" in spec:
        spec["capacity"] = spec.pop("size")
    if "zone" in spec:
        spec["zones"] = [spec.pop("zone")]


def down(wire):
    spec = wire.get("spec", {})
    if "capacity" in spec:
        spec["size"] = spec.pop("capacity")
    if zones := spec.pop("zones", None):
        spec["zone"] = zones[0]


def unchanged(wire):
    pass


def picky_down(wire):
    if wire.get("spec", {}).get("capacity") == 13:
        raise ValueError("unlucky")
    down(wire)


def kinds(group=GROUP, *, storage="v2"):
    """The classes of v1, v2 and v3. A test that changes the CRD takes a group of its own."""

    def version(name, **options):
        return rk.resource(
            group=group, version=name, kind="Volume", storage=storage == name, **options
        )

    @version("v1", deprecated="Use v2 of Volume.")
    class VolumeV1(rk.Resource):
        spec: SpecV1
        status: VolumeStatus = attrs.Factory(VolumeStatus)

    @version("v2")
    class Volume(rk.Resource):
        spec: Spec
        status: VolumeStatus = attrs.Factory(VolumeStatus)

    @version("v3")
    class VolumeV3(rk.Resource):
        spec: SpecV3
        status: VolumeStatus = attrs.Factory(VolumeStatus)

    return VolumeV1, Volume, VolumeV3


VolumeV1, Volume, VolumeV3 = KINDS = kinds()


def new_manager(classes=KINDS, *, up=up, down=down):
    first, hub, third = classes
    manager = rk.Manager()
    manager.add_conversion(first, hub, up=up, down=down)
    manager.add_conversion(third, hub, up=unchanged, down=unchanged)
    return manager


def volume(api_version, name="data", /, **spec):
    return {"apiVersion": api_version, "kind": "Volume", "metadata": {"name": name}, "spec": spec}
