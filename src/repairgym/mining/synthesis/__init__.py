"""Tasks from bugs that are put into working code."""
