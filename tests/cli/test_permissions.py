import json
import sys

import pytest
import yaml
from click.testing import CliRunner
from kubernetes_asyncio.client import V1Node, V1Secret, V1Service

import reconcilekit as rk
from reconcilekit.cli import main
from reconcilekit.cli.rbac import needs_of
from reconcilekit.runtime.manager import spec_of
from reconcilekit.runtime.settings import Settings
from tests.support.gadgets import Fleet, Gadget, Noting
from tests.support.rbac import kubeconfig_of, wait_granted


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
        ("users", {"namespace": "a"}, "Remove namespace="),
        ("uids", {}, "authentication.k8s.io/uids"),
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
    assert spec_of(manager).types() == [Gadget, Fleet]


IMPERSONATOR = """
import reconcilekit as rk

class Impersonator(rk.Reconciler[rk.Untyped.of("v1", "ConfigMap")]):
    permissions = (
        rk.Permission("users", verbs=["impersonate"], names=["jo"]),
        rk.Permission("groups", verbs=["impersonate"]),
        rk.Permission("authentication.k8s.io/uids", verbs=["impersonate"]),
        rk.Permission(
            "authentication.k8s.io/userextras",
            subresource="example.com/team",
            verbs=["impersonate"],
        ),
        rk.Permission("certificates.k8s.io/signers", verbs=["approve"], names=["example.com/*"]),
    )
    async def reconcile(self, obj, ctx): ...

manager = rk.Manager()
manager.add(Impersonator())
"""


async def test_resources_that_only_rbac_knows_are_granted_where_the_server_asks(
    control_plane, client, namespace, tmp_path, monkeypatch
):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (source := tmp_path / "impersonator.py").write_text(IMPERSONATOR)
    flags = ["--image=a", f"--namespace={namespace}", f"--install-namespace={namespace}"]
    text = CliRunner().invoke(main, ["manifests", str(source), *flags]).stdout
    control_plane.kubectl("apply", "-f-", input=text)
    account = namespace, "impersonator"
    [role] = [one for one in yaml.safe_load_all(text) if one["kind"] == "ClusterRole"]
    assert "signers" in role["rules"][-1]["resources"]
    await wait_granted(client, account, role["rules"][-1], None)

    path = kubeconfig_of(control_plane, account)
    config = json.loads(path.read_text())
    extra = {"example.com/team": ["blue"]}
    wish = {"as": "jo", "as-groups": ["staff"], "as-uid": "7", "as-user-extra": extra}
    config["users"][0]["user"] |= wish
    path.write_text(json.dumps(config))
    reply = control_plane.kubectl("--kubeconfig", path, "auth", "whoami", "--output=json")
    user = json.loads(reply)["status"]["userInfo"]
    assert (user["username"], user["uid"], user["extra"]) == ("jo", "7", extra)
    assert "staff" in user["groups"]


def test_delete_is_granted_only_for_what_is_pruned_or_owned_anywhere():
    owns = V1Secret, V1Service, rk.Watch(V1Node, anywhere=True)
    manager = rk.Manager()
    manager.add(Noting(owns=owns, prunes=(V1Secret,), finalizer="example.com/nodes"))
    needs = needs_of(spec_of(manager).declarations, spec_of(manager), Settings(), home="default")
    assert {need.resource for need in needs if need.verb == "delete"} == {"secrets", "nodes"}
