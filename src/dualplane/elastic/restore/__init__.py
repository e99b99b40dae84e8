"""Restoring: electing a commit, bringing it to every rank, and loading it."""

from dualplane.elastic.restore.reading import load_checkpoint

__all__ = ["load_checkpoint"]
