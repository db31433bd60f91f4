"""Whether the trainer learns: see docs/reference/evidence.md."""
