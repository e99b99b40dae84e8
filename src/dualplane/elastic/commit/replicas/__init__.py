"""The check that ranks hold the same replicas, and the repair of those that differ by rounding."""
