"""The RBAC that `manifests` prints, for home and for a member, is enough and no more."""

import json

import pytest
from click.testing import CliRunner
from kubernetes_asyncio.client import V1ConfigMap

import reconcilekit as rk
from reconcilekit.cli import main
from reconcilekit.cli.loading import load
from reconcilekit.model.yamltext import load_documents
from reconcilekit.testing.servers import base64_of
from tests.support.gadgets import Gadget, gadget, running
from tests.support.members import argo_cd_secret
from tests.support.waiting import eventually

OPERATOR = """
from kubernetes_asyncio.client import V1ConfigMap
import reconcilekit as rk
from tests.support.gadgets import FINALIZER, Gadget, config_map

class AtHome(rk.Reconciler[Gadget]):
    name = "at-home"
    owns = (rk.Watch(V1ConfigMap, in_fleet=True),)
    finalizer = FINALIZER
    permissions = (rk.Permission("pods", verbs=["list"], in_fleet=True),)

    async def reconcile(self, obj, ctx):
        await ctx.apply(config_map(obj.metadata.namespace), cluster="far")

class InMembers(rk.Reconciler[Gadget]):
    permissions = (rk.Permission("services", verbs=["list"], in_fleet=False),)

    async def reconcile(self, obj, ctx):
        obj.status.note = ctx.cluster

def new_manager(**options):
    manager = rk.Manager(fleet=rk.Fleet(namespace="{0}", timeout=10), **options)
    manager.add(AtHome())
    manager.add(InMembers(), in_fleet=True)
    return manager

manager = new_manager()
"""


def printed(*arguments):
    result = CliRunner().invoke(main, ["manifests", *map(str, arguments)])
    assert result.exit_code == 0, result.output
    return load_documents(result.stdout, source="manifests")


def resources_in(documents):
    return {
        name for one in documents for rule in one.get("rules", ()) for name in rule["resources"]
    }


async def test_an_operator_runs_under_the_rbac_for_home_and_for_a_member(
    client, member, control_plane, member_plane, namespace, tmp_path
):
    (path := tmp_path / "spread.py").write_text(OPERATOR.format(namespace))
    flags = path, f"--install-namespace={namespace}", f"--namespace={namespace}"
    at_home, in_member = printed(*flags, "--image=x"), printed(*flags, "--fleet-member")
    shared = {"gadgets", "gadgets/status", "events"}
    assert resources_in(at_home) == {*shared, "secrets", "services"}
    assert resources_in(in_member) == {*shared, "configmaps", "pods"}
    assert [one["kind"] for one in in_member][:2] == ["CustomResourceDefinition", "ServiceAccount"]

    user = f"system:serviceaccount:{namespace}:spread"
    for plane, documents in [(control_plane, at_home), (member_plane, in_member)]:
        roles = [one for one in documents if one["kind"].startswith("Role")]
        plane.kubectl("apply", "-f-", input="\n".join(map(json.dumps, roles)))

        async def is_granted(plane=plane):
            async with rk.Client.connect(kubeconfig=plane.kubeconfig_for(user)) as as_user:
                try:
                    return await as_user.list(Gadget, namespace=namespace) == []
                except rk.Forbidden:
                    return False

        await eventually(is_granted)
    pems = member_plane.ca_file.read_text(), *member_plane.client_certificate(user)
    tls = dict(zip(("caData", "certData", "keyData"), map(base64_of, pems), strict=True))
    config = {"bearerToken": None, "tlsClientConfig": tls}
    await client.create(
        argo_cd_secret(namespace, "far", member_plane, config=config, namespaces=namespace)
    )
    for there in (client, member):
        await there.create(gadget(namespace))
    kubeconfig = control_plane.kubeconfig_for(user)
    async with running(
        load(str(path)).new_manager(kubeconfig=kubeconfig, namespaces=[namespace])
    ) as manager:
        await manager.wait_settled()
        assert (await member.get(Gadget, "one", namespace=namespace)).status.note == "far"
        assert await member.get(V1ConfigMap, "one", namespace=namespace)
        await client.delete(gadget(namespace))
        await manager.wait_settled()
        assert await member.get_or_none(V1ConfigMap, "one", namespace=namespace) is None
        assert (manager.failures(), await client.list(Gadget, namespace=namespace)) == ({}, [])


@pytest.mark.parametrize(
    ("flags", "words"), [(["--fleet-member"], "has no fleet"), ([], "Missing option '--image'")]
)
def test_a_wrong_flag_is_named(flags, words):
    result = CliRunner().invoke(main, ["manifests", "examples/website.py", *flags])
    assert result.exit_code
    assert words in result.output
