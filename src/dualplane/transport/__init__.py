"""Moving bytes between ranks: over shared memory, gloo or NCCL. Knows no Python values."""
