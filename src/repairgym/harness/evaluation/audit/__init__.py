"""Measures how far a task can be trusted: the strength of its tests, and the fairness of its statement."""
