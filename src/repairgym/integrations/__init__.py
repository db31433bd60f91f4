"""Adapts tasks and episodes to other harnesses, agents and trainers."""
