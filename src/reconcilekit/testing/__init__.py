"""A real Kubernetes control plane on this machine, for tests and for trying an operator."""

from reconcilekit.testing.control_plane import ControlPlane
from reconcilekit.testing.errors import KubectlError
from reconcilekit.testing.fleet import LocalFleet, MemberCluster
from reconcilekit.testing.operator import Operator
from reconcilekit.testing.proxy.fault_proxy import FaultProxy
from reconcilekit.testing.proxy.faults import Fault
from reconcilekit.testing.round_trips import check_round_trips

__all__ = [
    "ControlPlane",
    "Fault",
    "FaultProxy",
    "KubectlError",
    "LocalFleet",
    "MemberCluster",
    "Operator",
    "check_round_trips",
]
