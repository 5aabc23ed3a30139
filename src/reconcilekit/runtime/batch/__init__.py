"""Runs a BatchReconciler: one call for the objects that share a batch key."""
