"""Logs that never raise and never block."""
