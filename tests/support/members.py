"""The Secrets that name a fleet's members, in each format, and a reconciler for their objects."""

import base64
import json

from kubernetes_asyncio.client import V1ConfigMap

import reconcilekit as rk
from reconcilekit.runtime.manager import runtime_of
from tests.support.gadgets import Gadget

Secret = rk.Untyped.of("v1", "Secret")


def kubeconfig_of(plane, *, server=None, cluster=None, **user):
    """Self-contained, as a member's must be. `user` replaces the administrator's token."""
    authority = base64.b64encode(plane.ca_file.read_bytes()).decode()
    where = {"server": server or plane.url, "certificate-authority-data": authority}
    return {
        "clusters": [{"name": "it", "cluster": where | (cluster or {})}],
        "users": [{"name": "it", "user": user or {"token": plane.token}}],
        "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
        "current-context": "it",
    }


def _secret(namespace, name, labels, /, **data):
    metadata = {"name": name, "namespace": namespace, "labels": labels}
    return {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": data}


def _text(kubeconfig):
    return kubeconfig if isinstance(kubeconfig, str) else json.dumps(kubeconfig)


def member_secret(namespace, name, kubeconfig, **labels):
    """As multicluster-runtime has it."""
    labels["sigs.k8s.io/multicluster-runtime-kubeconfig"] = "true"
    return _secret(namespace, name, labels, kubeconfig=_text(kubeconfig))


def cluster_api_secret(namespace, name, kubeconfig, suffix="kubeconfig", **labels):
    labels["cluster.x-k8s.io/cluster-name"] = name
    secret = _secret(namespace, f"{name}-{suffix}", labels, value=_text(kubeconfig))
    return secret | {"type": "cluster.x-k8s.io/secret"}


def argo_cd_secret(namespace, name, plane, *, server=None, config=None, labels=None, **data):
    authority = base64.b64encode(plane.ca_file.read_bytes()).decode()
    usual = {"bearerToken": plane.token, "tlsClientConfig": {"caData": authority}}
    data = {"name": name, "server": server or plane.url, **data}
    labels = {"argocd.argoproj.io/secret-type": "cluster", **(labels or {})}
    text = config if isinstance(config, str) else json.dumps(usual | (config or {}))
    return _secret(namespace, f"cluster-{name}", labels, config=text, **data)


class InFleet(rk.Reconciler[Gadget]):
    owns = (V1ConfigMap,)

    def __init__(self, act=None, **declared):
        self.passes, self.released_keys, self.act = [], [], act
        vars(self).update(declared)

    async def reconcile(self, obj, ctx):
        self.passes.append((ctx.cluster, obj.metadata.name, obj.spec.size))
        return await self.act(obj, ctx) if self.act else None

    async def released(self, keys, cluster=""):
        self.released_keys += [(cluster, key.name) for key in keys]

    def clusters(self):
        return {cluster for cluster, *_ in self.passes}


def problem_of(manager, name):
    engagement = runtime_of(manager).fleet.engagements.get(name)
    return engagement and engagement.problem
