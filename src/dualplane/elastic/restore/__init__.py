"""Restoring: electing a commit, bringing it to every rank, and loading it."""
