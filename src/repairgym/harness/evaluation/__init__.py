"""Grades predictions in bulk, validates tasks, and reports on both."""
