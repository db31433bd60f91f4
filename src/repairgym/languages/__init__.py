"""Holds all that depends on a repository's language: detection, build plans, runners and grammars."""
