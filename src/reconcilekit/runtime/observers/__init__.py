"""The observers that every controller has."""
