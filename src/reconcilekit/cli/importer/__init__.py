"""`reconcilekit import`: from schemas to a module of classes."""
