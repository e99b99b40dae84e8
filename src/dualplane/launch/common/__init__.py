"""What several kinds of process use. The subreaper is one of them, so nothing here imports torch at the top."""
