"""Tasks in the forms that other harnesses run."""
