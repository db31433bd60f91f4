"""Makes tasks by putting bugs into working code."""
