"""The models that the service has loaded."""
