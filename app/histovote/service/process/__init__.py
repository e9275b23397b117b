"""Running the service as a process."""
