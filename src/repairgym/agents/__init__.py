"""Policies, the agent loop and rollouts."""
