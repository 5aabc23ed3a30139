"""What a running Manager shows of itself: probes, gauges and the debug routes."""
