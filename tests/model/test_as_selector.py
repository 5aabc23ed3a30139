import pytest
from kubernetes_asyncio.client import V1ConfigMap, V1LabelSelector, V1LabelSelectorRequirement

import reconcilekit as rk
from tests.support.gadgets import config_map, running

LABELS = {"bare": {}, "web": {"app": "web"}, "db": {"app": "db", "nothing": ""}}
NOT_WEB = V1LabelSelectorRequirement(key="app", operator="NotIn", values=["web"])
CASES = [
    (None, []),
    ({}, ["bare", "db", "web"]),
    (V1LabelSelector(), ["bare", "db", "web"]),
    ({"matchLabels": None, "matchExpressions": []}, ["bare", "db", "web"]),
    ({"matchLabels": {"app": "web"}}, ["web"]),
    ({"matchLabels": {"nothing": ""}}, ["db"]),
    ({"matchExpressions": [{"key": "app", "operator": "Exists", "values": None}]}, ["db", "web"]),
    (V1LabelSelector(match_expressions=[NOT_WEB]), ["bare", "db"]),
]


async def test_none_selects_nothing_and_empty_everything_live_and_cached(client, namespace, proxy):
    class Idle(rk.Reconciler[V1ConfigMap]):
        async def reconcile(self, obj, ctx):
            pass

    async def selected(reader, value):
        found = await reader.list(V1ConfigMap, namespace=namespace, selector=rk.as_selector(value))
        return sorted({one.metadata.name for one in found} & LABELS.keys())

    for name, labels in LABELS.items():
        await client.create(config_map(namespace, name, labels=labels))
    manager = rk.Manager(kubeconfig=proxy.kubeconfig, namespaces=[namespace])
    manager.add(Idle())
    async with running(manager):
        for value, expected in CASES:
            assert await selected(client, value) == expected
            assert await selected(manager.client, value) == expected
    assert not any("nothing" in repr(request) for request in proxy.requests)


@pytest.mark.parametrize(
    "value",
    [
        "app=web",
        {"app": "web"},
        {"match_labels": {"app": "web"}},
        {"matchLabels": "app=web"},
        {"matchLabels": {"app": None}},
        {"matchExpressions": {"key": "app"}},
        {"matchExpressions": [{"key": "app"}]},
        {"matchExpressions": [{"key": "app", "operator": "In", "values": "web"}]},
    ],
)
def test_what_is_no_label_selector_is_refused(value):
    with pytest.raises(rk.SetupError, match="selector"):
        rk.as_selector(value)
