"""`reconcilekit dev`: runs an operator on a local control plane, and shows what it does."""

from reconcilekit.cli.dev.cluster import apply_samples
from reconcilekit.cli.dev.command import run_dev
from reconcilekit.cli.dev.options import Options, parse_clusters

__all__ = ["Options", "apply_samples", "parse_clusters", "run_dev"]
