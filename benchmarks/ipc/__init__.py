"""How the driver runs an operator's process, and learns what it does."""
