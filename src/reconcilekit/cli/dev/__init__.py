"""`reconcilekit dev`: runs an operator on a local control plane, and shows what it does."""

from reconcilekit.cli.dev.cluster import apply_samples
from reconcilekit.cli.dev.command import run_dev
from reconcilekit.cli.dev.options import Options

__all__ = ["Options", "apply_samples", "run_dev"]
