"""Who runs on a workload, and with which settings."""
