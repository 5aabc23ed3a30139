"""The operators under test, written with reconcilekit. Each runs as a process."""
