"""Reads and writes tasks, predictions, run folders and exports."""
