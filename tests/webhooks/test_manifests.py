"""What `manifests` prints for an operator with webhooks. No cluster is needed."""

import json
import sys

import pytest
from click.testing import CliRunner

from reconcilekit.cli import main
from tests.support.service import manifests

KETTLES = "tests.support.kettles"
GUARD = """
from kubernetes_asyncio.client import V1ConfigMap, V1Namespace, V1Pod
import reconcilekit as rk

class Pods(rk.Webhook[V1Pod]):
    selector, namespace_selector = "tier in (a,b),!skip", {"guarded": "yes"}
    caches = (V1ConfigMap,)
    permissions = (rk.Permission("nodes", verbs=["get"]),)
    async def validate(self, pod, request): ...

class Namespaces(rk.Webhook[V1Namespace]):
    async def validate(self, namespace, request): ...

manager = rk.Manager(%s)
manager.add_webhook(Pods())
manager.add_webhook(Namespaces())
"""


@pytest.fixture
def guard(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def write(arguments=""):
        (tmp_path / "guard.py").write_text(GUARD % arguments)
        return str(tmp_path / "guard.py")

    return write


def by_kind(*arguments):
    return {one["kind"]: one for one in manifests(*arguments)}


def grants(role):
    return {
        (resource, *rule.get("resourceNames", ())): " ".join(rule["verbs"])
        for rule in role["rules"]
        for resource in rule["resources"]
    }


def test_the_names_that_an_upgrade_applies_over_and_the_least_rbac():
    found = by_kind(KETTLES, "--name=k")
    names = [(kind, one["metadata"]["name"]) for kind, one in found.items()]
    assert names[-5:] == [
        ("Service", "k"),
        ("Secret", "k-webhook-certificates"),
        ("Deployment", "k"),
        ("MutatingWebhookConfiguration", "k.k-system"),
        ("ValidatingWebhookConfiguration", "k.k-system"),
    ]
    assert grants(found["Role"]) == {
        ("secrets", "k-webhook-certificates"): "get watch create patch"
    }
    others = {
        key: verbs
        for key, verbs in grants(found["ClusterRole"]).items()
        if not key[0].startswith(("kettles", "events"))
    }
    assert others == {
        ("customresourcedefinitions", "kettles.kitchen.example.com"): "get watch patch",
        ("mutatingwebhookconfigurations", "k.k-system"): "get watch patch",
        ("validatingwebhookconfigurations", "k.k-system"): "get watch patch",
    }


def test_the_service_leads_to_the_pods_port(guard, control_plane):
    found = by_kind(guard("webhook_address='127.0.0.1:7443'"), "--install-namespace=default")
    service, workload = found["Service"]["spec"], found["Deployment"]["spec"]
    (container,), (port,) = workload["template"]["spec"]["containers"], service["ports"]
    assert {"name": port["targetPort"], "containerPort": 7443} in container["ports"]
    assert {"name": "RECONCILEKIT_WEBHOOK_ADDRESS", "value": ":7443"} in container["env"]
    assert service["selector"] == workload["template"]["metadata"]["labels"]
    for webhook in found["ValidatingWebhookConfiguration"]["webhooks"]:
        assert webhook["clientConfig"]["service"]["port"] == port["port"]
    assert (workload["replicas"], workload["strategy"]["type"]) == (2, "RollingUpdate")
    control_plane.kubectl("create", "--dry-run=server", "-f-", input=json.dumps(found["Service"]))


def test_selectors_and_the_operators_namespaces_limit_a_webhook(guard):
    found = manifests(guard(), "--namespace=shop")
    pods, namespaces = found[-1]["webhooks"]
    assert pods["objectSelector"]["matchExpressions"] == [
        {"key": "skip", "operator": "DoesNotExist"},
        {"key": "tier", "operator": "In", "values": ["a", "b"]},
    ]
    assert pods["namespaceSelector"]["matchExpressions"] == [
        {"key": "guarded", "operator": "In", "values": ["yes"]},
        {"key": "kubernetes.io/metadata.name", "operator": "In", "values": ["shop"]},
    ]
    assert "namespaceSelector" not in namespaces
    roles = {one["metadata"].get("namespace"): grants(one) for one in found if "rules" in one}
    assert roles["shop"] == {("configmaps",): "get list watch"}
    assert roles[None][("nodes",)] == "get"


def test_with_cert_manager_the_secret_is_mounted_and_nothing_is_granted_for_it():
    found = by_kind(KETTLES, "--name=k", "--webhook-certificate=serving")
    pod = found["Deployment"]["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    env = {one["name"]: one.get("value") for one in container["env"]}
    assert pod["volumes"][-1]["secret"] == {"secretName": "serving"}
    assert container["volumeMounts"][-1]["mountPath"] == env["RECONCILEKIT_WEBHOOK_CERT_DIR"]
    assert not {"Secret", "Role"} & found.keys()
    assert not [key for key in grants(found["ClusterRole"]) if len(key) > 1]
    for kind in ("CustomResourceDefinition", "ValidatingWebhookConfiguration"):
        annotations = found[kind]["metadata"]["annotations"]
        assert annotations == {"cert-manager.io/inject-ca-from": "k-system/serving"}


@pytest.mark.parametrize(
    ("arguments", "flag", "message"),
    [
        ("", "--http=:9443", "Give --http another"),
        ("", "--webhook-certificate=ns/name", "the name alone"),
        ("", "--namespace-selector=size>3", "cannot select by size>3"),
        ("webhook_cert_dir='/certs'", "--name=guard", "Nothing would be mounted"),
    ],
)
def test_what_cannot_work_is_refused(guard, arguments, flag, message):
    done = CliRunner().invoke(main, ["manifests", guard(arguments), "--image=a:1", flag])
    assert (done.exit_code, done.stdout) == (1, "")
    assert message in done.stderr


@pytest.mark.parametrize("command", ["crds", "manifests --no-crds --image=a:1"])
def test_a_crd_without_its_conversion_is_warned_of(command, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert "must call this operator" in CliRunner().invoke(main, f"{command} {KETTLES}").stderr


@pytest.mark.parametrize("flag", ["", "--webhook-certificate=mine"])
def test_it_says_when_the_image_needs_the_extra(flag, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    done = CliRunner().invoke(main, f"manifests {KETTLES} --image=i {flag}")
    assert (done.exit_code, "extra `webhooks`" in done.stderr) == (0, not flag)
