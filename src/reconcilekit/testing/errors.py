"""The errors of the local control plane."""


class KubectlError(RuntimeError):
    """kubectl failed. The message is what it wrote to stderr."""
