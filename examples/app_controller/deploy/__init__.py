"""Makes a cluster hold a set of manifests, and no more."""
