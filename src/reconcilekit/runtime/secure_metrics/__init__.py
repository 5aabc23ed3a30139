"""Serves `/metrics` over TLS, to those whom the cluster allows."""
