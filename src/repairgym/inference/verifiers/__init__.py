"""Judges patches and steps without the hidden tests or the reference fix."""
