"""The `reconcilekit` command."""

from reconcilekit.cli.commands import main

__all__ = ["main"]
