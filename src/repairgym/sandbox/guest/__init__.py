"""The program that runs as PID 1 in every sandbox, on an interpreter of its own.

The host sends these modules over the channel, so a stored image never holds an outdated guest.
They import only what is built into that interpreter: `os` alone would slow every reset.
"""
