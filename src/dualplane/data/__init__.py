"""ElasticLoader and ElasticStream: each sample once an epoch, whatever the world size, the workers and the restarts."""

from dualplane.data.base import cursor_of
from dualplane.data.loader import ElasticLoader
from dualplane.data.stream.stream import ElasticStream

__all__ = ["ElasticLoader", "ElasticStream", "cursor_of"]
