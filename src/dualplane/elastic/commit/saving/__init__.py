"""Getting commits from memory to disk: on schedule, at a signal, at close, and after the job has died."""
