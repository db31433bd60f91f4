"""Parses, applies, writes and compares diffs."""
