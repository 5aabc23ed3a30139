"""A real Kubernetes control plane on this machine, for tests and for trying an operator."""

from reconcilekit.testing.control_plane import ControlPlane, KubectlError
from reconcilekit.testing.operator import Operator
from reconcilekit.testing.proxy.commands import FaultProxy
from reconcilekit.testing.proxy.faults import Fault

__all__ = ["ControlPlane", "Fault", "FaultProxy", "KubectlError", "Operator"]
