"""Checkpoints on disk: their format, their directory, and who owns it."""
