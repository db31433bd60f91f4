"""Making new tasks."""
