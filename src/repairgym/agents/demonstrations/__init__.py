"""Plays a known fix as an agent would find it, for a cold start to imitate."""
