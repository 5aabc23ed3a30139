"""Turns sources into files."""
