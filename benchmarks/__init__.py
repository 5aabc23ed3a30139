"""Benchmarks on the local control plane. Run them with `python -m benchmarks`."""
