"""Builds a task's image from source, or imports a published one."""
