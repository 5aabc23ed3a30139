import base64
import datetime
import json

from reconcilekit.api.errors import KindNotServed
from tests.support.waiting import eventually


def config_map(name, namespace, *, labels=None, **data):
    metadata = {"name": name, "namespace": namespace, "labels": labels or {}}
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data}


def kubeconfig(cluster, user, **context):
    return {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "c", "cluster": cluster}],
        "users": [{"name": "u", "user": user}],
        "contexts": [{"name": "x", "context": {"cluster": "c", "user": "u", **context}}],
        "current-context": "x",
    }


def cluster_of(plane):
    return {"server": plane.url, "certificate-authority": str(plane.ca_file)}


def write_json(path, document):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document))
    return path


def encoded(text):
    return base64.encodebytes(text.encode()).decode()


class Plugin:
    """An exec plugin that prints what the test last gave it, and logs its runs."""

    def __init__(self, folder):
        self.folder = folder
        self.script = folder / "login"
        self.user = {
            "exec": {
                "apiVersion": "client.authentication.k8s.io/v1",
                "command": str(self.script),
                "args": ["hunter2"],
                "env": [{"name": "FOLDER", "value": str(folder)}],
                "interactiveMode": "Never",
                "provideClusterInfo": True,
            }
        }
        self.does('cat "$FOLDER/output"')

    def does(self, command):
        log = 'echo "$KUBERNETES_EXEC_INFO" >> "$FOLDER/runs"'
        self.script.write_text(f"#!/bin/sh\n{log}\n{command}\n")
        self.script.chmod(0o700)

    def issues(self, *, lifetime=None, **status):
        if lifetime:
            expiry = datetime.datetime.now(datetime.UTC) + datetime.timedelta(seconds=lifetime)
            status["expirationTimestamp"] = expiry.isoformat()
        head = {"apiVersion": self.user["exec"]["apiVersion"], "kind": "ExecCredential"}
        write_json(self.folder / "output", head | {"status": status})

    @property
    def runs(self):
        lines = (self.folder / "runs").read_text().splitlines()
        return [json.loads(line) for line in lines if line]


async def user_info(client):
    review = {"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"}
    return (await client.create(review))["status"]["userInfo"]


async def username(client):
    return (await user_info(client))["username"]


async def install_crd(client, group, kind, *, status=True):
    plural = f"{kind.lower()}s"
    schema = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    version = {
        "name": "v1",
        "served": True,
        "storage": True,
        "schema": {"openAPIV3Schema": schema},
        "subresources": {"status": {}} if status else {},
    }
    crd = await client.apply(
        {
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": f"{plural}.{group}"},
            "spec": {
                "group": group,
                "scope": "Namespaced",
                "names": {"kind": kind, "plural": plural},
                "versions": [version],
            },
        }
    )

    async def served():
        try:
            resource = await client._rest.discovery.resolve(f"{group}/v1", kind)
            return await client._rest.connection.request("GET", resource.path())
        except KindNotServed:
            return None

    await eventually(served)
    return crd
