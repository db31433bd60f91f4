"""Policies whose model is behind an HTTP server."""
