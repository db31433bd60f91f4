"""Running commands and moving bytes in an isolated copy of an image."""
