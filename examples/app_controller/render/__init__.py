"""Turns files and values into manifests."""
