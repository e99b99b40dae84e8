"""ElasticLoader: each sample once an epoch, whatever the world size, the worker count and the restarts."""

from dualplane.data.cursor import cursor_of
from dualplane.data.loader import ElasticLoader

__all__ = ["ElasticLoader", "cursor_of"]
