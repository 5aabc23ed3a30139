r"""Copies a ConfigMap to the members of a fleet that a selector picks, and reports on each.

Try it:

    reconcilekit dev examples/config_copy.py --cluster paris --cluster ohio \
        --apply examples/config_copy.yaml
"""

import attrs
from kubernetes_asyncio.client import V1ConfigMap, V1ObjectMeta

import reconcilekit as rk


@attrs.define
class ConfigCopySpec:
    config_map: str
    """The name of a ConfigMap in this namespace. Its copies have the same namespace and name."""
    cluster_selector: dict[str, str] = attrs.Factory(dict)
    """The labels that a member's Secret must have."""


@attrs.define
class ClusterStatus:
    name: str
    state: str
    message: str = ""


@attrs.define
class ConfigCopyStatus:
    observed_generation: int = 0
    clusters: list[ClusterStatus] = attrs.Factory(list)
    conditions: list[rk.Condition] = attrs.Factory(list)


@rk.resource(group="fleet.example.com", version="v1")
class ConfigCopy(rk.Resource):
    spec: ConfigCopySpec
    status: ConfigCopyStatus = attrs.Factory(ConfigCopyStatus)


by_config_map = rk.Index(ConfigCopy, by=lambda copy: copy.spec.config_map)


def copies_of(source: V1ConfigMap, cache: rk.Cache) -> list[rk.Key]:
    return cache.keys(by_config_map, source.metadata.name, namespace=source.metadata.namespace)


class ConfigCopyReconciler(rk.Reconciler[ConfigCopy]):
    owns = (rk.Watch(V1ConfigMap, in_fleet=True),)
    prunes = (V1ConfigMap,)
    watches = (rk.Watch(V1ConfigMap, to=copies_of),)
    indexes = (by_config_map,)
    finalizer = "fleet.example.com/copies"

    async def reconcile(self, copy: ConfigCopy, ctx: rk.Context) -> rk.Result | None:
        name, status = copy.spec.config_map, copy.status
        status.observed_generation = copy.metadata.generation
        source = await ctx.client.get_or_none(V1ConfigMap, name)
        if source is None:  # The copies stay as they are, and its creation wakes us.
            rk.set_condition(status.conditions, "Ready", False, reason="NoConfigMap")
            return None

        child = V1ConfigMap(
            metadata=V1ObjectMeta(name=name), data=source.data, binary_data=source.binary_data
        )
        status.clusters, retry = [], None
        for cluster in ctx.clusters(selector=copy.spec.cluster_selector):
            try:
                await ctx.apply(child, cluster=cluster)
                status.clusters.append(ClusterStatus(cluster, "Copied"))
            except rk.ClusterUnavailable as error:  # Its return wakes us.
                status.clusters.append(ClusterStatus(cluster, error.reason, error.message))
            except rk.ApiError as error:  # Such as a namespace that is missing there.
                status.clusters.append(ClusterStatus(cluster, "Failed", error.message))
                retry = rk.Poll(after=30)

        is_ready = all(one.state == "Copied" for one in status.clusters)
        reason = "Copied" if is_ready else "NotEverywhere"
        rk.set_condition(status.conditions, "Ready", is_ready, reason=reason)
        await ctx.prune()
        return retry


manager = rk.Manager(fleet=rk.Fleet(namespace="fleet"))
manager.add(ConfigCopyReconciler())
