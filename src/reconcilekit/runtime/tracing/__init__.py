"""OpenTelemetry spans. An operator without tracing imports only `switch.py`."""
