"""What must exist before what. Removal goes the other way."""

from ..resources import Item

NAMESPACE = "", "Namespace"
CRD = "apiextensions.k8s.io", "CustomResourceDefinition"

_FIRST = (
    ("Namespace", "CustomResourceDefinition"),
    ("ServiceAccount", "Role", "ClusterRole", "PriorityClass", "StorageClass"),
    ("RoleBinding", "ClusterRoleBinding", "ResourceQuota", "LimitRange", "NetworkPolicy"),
    ("ConfigMap", "Secret", "PersistentVolume", "PersistentVolumeClaim", "Service"),
)
# Until the workload behind one of these runs, it makes other requests fail.
_LAST = ("APIService", "MutatingWebhookConfiguration", "ValidatingWebhookConfiguration")


def stage_of(item: Item) -> int:
    group = item.identity.group
    # After their operator, and so removed while that can still finalize them.
    if "." in group and not group.endswith(".k8s.io"):
        return len(_FIRST) + 1
    if item.kind in _LAST:
        return len(_FIRST) + 2
    return next((stage for stage, kinds in enumerate(_FIRST) if item.kind in kinds), len(_FIRST))
