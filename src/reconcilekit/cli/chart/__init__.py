"""Turns what `manifests` would print into a Helm chart."""
