"""Children, and passes that apply them."""

from kubernetes_asyncio import client as k8s

from tests.support.gadgets import Gadget, config_map

ConfigMap = k8s.V1ConfigMap
PRUNES = {"owns": (ConfigMap, k8s.V1Secret, k8s.V1Job), "prunes": (ConfigMap, k8s.V1Job)}


async def names(client, namespace, cls=ConfigMap):
    return "".join(one.metadata.name for one in await client.list(cls, namespace=namespace))


async def apply_source(obj, ctx):
    """Applies a ConfigMap for each letter of the source."""
    for name in obj.spec.source or "":
        await ctx.apply(config_map(obj.metadata.namespace, name, labels={"of": obj.metadata.name}))


async def apply_and_prune(obj, ctx):
    await apply_source(obj, ctx)
    await ctx.prune()


async def set_source(client, namespace, source):
    await client.patch(Gadget, "one", {"spec": {"source": source}}, namespace=namespace)


def job(image, **spec):
    pod = {"restartPolicy": "Never", "containers": [{"name": "job", "image": image}], **spec}
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": "job"},
        "spec": {"template": {"spec": pod}},
    }


LABELS = {"app": "web"}


def child(api_version, kind, **rest):
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": "child"}, **rest}


def workload(kind="Deployment", *, pod=(), spec=(), **container):
    containers = [{"name": "web", "image": "web", **container}]
    template = {"metadata": {"labels": LABELS}, "spec": {"containers": containers, **dict(pod)}}
    return child(
        "apps/v1",
        kind,
        spec={"selector": {"matchLabels": LABELS}, "template": template, **dict(spec)},
    )
