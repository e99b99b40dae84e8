"""`make_elastic` for a `transformers.Trainer`."""

from dualplane.integrations.hugging_face.adapter import attach

__all__ = ["attach"]
