"""Sampling from a transformers model for many episodes at once."""
