"""Turns a value into a small skeleton and its tensors, and back. Knows nothing of ranks."""

from dualplane.codec.codec import Codec
from dualplane.codec.kinds import register_type
from dualplane.codec.kinds.objects import get_attributes
from dualplane.codec.kinds.tensors import unwrapped
from dualplane.codec.matching import Targets
from dualplane.codec.names import is_the_programs
from dualplane.codec.paths import describe
from dualplane.codec.placement import Placement
from dualplane.codec.skeleton import format_of
from dualplane.codec.specs import Spec
from dualplane.codec.tree import Tree, flatten

__all__ = [
    "Codec",
    "Placement",
    "Spec",
    "Targets",
    "Tree",
    "describe",
    "flatten",
    "format_of",
    "get_attributes",
    "is_the_programs",
    "register_type",
    "unwrapped",
]
