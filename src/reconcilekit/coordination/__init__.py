"""Decides which replica serves what, with Leases alone."""
