"""Content-addressed layers and caches."""
