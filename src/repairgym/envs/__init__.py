"""Gymnasium environments, tools and action syntaxes."""
