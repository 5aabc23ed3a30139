"""The operators under test, written with kopf. Nothing here imports reconcilekit."""
