"""The custom resource that most scenarios reconcile."""

from typing import Any

import attrs

import reconcilekit as rk
from benchmarks.kinds.base import Kind

# Makes a stored object about 1 KB, not counting managedFields.
_PADDING = "x" * 640


@attrs.define
class WidgetSpec:
    """A Widget's spec: padding to give it a size, and a number to edit."""

    padding: str = ""
    edit: int = 0


@attrs.define
class WidgetStatus:
    """What the passes over a Widget write."""

    observed_generation: int = 0
    steps: int = 0
    done: bool = False
    stamp: int = 0


def widget_class(group: str) -> type[Any]:
    @rk.resource(group=group, version="v1")
    class Widget(rk.Resource):
        spec: WidgetSpec
        status: WidgetStatus = attrs.Factory(WidgetStatus)

    return Widget


class Widgets(Kind):
    """Each trial has an API group of its own, so that it sees no other trial's objects."""

    @property
    def group(self) -> str:
        return f"{self.trial_name}.example.com"

    @property
    def watch_path(self) -> str:
        return f"/apis/{self.group}/v1/widgets"

    def path_in(self, namespace: str) -> str:
        return f"/apis/{self.group}/v1/namespaces/{namespace}/widgets"

    def classes_to_install(self) -> list[type[Any]]:
        return [widget_class(self.group)]

    def manifest(self, key: rk.Key) -> dict[str, Any]:
        return {
            "apiVersion": f"{self.group}/v1",
            "kind": "Widget",
            "metadata": {"namespace": key.namespace, "name": key.name},
            "spec": {"padding": _PADDING},
        }

    def is_done(self, obj: dict[str, Any]) -> bool:
        status = obj.get("status", {})
        is_current = status.get("observedGeneration") == obj["metadata"]["generation"]
        return bool(status.get("done") and is_current)
