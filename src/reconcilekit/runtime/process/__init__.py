"""Runs a Manager as the whole process."""
