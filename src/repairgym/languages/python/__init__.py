"""Python projects: how to build them and how to run their tests."""
