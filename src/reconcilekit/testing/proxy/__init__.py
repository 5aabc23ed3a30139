"""A loopback proxy in front of the local API server, which misbehaves on command."""
