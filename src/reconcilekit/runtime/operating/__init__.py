"""A Manager's parts at work: its scope, its slots, and their start and stop."""
