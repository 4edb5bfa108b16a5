"""What torch's functions do to nodes. `table` joins them by name."""
