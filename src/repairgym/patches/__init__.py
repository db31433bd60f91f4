"""Parsing, applying, writing and comparing diffs."""
