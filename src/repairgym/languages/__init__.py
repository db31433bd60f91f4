"""What depends on a repository's language."""
