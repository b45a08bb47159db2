"""The HTTP server: routes, limits, and the batching of requests."""
