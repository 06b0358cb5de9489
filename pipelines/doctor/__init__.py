"""What `pipelines doctor` finds out about a machine."""
