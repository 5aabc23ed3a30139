"""Kubernetes operators in async Python that serve changes ahead of backlog."""
