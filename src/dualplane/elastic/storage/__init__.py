"""Files on a disk or in an object store, behind the few calls that both have. It knows nothing of checkpoints."""
