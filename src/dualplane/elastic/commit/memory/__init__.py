"""Commits in a host's shared memory: where they lie, and how tensors are copied there."""
