"""Fetching a snapshot and building it into an image."""
