"""Kubernetes operators in async Python that serve changes ahead of backlog.

Only the names in the `__all__` of `reconcilekit` and `reconcilekit.testing` are public, with those
of their members that have no leading underscore. Every other module may change in any release.
So may the constructors of the classes that only the library makes: `Admission`, `Batch`,
`Cache`, `Change`, `Client`, `Context`, `Job`, `testing.Fault`, `testing.LocalFleet`,
`testing.MemberCluster` and `testing.Operator`.
"""

from reconcilekit.api.client import Client
from reconcilekit.api.errors import (
    AlreadyExists,
    ApiError,
    ClusterUnavailable,
    Conflict,
    Forbidden,
    Invalid,
    KindNotServed,
    NotFound,
    Unauthorized,
    Unreachable,
)
from reconcilekit.cache.index import Index
from reconcilekit.cache.typed import Cache, Change, Informer
from reconcilekit.coordination.assigners import (
    Assigner,
    Balanced,
    Layout,
    LoadAware,
    Ordinal,
    Pinned,
)
from reconcilekit.coordination.sharding import Sharding, by_object
from reconcilekit.model.conditions import Condition, find_condition, set_condition
from reconcilekit.model.convert import from_dict, to_dict
from reconcilekit.model.errors import DecodeError, SetupError
from reconcilekit.model.fields import Rule, field
from reconcilekit.model.key import Key
from reconcilekit.model.metadata import ObjectMeta, OwnerReference
from reconcilekit.model.quantity import Quantity
from reconcilekit.model.readiness import Readiness, readiness
from reconcilekit.model.resource import Column, Resource, Scale, resource
from reconcilekit.model.selector import as_selector
from reconcilekit.model.untyped import Untyped
from reconcilekit.runtime.fleet.base import ClusterConfig, ClusterProvider, Fleet
from reconcilekit.runtime.manager import Manager
from reconcilekit.runtime.passes.context import Context
from reconcilekit.runtime.reconciler.base import Batch, BatchReconciler, Reconciler
from reconcilekit.runtime.reconciler.permissions import Permission
from reconcilekit.runtime.reconciler.watch import (
    Watch,
    annotations_changed,
    generation_changed,
    labels_changed,
)
from reconcilekit.runtime.webhooks.base import Admission, Denied, Webhook
from reconcilekit.scheduling.fairness import Fairness, by_cluster, by_label, by_namespace
from reconcilekit.scheduling.key_queue import Job
from reconcilekit.scheduling.policy import (
    Backoff,
    Cause,
    Debounce,
    Lane,
    LanePolicy,
    Outcome,
    Poll,
    Quota,
    Requeue,
    Result,
    TerminalError,
    TransientError,
)
from reconcilekit.scheduling.scheduler import Scheduler, Workqueue

__all__ = [
    "Admission",
    "AlreadyExists",
    "ApiError",
    "Assigner",
    "Backoff",
    "Balanced",
    "Batch",
    "BatchReconciler",
    "Cache",
    "Cause",
    "Change",
    "Client",
    "ClusterConfig",
    "ClusterProvider",
    "ClusterUnavailable",
    "Column",
    "Condition",
    "Conflict",
    "Context",
    "Debounce",
    "DecodeError",
    "Denied",
    "Fairness",
    "Fleet",
    "Forbidden",
    "Index",
    "Informer",
    "Invalid",
    "Job",
    "Key",
    "KindNotServed",
    "Lane",
    "LanePolicy",
    "Layout",
    "LoadAware",
    "Manager",
    "NotFound",
    "ObjectMeta",
    "Ordinal",
    "Outcome",
    "OwnerReference",
    "Permission",
    "Pinned",
    "Poll",
    "Quantity",
    "Quota",
    "Readiness",
    "Reconciler",
    "Requeue",
    "Resource",
    "Result",
    "Rule",
    "Scale",
    "Scheduler",
    "SetupError",
    "Sharding",
    "TerminalError",
    "TransientError",
    "Unauthorized",
    "Unreachable",
    "Untyped",
    "Watch",
    "Webhook",
    "Workqueue",
    "annotations_changed",
    "as_selector",
    "by_cluster",
    "by_label",
    "by_namespace",
    "by_object",
    "field",
    "find_condition",
    "from_dict",
    "generation_changed",
    "labels_changed",
    "readiness",
    "resource",
    "set_condition",
    "to_dict",
]
