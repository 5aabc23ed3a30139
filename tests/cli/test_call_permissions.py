"""Each call works under the roles that `manifests` prints for its row in docs/shipping.md."""

import re
import sys
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner
from kubernetes_asyncio.client import (
    CoreV1Api,
    V1ConfigMap,
    V1Deployment,
    V1Pod,
    V1Secret,
    V1ServiceAccount,
)

import reconcilekit as rk
from reconcilekit.cli import main
from tests.api.helpers import config_map
from tests.api.test_everyday_calls import account, deployment
from tests.support.kubelet import node, pod
from tests.support.rbac import kubeconfig_of, wait_granted

PAGE = (Path(__file__).parents[2] / "docs/shipping.md").read_text()
OPERATOR = """
import reconcilekit as rk

class Caller(rk.Reconciler[rk.Untyped.of("v1", "LimitRange")]):
    permissions = ({permissions},)
    async def reconcile(self, obj, ctx): ...

manager = rk.Manager()
manager.add(Caller())
"""
# The resource that each row is tried on.
ROWS = {
    "`list`": "serviceaccounts",
    "`replace`": "configmaps",
    "`delete_collection`": "secrets",
    "`get_subresource`": "apps/deployments",
    "`patch` of a scale": "apps/deployments",
    "`get`": "apps/deployments",
    "`create_subresource`": "serviceaccounts",
    "`evict`": "pods",
    "`logs`": "pods",
    "An exec through `api_client`": "pods",
}


def permission_for(row, resource):
    subresource, verbs = re.search(rf"(?m)^\| {row} \|(.*)\|(.*)\|$", PAGE).groups()
    verbs = re.findall(r"`(\w+)`", verbs.partition(", and")[0])
    return f"rk.Permission({resource!r}, subresource={subresource.strip(' `') or None!r}, {verbs=})"


async def test_each_call_is_refused_before_and_allowed_after(
    control_plane, client, namespace, tmp_path, monkeypatch
):
    monkeypatch.setattr(sys, "path", list(sys.path))
    permissions = ", ".join(permission_for(*row) for row in ROWS.items())
    (source := tmp_path / "caller.py").write_text(OPERATOR.format(permissions=permissions))
    flags = ["--image=a", f"--namespace={namespace}", f"--install-namespace={namespace}"]
    text = CliRunner().invoke(main, ["manifests", str(source), *flags]).stdout
    [role] = [one for one in yaml.safe_load_all(text) if one["kind"] == "Role"]

    for one in account(namespace), deployment(namespace), pod("a", namespace, nodeName=namespace):
        await client.create(one)
    await client.create(config_map("a", namespace))
    settings = await client.get(V1ConfigMap, "a", namespace=namespace)
    here, user = {"namespace": namespace}, (namespace, "caller")
    scale = {"subresource": "scale", **here}

    async def run():
        async with caller.api_client(websocket=True) as api:
            execute = CoreV1Api(api).connect_get_namespaced_pod_exec
            assert await execute("a", namespace, command=["hi"], stdout=True) == "hi"

    calls = [
        lambda: caller.list(V1ServiceAccount, field_selector="metadata.name=a", **here),
        lambda: caller.replace(settings),
        lambda: caller.delete_collection(V1Secret, selector="a=b", **here),
        lambda: caller.get_subresource(V1Deployment, "web", **scale),
        lambda: caller.patch(V1Deployment, "web", {"spec": {"replicas": 1}}, **scale),
        lambda: caller.create_subresource(account(namespace), subresource="token", body={}),
        lambda: caller.logs("a", **here),
        run,
        lambda: caller.evict("a", **here),
    ]
    async with (
        node(client, namespace, tmp_path),
        rk.Client.connect(kubeconfig=kubeconfig_of(control_plane, user)) as caller,
    ):
        for call in calls:
            with pytest.raises(Exception, match=r"403|Bind this user"):
                await call()
        with pytest.raises(rk.Forbidden, match="Cannot deletecollection secrets"):
            await calls[2]()
        control_plane.kubectl("apply", "-f-", input=text)
        await wait_granted(client, user, role["rules"][-1], namespace)
        for call in calls:
            await call()
    assert (await client.get(V1Pod, "a", **here)).metadata.deletion_timestamp
