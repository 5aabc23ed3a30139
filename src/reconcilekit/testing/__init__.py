"""A real Kubernetes control plane on this machine, for tests and for trying an operator."""

from reconcilekit.testing.control_plane import ControlPlane, KubectlError
from reconcilekit.testing.operator import Operator

__all__ = ["ControlPlane", "KubectlError", "Operator"]
