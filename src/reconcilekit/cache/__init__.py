"""Keeps watched objects in memory, and says what changed."""
