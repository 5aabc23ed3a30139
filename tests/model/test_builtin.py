import json
import re

from kubernetes_asyncio.client import models

from reconcilekit.model.builtin import builtin_kind, is_model
from reconcilekit.model.codec import codec_for

MODELS = [cls for cls in vars(models).values() if is_model(cls)]
CODECS = [codec_for(cls) for cls in MODELS if builtin_kind(cls)]


def test_every_whole_object_that_the_package_ships_is_known():
    whole = [
        cls
        for cls in MODELS
        if "kind" in cls.openapi_types and cls.openapi_types.get("metadata") == "V1ObjectMeta"
    ]
    unknown = {re.sub(r".*V\d(beta\d)?", "", c.__name__) for c in whole if not builtin_kind(c)}
    assert unknown <= {"APIGroupDiscovery", "Eviction", "Scale", "TokenRequest"}
    assert len({(codec.api_version, codec.kind) for codec in CODECS}) == len(CODECS)


def test_the_table_agrees_with_discovery(control_plane):
    known = {(c.api_version, c.kind): (c.plural, c.namespaced) for c in CODECS}
    served = {}
    for line in control_plane.kubectl("api-resources", "--no-headers").splitlines():
        plural, *_, api_version, namespaced, kind = line.split()
        # The installed models may be older than the server.
        name = api_version.rpartition("/")[2].capitalize() + kind
        has_model = any(c.__name__.endswith(name) and "kind" in c.openapi_types for c in MODELS)
        if has_model and re.fullmatch(r"([a-z]+/|.*\.k8s\.io/)?v\w+", api_version):
            served[api_version, kind] = (plural, namespaced == "true")
    assert len(served) > 50
    assert {kind: known.get(kind) for kind in served} == served


def test_the_servers_own_objects_survive_a_round_trip(control_plane):
    by_kind = {(codec.api_version, codec.kind): codec for codec in CODECS}
    kinds = "services,clusterroles,flowschemas,leases,apiservices"
    listing = control_plane.kubectl("get", kinds, "-A", "-o", "json", "--show-managed-fields")
    for item in json.loads(listing)["items"]:
        codec = by_kind[item["apiVersion"], item["kind"]]
        present = {name: value for name, value in item.items() if value is not None}
        assert codec.encode(codec.decode(json.dumps(item).encode())) == present
