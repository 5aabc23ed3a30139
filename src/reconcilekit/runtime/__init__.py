"""Runs reconcilers."""
