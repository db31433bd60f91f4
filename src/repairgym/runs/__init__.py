"""Drives a resumable batch of jobs, on threads or on a Ray cluster."""
