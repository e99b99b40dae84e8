"""The coordinator, which runs in rank 0's supervisor, and what every supervisor needs to talk to it."""
