"""A real Kubernetes control plane on this machine, for tests and for trying an operator."""

from reconcilekit.testing.control_plane import ControlPlane
from reconcilekit.testing.operator import Operator
from reconcilekit.testing.proxy.fault_proxy import FaultProxy
from reconcilekit.testing.proxy.faults import Fault
from reconcilekit.testing.servers import KubectlError

__all__ = ["ControlPlane", "Fault", "FaultProxy", "KubectlError", "Operator"]
