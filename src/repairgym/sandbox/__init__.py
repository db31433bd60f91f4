"""Runs commands and moves bytes in an isolated copy of an image."""
