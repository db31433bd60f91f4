"""Whether the trainer learns: see docs/learning.md."""
