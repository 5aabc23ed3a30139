"""Tells from objects' statuses whether they are ready.

A message never quotes another controller's, which could hold a Secret's data, or a time that
would make every pass write its owner's status.
"""

import functools
import re
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import attrs

from reconcilekit.model import hints
from reconcilekit.model.codec import codec_of
from reconcilekit.model.lookup import attributes_of, items_at, number_at, text_at, value_at
from reconcilekit.model.resource import definition_of

# Narrower than what a condition allows, so that free text is never passed on as a reason.
_CAMEL_CASE_WORD = re.compile(r"[A-Z][A-Za-z0-9]{0,127}")


@attrs.frozen(kw_only=True)
class Readiness:
    """What `readiness` found. It is true when `state` is "ready".

    `reason` and `message` suit `set_condition`, and stay the same while the objects do.
    """

    state: Literal["ready", "progressing", "failed"]
    reason: str
    message: str

    def __bool__(self) -> bool:
        return self.state == "ready"


class _Unready(NamedTuple):
    """Why one object is not ready. `predicate` follows the object's name in the message."""

    reason: str
    predicate: str
    state: Literal["progressing", "failed"] = "progressing"


_TERMINATING = _Unready("Terminating", "is being deleted")
_NOT_OBSERVED = _Unready("NotObserved", "is waiting for its controller to see its latest spec")


def readiness(*objects: object) -> Readiness:
    """The worst state among `objects`, explained by the first object that is in it.

    It reads only the objects given, so pass what `ctx.apply` or a read returned. Built-in kinds
    have their own rules, and others go by the conditions Stalled, Reconciling and Ready.
    With no objects, it is ready.
    """
    worst: Readiness | None = None
    for obj in objects:
        unready = _check(obj)
        if unready and (worst is None or (worst.state, unready.state) == ("progressing", "failed")):
            message = f"{_name_of(obj)} {unready.predicate}"
            worst = Readiness(state=unready.state, reason=unready.reason, message=message)
    if worst is not None:
        return worst
    if len(objects) == 1:
        message = f"{_name_of(objects[0])} is ready"
    else:
        message = f"All {len(objects)} objects are ready" if objects else "Nothing to wait for"
    return Readiness(state="ready", reason="Ready", message=message)


def _check(obj: object) -> _Unready | None:
    if obj is None:
        raise TypeError("readiness() got None. Deal with a missing object before you call it.")
    if isinstance(obj, (list, tuple)):
        raise TypeError("readiness() takes each object as an argument. Use readiness(*objects).")
    codec = codec_of(obj)
    if value_at(obj, "metadata", "deletionTimestamp"):
        return _TERMINATING
    rule = _RULES.get((codec.api_version.rpartition("/")[0], codec.kind), _other_kind)
    return rule(obj, value_at(obj, "status"))


def _name_of(obj: object) -> str:
    namespace, name = text_at(obj, "metadata", "namespace"), text_at(obj, "metadata", "name")
    key = f"{namespace}/{name}" if namespace else name
    return f"{codec_of(obj).kind} {key}".rstrip()


def _deployment(obj: object, status: object) -> _Unready | None:
    if not _is_observed(obj, status):
        return _NOT_OBSERVED
    wanted = number_at(obj, "spec", "replicas", default=1)
    not_updated = _too_few(status, "updatedReplicas", wanted, "updated")
    unready = not_updated or _replicas(status, wanted)
    if unready is None:
        return None
    if progressing := _condition(status, "Progressing", "False"):
        return _Unready(_reason(progressing, "RolloutFailed"), "has failed to roll out", "failed")
    if not_updated and value_at(obj, "spec", "paused") is True:
        return _Unready("Paused", "is paused with pods still to update")
    return _replica_failure(status) or unready


def _stateful_set(obj: object, status: object) -> _Unready | None:
    if not _is_observed(obj, status):
        return _NOT_OBSERVED
    wanted = number_at(obj, "spec", "replicas", default=1)
    if _updates_on_delete(obj):
        return _replicas(status, wanted)
    partition = number_at(obj, "spec", "updateStrategy", "rollingUpdate", "partition")
    not_updated = _too_few(status, "updatedReplicas", wanted - partition, "updated")
    if unready := not_updated or _replicas(status, wanted):
        return unready
    if not partition and text_at(status, "currentRevision") != text_at(status, "updateRevision"):
        return _Unready("PodsNotUpdated", "is finishing its update")
    return None


def _daemon_set(obj: object, status: object) -> _Unready | None:
    if not _is_observed(obj, status):
        return _NOT_OBSERVED
    wanted = number_at(status, "desiredNumberScheduled")
    to_update = 0 if _updates_on_delete(obj) else wanted
    not_updated = _too_few(status, "updatedNumberScheduled", to_update, "updated")
    return not_updated or _too_few(status, "numberAvailable", wanted, "available")


def _replica_set(obj: object, status: object) -> _Unready | None:
    if not _is_observed(obj, status):
        return _NOT_OBSERVED
    wanted = number_at(obj, "spec", "replicas", default=1)
    return _replica_failure(status) or _replicas(status, wanted)


def _updates_on_delete(obj: object) -> bool:
    """Whether old pods stay until somebody deletes them, so that there is no rollout to await."""
    return text_at(obj, "spec", "updateStrategy", "type") == "OnDelete"


def _replicas(status: object, wanted: int) -> _Unready | None:
    # While there are extra pods, the available ones may be the old ones.
    if (count := number_at(status, "replicas")) > wanted:
        return _Unready("ExtraPods", f"has {count} pods and wants {wanted}")
    return _too_few(status, "availableReplicas", wanted, "available")


def _too_few(status: object, field: str, wanted: int, adjective: str) -> _Unready | None:
    if (count := number_at(status, field)) >= wanted:
        return None
    return _Unready(f"PodsNot{adjective.title()}", f"has {count} of {wanted} pods {adjective}")


def _replica_failure(status: object) -> _Unready | None:
    """Not a failed state: the controller keeps trying, as when a quota is used up."""
    if failure := _condition(status, "ReplicaFailure", "True"):
        return _Unready(_reason(failure, "ReplicaFailure"), "cannot create or delete its pods")
    return None


def _pod(obj: object, status: object) -> _Unready | None:
    # A finished Pod never runs again, whatever its generation.
    phase = text_at(status, "phase")
    if phase == "Succeeded":
        return None
    if phase == "Failed":
        return _Unready(_reason(status, "PodFailed"), "has failed", "failed")
    if _is_stale(obj, status):
        return _NOT_OBSERVED
    if ready := _condition(status, "Ready", "True"):
        return _NOT_OBSERVED if _is_stale(obj, ready) else None
    waits = [
        waiting
        for field in ("initContainerStatuses", "containerStatuses")
        for container in items_at(status, field)
        if (waiting := value_at(container, "state", "waiting"))
    ]
    if any(text_at(waiting, "reason") == "CrashLoopBackOff" for waiting in waits):
        return _Unready("CrashLoopBackOff", "has a container that keeps crashing", "failed")
    cause = waits[0] if waits else _condition(status, "PodScheduled", "False")
    return _Unready(_reason(cause, "PodNotReady"), "is not ready")


def _job(obj: object, status: object) -> _Unready | None:
    if failed := _condition(status, "Failed", "True"):
        return _Unready(_reason(failed, "JobFailed"), "has failed", "failed")
    if _condition(status, "Complete", "True"):
        return None
    if value_at(obj, "spec", "suspend") is True:
        return _Unready("Suspended", "is suspended")
    return _Unready("JobNotComplete", "has not completed")


def _claim(_: object, status: object) -> _Unready | None:
    phase = text_at(status, "phase")
    if phase == "Lost":
        return _Unready("ClaimLost", "has lost its volume", "failed")
    return None if phase == "Bound" else _Unready("NotBound", "is not bound to a volume")


def _service(obj: object, status: object) -> _Unready | None:
    if text_at(obj, "spec", "type") != "LoadBalancer":
        return None
    ingresses = items_at(status, "loadBalancer", "ingress")
    if any(text_at(one, "ip") or text_at(one, "hostname") for one in ingresses):
        return None
    return _Unready("NoAddress", "is waiting for its load balancer's address")


def _crd(_: object, status: object) -> _Unready | None:
    if refusal := _condition(status, "NamesAccepted", "False"):
        return _Unready(_reason(refusal, "NamesNotAccepted"), "has a name that is taken", "failed")
    if _condition(status, "Established", "True"):
        return None
    return _Unready("NotEstablished", "is not established")


def _api_service(_: object, status: object) -> _Unready | None:
    if _condition(status, "Available", "True"):
        return None
    return _Unready(_reason(_condition(status, "Available"), "NotAvailable"), "is not available")


def _namespace(_: object, status: object) -> _Unready | None:
    return _TERMINATING if text_at(status, "phase") == "Terminating" else None


def _disruption_budget(obj: object, status: object) -> _Unready | None:
    """A budget that allows no disruption is doing its job, so its counts do not matter."""
    return None if _is_observed(obj, status) else _NOT_OBSERVED


def _other_kind(obj: object, status: object) -> _Unready | None:
    if _is_stale(obj, status):
        return _NOT_OBSERVED
    stalled = _condition(status, "Stalled", "True")
    reconciling = _condition(status, "Reconciling", "True")
    ready = _condition(status, "Ready")
    decisive = stalled or reconciling or ready
    if not decisive:
        return _NOT_OBSERVED if _awaits_first_status(obj, status) else None
    if _is_stale(obj, decisive):
        return _NOT_OBSERVED
    if stalled:
        return _Unready(_reason(stalled, "Stalled"), "has stalled", "failed")
    if reconciling:
        return _Unready(_reason(reconciling, "Reconciling"), "is being reconciled")
    if _status_of(ready) == "True":
        return None
    return _Unready(_reason(ready, "NotReady"), "is not ready")


def _awaits_first_status(obj: object, status: object) -> bool:
    """Whether the object's class promises a report that its controller has not made yet."""
    if number_at(status, "observedGeneration") > 0:
        return False
    if isinstance(obj, dict):
        # Without a class, only a stored zero shows that the field is in use.
        return number_at(status, "observedGeneration", default=1) == 0 < _generation_of(obj)
    cls: type = type(obj)
    declared = _declared_status_fields(cls)
    if "observedGeneration" in declared:
        return not text_at(status, "observedGeneration")  # Some operators put a hash there.
    return "conditions" in declared and not value_at(status, "conditions")


@functools.cache
def _declared_status_fields(cls: type) -> frozenset[str]:
    """Of a `@resource` class. Built-in kinds declare fields that nothing ever fills."""
    if definition := definition_of(cls):
        for member in hints.wire_fields(cls, definition.resolver):
            if member.name == "status":
                return frozenset(attributes_of(hints.unwrap(member.hint)[0]))
    return frozenset()


def _generation_of(obj: object) -> int:
    return number_at(obj, "metadata", "generation")


def _is_observed(obj: object, status: object) -> bool:
    """For kinds whose controller always says which generation it has seen."""
    return number_at(status, "observedGeneration") >= max(_generation_of(obj), 1)


def _is_stale(obj: object, report: object) -> bool:
    """Whether a status or condition says that it is about an earlier spec. Zero says nothing."""
    observed = number_at(report, "observedGeneration")
    return observed != 0 and observed < _generation_of(obj)


def _condition(status: object, name: str, having: str | None = None) -> Any:
    """The condition of this type, if there is one, and its status is `having` where given."""
    for condition in items_at(status, "conditions"):
        if text_at(condition, "type") == name:
            return condition if having is None or _status_of(condition) == having else None
    return None


def _status_of(condition: object) -> str:
    # A CRD may declare it as a boolean.
    value = value_at(condition, "status")
    return str(value) if isinstance(value, bool) else text_at(condition, "status")


def _reason(report: object, fallback: str) -> str:
    reason = text_at(report, "reason")
    return reason if _CAMEL_CASE_WORD.fullmatch(reason) else fallback


_RULES: dict[tuple[str, str], Callable[[object, object], _Unready | None]] = {
    ("", "Namespace"): _namespace,
    ("", "PersistentVolumeClaim"): _claim,
    ("", "Pod"): _pod,
    ("", "ReplicationController"): _replica_set,
    ("", "Service"): _service,
    ("apiextensions.k8s.io", "CustomResourceDefinition"): _crd,
    ("apiregistration.k8s.io", "APIService"): _api_service,
    ("apps", "DaemonSet"): _daemon_set,
    ("apps", "Deployment"): _deployment,
    ("apps", "ReplicaSet"): _replica_set,
    ("apps", "StatefulSet"): _stateful_set,
    ("batch", "Job"): _job,
    ("policy", "PodDisruptionBudget"): _disruption_budget,
}
