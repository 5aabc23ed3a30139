"""An operator that turns each Website into a ConfigMap, a Deployment and a Service.

Try it: reconcilekit dev examples/website.py --apply examples/website.yaml
"""

import attrs
from kubernetes_asyncio import client as k8s

import reconcilekit as rk

DIRECTORY = "website-directory"


@attrs.define
class WebsiteSpec:
    html: str = rk.field(max_length=100_000, description="The front page.")
    replicas: int = rk.field(default=1, minimum=1, maximum=20)
    image: str = "nginx:1.27"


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
    owns = (k8s.V1ConfigMap, k8s.V1Deployment, k8s.V1Service)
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
        url = f"http://{site.metadata.name}.{site.metadata.namespace}.svc"
        try:
            await ctx.apply(page_for(site))
            await ctx.apply(service_for(site))
            deployment = await ctx.apply(deployment_for(site))
            await list_in_directory(site, ctx, url=url)
        except rk.ApiError as error:
            report(site, "Applied", False, reason="ApplyFailed", message=str(error))
            raise

        site.status.url = url
        if report(site, "Applied", True, reason="ChildrenApplied"):
            ctx.event("Applied", f"Applied generation {site.metadata.generation}")

        running = deployment.status.available_replicas or 0
        available = running >= site.spec.replicas
        reason = "ReplicasAvailable" if available else "WaitingForReplicas"
        message = f"{running} of {site.spec.replicas} replicas are available"
        report(site, "Available", available, reason=reason, message=message)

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


def page_for(site: Website) -> k8s.V1ConfigMap:
    return k8s.V1ConfigMap(
        metadata=k8s.V1ObjectMeta(name=site.metadata.name),
        data={"index.html": site.spec.html},
    )


def service_for(site: Website) -> k8s.V1Service:
    return k8s.V1Service(
        metadata=k8s.V1ObjectMeta(name=site.metadata.name),
        spec=k8s.V1ServiceSpec(selector=pod_labels(site), ports=[k8s.V1ServicePort(port=80)]),
    )


def deployment_for(site: Website) -> k8s.V1Deployment:
    name = site.metadata.name
    nginx = k8s.V1Container(
        name="nginx",
        image=site.spec.image,
        volume_mounts=[k8s.V1VolumeMount(name="page", mount_path="/usr/share/nginx/html")],
    )
    page = k8s.V1Volume(name="page", config_map=k8s.V1ConfigMapVolumeSource(name=name))
    return k8s.V1Deployment(
        metadata=k8s.V1ObjectMeta(name=name),
        spec=k8s.V1DeploymentSpec(
            replicas=site.spec.replicas,
            selector=k8s.V1LabelSelector(match_labels=pod_labels(site)),
            template=k8s.V1PodTemplateSpec(
                metadata=k8s.V1ObjectMeta(labels=pod_labels(site)),
                spec=k8s.V1PodSpec(containers=[nginx], volumes=[page]),
            ),
        ),
    )


def pod_labels(site: Website) -> dict[str, str]:
    return {"example.com/website": site.metadata.name}


manager = rk.Manager()
manager.add(WebsiteReconciler())

if __name__ == "__main__":
    manager.run()
