"""What a running Manager shows of itself: probes, metrics and the debug routes."""
