import pytest
from kubernetes_asyncio.client import V1Node, V1Secret

import reconcilekit as rk
from tests.support.gadgets import Fleet, Gadget, Noting


@pytest.mark.parametrize(
    ("resource", "options", "told"),
    [
        ("deployments", {}, "apps/deployments"),
        ("deployments.apps", {}, "names no resource"),
        ("pods/log", {}, "subresource="),
        ("apps/Deployment", {}, "plural"),
        (str, {}, "not a kind"),
        (V1Secret, {"verbs": "get"}, "verbs= takes a list"),
        (V1Secret, {"verbs": []}, "one or more"),
        (V1Secret, {"verbs": ["apply"]}, "create and patch"),
        (V1Secret, {"names": []}, "names= takes a list"),  # RBAC would read it as all names.
        (V1Secret, {"subresource": "/status"}, "no subresource"),
        (V1Secret, {"namespace": ""}, "cannot be a namespace"),
        (V1Secret, {"namespace": "a", "cluster_wide": True}, "Remove namespace="),
        (V1Node, {"namespace": "a"}, "Remove namespace="),
    ],
)
def test_a_bad_permission_is_refused_with_the_way_out(resource, options, told):
    with pytest.raises(rk.SetupError, match=told):
        rk.Permission(resource, **{"verbs": ["get"]} | options)


@pytest.mark.parametrize(
    ("permissions", "told"),
    [(rk.Permission(V1Secret, verbs=["get"]), "needs its comma"), ((V1Secret,), "rk.Permission")],
)
def test_permissions_are_checked_when_the_reconciler_is_added(permissions, told):
    with pytest.raises(rk.SetupError, match=told):
        rk.Manager().add(Noting(permissions=permissions))


def test_a_class_that_only_a_permission_names_is_among_those_that_need_a_crd():
    manager = rk.Manager()
    manager.add(Noting(permissions=(rk.Permission(Fleet, verbs=["list"]),)))
    assert manager._types() == [Gadget, Fleet]
