"""The service's routes, one module for each group. Each has a `router`, which `app` includes."""
