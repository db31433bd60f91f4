"""Files that run on a task's own interpreter, which may be as old as Python 3.6."""
