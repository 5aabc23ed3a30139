"""The benchmark of the App controller. Its contenders take turns on one set of Apps."""
