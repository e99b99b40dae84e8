"""State that survives a restart: commits in host memory, checkpoints on disk, and the election between them."""
