"""`make_elastic` for a `lightning.Trainer` or a `pytorch_lightning.Trainer`. It imports neither package."""

from dualplane.integrations.lightning.adapter import attach

__all__ = ["attach"]
