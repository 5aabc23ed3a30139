import attrs
from kubernetes_asyncio.client import V1ConfigMap, V1ObjectMeta

import reconcilekit as rk


@attrs.define
class WidgetSpec:
    size: int = 1


@rk.resource(group="example.com", version="v1")  # The CRD is generated from this.
class Widget(rk.Resource):
    spec: WidgetSpec


class WidgetReconciler(rk.Reconciler[Widget]):
    owns = (V1ConfigMap,)  # A change to a child wakes its owner.

    async def reconcile(self, widget: Widget, ctx: rk.Context) -> None:
        meta = V1ObjectMeta(name=widget.metadata.name)
        await ctx.apply(V1ConfigMap(metadata=meta, data={"size": str(widget.spec.size)}))


manager = rk.Manager()
manager.add(WidgetReconciler())
