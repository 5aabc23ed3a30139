"""Admission and conversion webhooks. Only `base` is imported by an operator that has none."""
