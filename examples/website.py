"""An operator that turns each Website into a ConfigMap, a Deployment and a Service.

Try it: reconcilekit dev examples/website.py --apply examples/website.yaml
"""

from collections.abc import Iterator

import attrs
from kubernetes_asyncio import client as k8s

import reconcilekit as rk

DIRECTORY = "website-directory"


@attrs.define
class WebsiteSpec:
    html: str = rk.field(max_length=100_000, description="The front page.")
    replicas: int = rk.field(default=1, minimum=1, maximum=20)
    image: str = "nginx:1.27"
    serve: bool = rk.field(default=True, description="False takes the site offline.")


@attrs.define
class WebsiteStatus:
    observed_generation: int = 0
    url: str | None = None
    conditions: list[rk.Condition] = attrs.Factory(list)


@rk.resource(
    group="example.com",
    version="v1",
    columns=[
        rk.Column("Replicas", ".spec.replicas"),
        rk.Column("Applied", '.status.conditions[?(@.type=="Applied")].status'),
        rk.Column("Available", '.status.conditions[?(@.type=="Available")].status'),
        rk.Column("URL", ".status.url"),
    ],
)
class Website(rk.Resource):
    """A static page, served by nginx."""

    spec: WebsiteSpec
    status: WebsiteStatus = attrs.Factory(WebsiteStatus)


class WebsiteReconciler(rk.Reconciler[Website]):
    # A change to a child wakes its Website. Deleting a Website deletes its children.
    owns = prunes = (k8s.V1ConfigMap, k8s.V1Deployment, k8s.V1Service)
    finalizer = "example.com/unlist"
    # `reconcilekit manifests` derives all other RBAC from the lines above.
    permissions = (
        rk.Permission(
            k8s.V1ConfigMap, verbs=["create", "patch"], names=[DIRECTORY], namespace="default"
        ),
    )

    async def reconcile(self, site: Website, ctx: rk.Context) -> None:
        # The status is saved when the pass ends, also if it raises.
        site.status.observed_generation = site.metadata.generation
        host = f"{site.metadata.name}.{site.metadata.namespace}.svc"
        url = f"http://{host}" if site.spec.serve else None
        try:
            # Only what has changed is sent.
            children = [await ctx.apply(child, recreate=True) for child in children_of(site)]
            await ctx.prune()
            await list_in_directory(site, ctx, url=url)
        except rk.ApiError as error:
            report(site, "Applied", False, reason="ApplyFailed", message=str(error))
            raise

        site.status.url = url
        if report(site, "Applied", True, reason="ChildrenApplied"):
            ctx.event("Applied", f"Applied generation {site.metadata.generation}")
        state = rk.readiness(*children)
        report(site, "Available", bool(state), reason=state.reason, message=state.message)

    async def finalize(self, site: Website, ctx: rk.Context) -> None:
        await list_in_directory(site, ctx, url=None)


def report(site: Website, condition: str, status: bool, *, reason: str, message: str = "") -> bool:
    """Sets a condition, and tells whether that changed it."""
    return rk.set_condition(
        site.status.conditions,
        condition,
        status,
        reason=reason,
        message=message,
        observed_generation=site.metadata.generation,
    )


async def list_in_directory(site: Website, ctx: rk.Context, *, url: str | None) -> None:
    """Keeps the site's entry in a ConfigMap that all sites share.

    The garbage collector cannot remove one entry of an object, so the finalizer does.
    """
    directory = k8s.V1ConfigMap(
        metadata=k8s.V1ObjectMeta(name=DIRECTORY, namespace="default"),
        data={f"{site.metadata.namespace}.{site.metadata.name}": url} if url else {},
    )
    # With a field manager for each site, an apply touches only that site's entry.
    await ctx.client.apply(directory, field_manager=f"website-{site.metadata.uid}")


def children_of(site: Website) -> Iterator[object]:
    name = site.metadata.name
    meta, labels = k8s.V1ObjectMeta(name=name), {"example.com/website": name}
    yield k8s.V1ConfigMap(metadata=meta, data={"index.html": site.spec.html})
    if site.spec.serve:  # Otherwise an earlier Service is pruned.
        ports = [k8s.V1ServicePort(port=80)]
        yield k8s.V1Service(metadata=meta, spec=k8s.V1ServiceSpec(selector=labels, ports=ports))

    mount = k8s.V1VolumeMount(name="page", mount_path="/usr/share/nginx/html")
    nginx = k8s.V1Container(name="nginx", image=site.spec.image, volume_mounts=[mount])
    page = k8s.V1Volume(name="page", config_map=k8s.V1ConfigMapVolumeSource(name=name))
    pod = k8s.V1PodSpec(containers=[nginx], volumes=[page])
    spec = k8s.V1DeploymentSpec(
        replicas=site.spec.replicas,
        selector=k8s.V1LabelSelector(match_labels=labels),
        template=k8s.V1PodTemplateSpec(metadata=k8s.V1ObjectMeta(labels=labels), spec=pod),
    )
    yield k8s.V1Deployment(metadata=meta, spec=spec)


manager = rk.Manager()
manager.add(WebsiteReconciler())

if __name__ == "__main__":
    manager.run()
