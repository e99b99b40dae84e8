"""Commits: making them in host memory, and getting them to disk however the job ends."""
