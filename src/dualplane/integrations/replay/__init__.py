"""Resuming a trainer's own DataLoader with the batches, and the random draws, that it would have given."""

from dualplane.integrations.replay.loader import ResumableLoader

__all__ = ["ResumableLoader"]
