"""Serves the members of a fleet of clusters. Without one, only `base.py` is imported."""
