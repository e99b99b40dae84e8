"""ElasticLoader: each sample once an epoch, whatever the world size, the worker count and the restarts."""

from dualplane.data.loader import ElasticLoader, cursor_of

__all__ = ["ElasticLoader", "cursor_of"]
