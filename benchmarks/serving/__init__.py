"""Times the service beside its peers, its bare engine and the yardstick: `python -m benchmarks.serving`."""
