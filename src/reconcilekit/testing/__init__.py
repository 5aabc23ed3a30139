"""A real Kubernetes control plane on this machine, for tests and for trying an operator."""

from reconcilekit.testing.control_plane import ControlPlane, KubectlError

__all__ = ["ControlPlane", "KubectlError"]
