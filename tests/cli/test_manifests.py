"""What `manifests` prints. test_installation.py runs the examples under it."""

import sys

import pytest
import yaml
from click.testing import CliRunner

from reconcilekit.cli import main

OPERATOR = """
from kubernetes_asyncio.client import V1ConfigMap, V1Deployment, V1Node
import reconcilekit as rk
from tests.support.gadgets import Fleet, Noting

class Fleets(rk.Reconciler[Fleet]):
    async def reconcile(self, obj, ctx): ...

class Maps(rk.Reconciler[V1ConfigMap]):
    owns = (V1Deployment,)
    watches = (rk.Watch(rk.Untyped.of("v1", "Node"), to=lambda obj, cache: []),)
    permissions = (
        rk.Permission("apps/deployments", subresource="scale", verbs=["patch"]),
        rk.Permission("secrets", verbs=["get"], names=["key"], namespace="vault"),
        rk.Permission("example.com/regions", verbs=["list"], cluster_wide=True),
        rk.Permission(V1Node, verbs=["get"], names=["covered"]),
    )
    async def reconcile(self, obj, ctx): ...

manager = rk.Manager({options})
manager.add(Fleets())
manager.add(Maps())
{more}
"""


@pytest.fixture
def invoke(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*flags, options="", more=""):
        (file := tmp_path / "My_Shop.py").write_text(OPERATOR.format(options=options, more=more))
        return CliRunner().invoke(main, ["manifests", str(file), "--image=shop:1", *flags])

    return run


@pytest.fixture
def manifests(invoke):
    def run(*flags, **code):
        done = invoke(*flags, **code)
        assert (done.exit_code, done.stderr) == (0, "")
        return list(yaml.safe_load_all(done.stdout))

    return run


def granted(manifests):
    return {
        " ".join(
            [role["metadata"].get("namespace", "*"), resource, *rule.get("resourceNames", ())]
        ): " ".join(rule["verbs"])
        for role in manifests
        for rule in role.get("rules", ())
        for resource in rule["resources"]
    }


def variables(workload):
    (container,) = workload["spec"]["template"]["spec"]["containers"]
    return {one["name"].removeprefix("RECONCILEKIT_"): one.get("value") for one in container["env"]}


def test_namespace_mode_grants_only_what_its_controllers_need_and_only_there(manifests):
    assert granted(manifests("--mode=namespace", "-n", "a", "--leader-election=lead")) == {
        "* nodes": "get list watch",
        "* regions": "list",
        "a configmaps": "get list watch patch",
        "a configmaps/finalizers": "update",
        "a deployments": "get list watch create patch",
        "a deployments/scale": "patch",
        "a events": "create patch",
        "my-shop-system leases": "create",
        "my-shop-system leases lead": "get list watch update patch",
        "vault secrets key": "get",
    }


def test_cluster_mode_grants_only_what_its_controllers_need(manifests):
    assert granted(manifests("--mode=cluster", "--shard-group=g", "--lease-namespace=locks")) == {
        "* fleets": "get list watch patch",
        "* fleets/status": "patch",
        "default events": "create patch",
        "locks leases": "get list watch create update patch delete",
    }


def test_a_namespace_selector_needs_all_namespaces_unless_some_are_named(manifests):
    alone = granted(manifests("--namespace-selector=team"))
    assert alone["* namespaces"] == "list watch"
    assert [name for name in alone if name[0] != "*"] == ["vault secrets key"]
    named = granted(manifests("--namespace-selector=team", "-n", "a", "-n", "b"))
    assert {"* namespaces", "a configmaps", "b configmaps"} <= named.keys()
    assert "* configmaps" not in named


def test_without_election_or_sharding_two_pods_never_run_at_once(manifests):
    spec = manifests(options="shutdown_grace=90.5")[-1]["spec"]
    assert (spec["replicas"], spec["strategy"]) == (1, {"type": "Recreate"})
    assert spec["template"]["spec"]["terminationGracePeriodSeconds"] > 90.5 + 5


def test_flags_beat_the_code_and_reach_the_pod_but_variables_do_not(manifests, monkeypatch):
    monkeypatch.setenv("RECONCILEKIT_NAMESPACE", "my-laptop")
    options = "leader_election='lead', selector={'tier': 'web'}, identity='me', http=':1'"
    workload = manifests("--shard-group=g", "--replicas=3", options=options)[-1]
    assert (workload["kind"], workload["spec"]["replicas"]) == ("Deployment", 3)
    found = variables(workload)
    expected = {"SHARD_GROUP": "g", "SELECTOR": "tier=web", "IDENTITY": None, "HTTP": ":8080"}
    assert expected.items() <= found.items()
    assert not {"NAMESPACE", "LEADER_ELECTION"} & found.keys()


@pytest.mark.parametrize("assigner", ["rk.Ordinal()", "rk.Pinned({'big': 'my-shop-0'})"])
def test_an_assigner_that_goes_by_names_gets_a_stateful_set(manifests, control_plane, assigner):
    found = manifests(
        "--install-namespace=default",
        "--no-crds",
        options=f"sharding=rk.Sharding(group='g', assigner={assigner})",
    )
    assert found[-1]["kind"] == "StatefulSet"
    assert not {"Namespace", "CustomResourceDefinition"} & {one["kind"] for one in found}
    control_plane.kubectl("apply", "--dry-run=server", "-f-", input=yaml.safe_dump(found[-1]))


def test_what_the_operator_prints_stays_out_of_the_yaml(invoke):
    assert invoke(more="print('loading')").stdout == invoke().stdout


def test_a_guessed_plural_is_told_of(invoke):
    done = invoke(more="manager.add(Noting(owns=(rk.Untyped.of('zoo.example/v1', 'Pony'),)))")
    assert "zoo.example/ponies" in done.stderr
    assert "* ponies" in granted(yaml.safe_load_all(done.stdout))


@pytest.mark.parametrize(
    ("flag", "told"),
    [
        ("--replicas=2", "--leader-election NAME or --shard-group"),
        ("--mode=namespace", "--namespace-selector"),
        ("--name=My Shop", "Give --name"),
        ("--image=", "is no image"),
        ("--install-namespace=A", "cannot be a namespace"),
        ("--http=127.0.0.1:80", "only a port"),
        ("--selector=", "Remove selector="),
    ],
)
def test_what_could_not_work_is_refused(invoke, flag, told):
    done = invoke(flag, options="selector='tier=web'")
    assert (done.exit_code, done.stdout) == (1, "")
    assert told in done.stderr
