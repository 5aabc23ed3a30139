import copy
import enum
import json
import subprocess
import sys

import attrs
import pytest
from kubernetes_asyncio import client as models

import reconcilekit as rk
from reconcilekit.model.codec import codec_for

DEPLOYMENT, STATEFUL_SET = "apps/v1 Deployment", "apps/v1 StatefulSet"
DAEMON_SET, REPLICA_SET = "apps/v1 DaemonSet", "apps/v1 ReplicaSet"
JOB, POD, CLAIM, SERVICE = "batch/v1 Job", "v1 Pod", "v1 PersistentVolumeClaim", "v1 Service"
CRD = "apiextensions.k8s.io/v1 CustomResourceDefinition"
API_SERVICE = "apiregistration.k8s.io/v1 APIService"
BUDGET, THING = "policy/v1 PodDisruptionBudget", "example.com/v1 Thing"


def document(kind, spec=None, status=None, **metadata):
    api_version, name = kind.split()
    metadata = {"name": "one", "namespace": "home", "generation": 2} | metadata
    header = {"apiVersion": api_version, "kind": name, "metadata": metadata}
    return header | {"spec": spec, "status": status}


def condition(name, status="True", **more):
    return {"type": name, "status": status, **more}


def having(*conditions):
    return {"conditions": list(conditions)}


def waiting(reason, field="containerStatuses"):
    return {field: [{"state": {"running": {}}}, {"state": {"waiting": {"reason": reason}}}]}


def verdict(*objects):
    found = rk.readiness(*objects)
    return "ready" if found else f"{found.state} {found.reason}"


SEEN, STALE = {"observedGeneration": 2}, {"observedGeneration": 1}
THREE = {"replicas": 3}
DONE = SEEN | {"replicas": 3, "updatedReplicas": 3, "availableReplicas": 3}
ONE_UPDATED, TWO_AVAILABLE = DONE | {"updatedReplicas": 1}, DONE | {"availableReplicas": 2}
LATE = having(condition("Progressing", "False", reason="ProgressDeadlineExceeded"))
OVER_QUOTA = having(condition("ReplicaFailure", reason="FailedCreate"))
ON_DELETE = THREE | {"updateStrategy": {"type": "OnDelete"}}
PARTITIONED = THREE | {"updateStrategy": {"rollingUpdate": {"partition": 2}}}
REVISIONS = {"currentRevision": "a", "updateRevision": "b"}
NODES = SEEN | {"desiredNumberScheduled": 2, "updatedNumberScheduled": 2, "numberAvailable": 2}
BALANCER = {"type": "LoadBalancer"}
READY = having(condition("Ready"))
UNSCHEDULABLE = having(condition("PodScheduled", "False", reason="Unschedulable"))

CASES = [
    (DEPLOYMENT, THREE, DONE, "ready"),
    (DEPLOYMENT, {"replicas": 0}, SEEN, "ready"),
    (DEPLOYMENT, {"replicas": 0}, {}, "progressing NotObserved"),
    (DEPLOYMENT, {}, SEEN, "progressing PodsNotUpdated"),
    (DEPLOYMENT, THREE, DONE | STALE, "progressing NotObserved"),
    (DEPLOYMENT, THREE, ONE_UPDATED, "progressing PodsNotUpdated"),
    (DEPLOYMENT, THREE, TWO_AVAILABLE, "progressing PodsNotAvailable"),
    (DEPLOYMENT, THREE, DONE | {"replicas": 4}, "progressing ExtraPods"),
    (DEPLOYMENT, THREE | {"paused": True}, ONE_UPDATED, "progressing Paused"),
    (DEPLOYMENT, THREE | {"paused": True}, DONE, "ready"),
    (DEPLOYMENT, THREE, SEEN | OVER_QUOTA, "progressing FailedCreate"),
    (DEPLOYMENT, THREE, ONE_UPDATED | LATE, "failed ProgressDeadlineExceeded"),
    (DEPLOYMENT, THREE, ONE_UPDATED | LATE | STALE, "progressing NotObserved"),
    (DEPLOYMENT, THREE, DONE | LATE, "ready"),
    (STATEFUL_SET, THREE, DONE, "ready"),
    (STATEFUL_SET, THREE, DONE | STALE, "progressing NotObserved"),
    (STATEFUL_SET, THREE, ONE_UPDATED, "progressing PodsNotUpdated"),
    (STATEFUL_SET, THREE, DONE | REVISIONS, "progressing PodsNotUpdated"),
    (STATEFUL_SET, THREE, DONE | {"replicas": 4}, "progressing ExtraPods"),
    (STATEFUL_SET, PARTITIONED, ONE_UPDATED | REVISIONS, "ready"),
    (STATEFUL_SET, PARTITIONED, DONE | {"updatedReplicas": 0}, "progressing PodsNotUpdated"),
    (STATEFUL_SET, ON_DELETE, ONE_UPDATED | REVISIONS, "ready"),
    (STATEFUL_SET, ON_DELETE, TWO_AVAILABLE, "progressing PodsNotAvailable"),
    (DAEMON_SET, {}, NODES, "ready"),
    (DAEMON_SET, {}, SEEN, "ready"),
    (DAEMON_SET, {}, {"desiredNumberScheduled": 0}, "progressing NotObserved"),
    (DAEMON_SET, {}, NODES | {"numberAvailable": 1}, "progressing PodsNotAvailable"),
    (DAEMON_SET, {}, NODES | {"updatedNumberScheduled": 1}, "progressing PodsNotUpdated"),
    (DAEMON_SET, ON_DELETE, NODES | {"updatedNumberScheduled": 1}, "ready"),
    (REPLICA_SET, THREE, DONE, "ready"),
    (REPLICA_SET, THREE, DONE | STALE, "progressing NotObserved"),
    (REPLICA_SET, THREE, SEEN | OVER_QUOTA, "progressing FailedCreate"),
    ("v1 ReplicationController", THREE, DONE, "ready"),
    ("v1 ReplicationController", THREE, TWO_AVAILABLE, "progressing PodsNotAvailable"),
    (POD, {}, {"phase": "Running"} | READY, "ready"),
    (POD, {}, {"phase": "Running"} | READY | STALE, "progressing NotObserved"),
    (POD, {}, {"phase": "Running"}, "progressing PodNotReady"),
    (POD, {}, {"phase": "Succeeded"} | STALE, "ready"),
    (POD, {}, {"phase": "Failed"}, "failed PodFailed"),
    (POD, {}, {"phase": "Failed", "reason": "Evicted"} | READY, "failed Evicted"),
    (POD, {}, UNSCHEDULABLE, "progressing Unschedulable"),
    (POD, {}, waiting("ImagePullBackOff"), "progressing ImagePullBackOff"),
    (POD, {}, waiting("CrashLoopBackOff"), "failed CrashLoopBackOff"),
    (POD, {}, waiting("CrashLoopBackOff", "initContainerStatuses"), "failed CrashLoopBackOff"),
    (JOB, {}, having(condition("Complete")), "ready"),
    (JOB, {}, {"active": 1, "startTime": "2025-01-01T00:00:00Z"}, "progressing JobNotComplete"),
    (JOB, {}, {"failed": 1} | having(condition("Failed", "False")), "progressing JobNotComplete"),
    (JOB, {"suspend": True}, {}, "progressing Suspended"),
    (JOB, {}, having(condition("Failed", reason="DeadlineExceeded")), "failed DeadlineExceeded"),
    ("batch/v1 CronJob", {"suspend": True}, {}, "ready"),
    (CLAIM, {}, {"phase": "Bound"}, "ready"),
    (CLAIM, {}, {"phase": "Pending"}, "progressing NotBound"),
    (CLAIM, {}, {"phase": "Lost"}, "failed ClaimLost"),
    (SERVICE, {"type": "ClusterIP"}, {}, "ready"),
    (SERVICE, BALANCER | {"clusterIP": "10.0.0.1"}, {}, "progressing NoAddress"),
    (SERVICE, BALANCER, {"loadBalancer": {"ingress": [{}]}}, "progressing NoAddress"),
    (SERVICE, BALANCER, {"loadBalancer": {"ingress": [{"ip": "192.0.2.1"}]}}, "ready"),
    (SERVICE, BALANCER, {"loadBalancer": {"ingress": [{"hostname": "example.com"}]}}, "ready"),
    (CRD, {}, having(condition("Established")), "ready"),
    (CRD, {}, having(condition("Established", "False")), "progressing NotEstablished"),
    (CRD, {}, having(condition("NamesAccepted", "False")), "failed NamesNotAccepted"),
    (API_SERVICE, {}, having(condition("Available")), "ready"),
    (API_SERVICE, {}, having(condition("Available", "False", reason="Gone")), "progressing Gone"),
    (API_SERVICE, {}, {}, "progressing NotAvailable"),
    ("v1 Namespace", {}, {"phase": "Active"}, "ready"),
    ("v1 Namespace", {}, {"phase": "Terminating"}, "progressing Terminating"),
    (BUDGET, {}, SEEN | having(condition("DisruptionAllowed", "False")), "ready"),
    (BUDGET, {}, {}, "progressing NotObserved"),
    ("v1 ConfigMap", None, None, "ready"),
    ("autoscaling/v1 HorizontalPodAutoscaler", {}, {}, "ready"),
    (THING, {}, None, "ready"),
    (THING, {}, "any shape", "ready"),
    (THING, {}, SEEN | READY, "ready"),
    (THING, {}, STALE | READY, "progressing NotObserved"),
    (THING, {}, {"observedGeneration": 0}, "progressing NotObserved"),
    (THING, {}, {"observedGeneration": -1}, "progressing NotObserved"),
    (THING, {}, {"observedGeneration": "1"}, "ready"),
    (THING, {}, having(condition("Ready", **STALE)), "progressing NotObserved"),
    (THING, {}, having(condition("Ready", **SEEN), condition("Other", **STALE)), "ready"),
    (THING, {}, having(condition("Ready", "Unknown")), "progressing NotReady"),
    (THING, {}, having(condition("Ready", None)), "progressing NotReady"),
    (THING, {}, having(condition("Ready", True)), "ready"),
    (THING, {}, having(condition("Ready", "False", reason="NoDisk")), "progressing NoDisk"),
    (THING, {}, having(condition("Ready"), condition("Reconciling")), "progressing Reconciling"),
    (THING, {}, having(condition("Reconciling"), condition("Stalled")), "failed Stalled"),
    (THING, {}, having(condition("Stalled", **STALE)), "progressing NotObserved"),
    (THING, {}, having(condition("Stalled", "False", **STALE), condition("Ready")), "ready"),
    ("example.com/v1 Deployment", THREE, {}, "ready"),
    ("example.com/v1 Job", {}, having(condition("Ready", "False")), "progressing NotReady"),
]


@pytest.mark.parametrize(("kind", "spec", "status", "expected"), CASES)
def test_each_sort_of_object_gets_the_same_verdict(kind, spec, status, expected):
    plain = document(kind, spec, status)
    assert verdict(plain) == expected
    assert rk.readiness(plain).message.startswith(f"{plain['kind']} home/one ")

    classes = [rk.Untyped.of(*kind.split())]
    if not kind.startswith("example.com"):
        classes.append(getattr(models, f"V1{plain['kind']}"))
    for cls in classes:
        obj = codec_for(cls).decode(json.dumps(plain).encode())
        assert rk.readiness(obj) == rk.readiness(plain)

    plain["metadata"]["deletionTimestamp"] = "2025-01-01T00:00:00Z"
    assert verdict(plain) == "progressing Terminating"


def test_the_first_of_the_worst_explains_the_result():
    ready, slow = document("v1 ConfigMap"), document(DEPLOYMENT, THREE, TWO_AVAILABLE)
    failed, lost = document(POD, {}, {"phase": "Failed"}), document(CLAIM, {}, {"phase": "Lost"})
    assert rk.readiness(ready, slow, document(JOB)) == rk.Readiness(
        state="progressing",
        reason="PodsNotAvailable",
        message="Deployment home/one has 2 of 3 pods available",
    )
    assert rk.readiness(slow, failed, lost, slow, ready) == rk.readiness(failed)
    assert rk.readiness(ready, ready).message == "All 2 objects are ready"
    assert (rk.readiness().state, rk.readiness().reason) == ("ready", "Ready")


@attrs.define
class Observing:
    observed_generation: int = 0
    conditions: list[rk.Condition] = attrs.Factory(list)


class Truth(enum.Enum):
    YES = "True"


@attrs.define
class Check:
    name: str = rk.field(name="type")
    status: Truth = Truth.YES


@attrs.define
class Reporting:
    checks: list[Check] = rk.field(name="conditions", factory=list)


@rk.resource(group="example.com", version="v1")
class Observed(rk.Resource):
    status: Observing = attrs.Factory(Observing)


@rk.resource(group="example.com", version="v1")
class Reported(rk.Resource):
    status: Reporting | None = None


@rk.resource(group="example.com", version="v1")
class Silent(rk.Resource):
    status: dict[str, str] | None = None


@pytest.mark.parametrize(
    ("cls", "status", "expected"),
    [
        (Observed, None, "progressing NotObserved"),
        (Observed, STALE | READY, "progressing NotObserved"),
        (Observed, SEEN, "ready"),
        (Observed, READY, "ready"),
        (Observed, having(condition("Ready", **STALE)), "progressing NotObserved"),
        (Observed, having(condition("Stalled", reason="BadSpec")), "failed BadSpec"),
        (Reported, None, "progressing NotObserved"),
        (Reported, {}, "progressing NotObserved"),
        (Reported, READY, "ready"),
        (Reported, having(condition("Other")), "ready"),
        (Reported, having(condition("Stalled")), "failed Stalled"),
        (Silent, None, "ready"),
    ],
)
def test_a_class_that_declares_a_report_waits_for_it(cls, status, expected):
    body = json.dumps(document(THING, status=status)).encode()
    assert verdict(codec_for(cls).decode(body)) == expected


@pytest.mark.parametrize("reason", ["", None, 7, "hunter2", "Bad: hunter2", "Bad\n", "A" * 2000])
def test_another_controllers_text_is_not_passed_on(reason):
    status = having(condition("Ready", "False", reason=reason, message="password is hunter2"))
    assert rk.readiness(document(THING, status=status)) == rk.Readiness(
        state="progressing", reason="NotReady", message="Thing home/one is not ready"
    )


def places_in(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places_in(value[key])


@pytest.mark.parametrize("odd", [None, True, -1, 0.5, "", "a b\n", [None], [[]], {}, {"a": 1}])
def test_an_odd_value_anywhere_still_gives_a_valid_condition(odd):
    for kind, spec, status, _ in CASES:
        obj = copy.deepcopy(document(kind, spec, status))
        for parent, key in list(places_in(obj)):
            if key not in ("apiVersion", "kind"):
                kept, parent[key] = parent[key], odd
                found = rk.readiness(obj)
                assert rk.set_condition([], "Ready", bool(found), reason=found.reason)
                parent[key] = kept


@pytest.mark.parametrize(
    ("argument", "error", "advice"),
    [
        (None, TypeError, "missing object"),
        ([document(JOB)], TypeError, r"readiness\(\*objects\)"),
        ({"status": {}}, rk.SetupError, "needs 'apiVersion' and 'kind'"),
        (models.V1Job, rk.SetupError, "got the class V1Job"),
        (models.V1JobStatus(), rk.SetupError, "model of a whole object"),
    ],
)
def test_what_is_no_object_is_refused(argument, error, advice):
    with pytest.raises(error, match=advice):
        rk.readiness(argument)


def test_it_reads_no_template_and_imports_no_models():
    unencodable = models.V1DeploymentSpec(replicas=0, selector=object(), template=object())
    status = models.V1DeploymentStatus(observed_generation=1)
    assert rk.readiness(models.V1Deployment(spec=unencodable, status=status))

    program = (
        f"import sys, reconcilekit as rk; assert rk.readiness({document(DEPLOYMENT, THREE, DONE)});"
        "assert 'kubernetes_asyncio' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
