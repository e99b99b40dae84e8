"""Turns a value into a small skeleton and its tensors, and back. Knows nothing of ranks."""

from dualplane.codec.codec import Codec
from dualplane.codec.collector import uncollected
from dualplane.codec.kinds import register_type
from dualplane.codec.kinds.objects import get_attributes
from dualplane.codec.kinds.tensors import unwrapped
from dualplane.codec.matching import Targets
from dualplane.codec.names import is_the_programs
from dualplane.codec.overlaps import Footprint, overlap_alike, overlapping, span_of
from dualplane.codec.paths import describe
from dualplane.codec.placement import Placement
from dualplane.codec.skeleton import format_of
from dualplane.codec.specs import Spec
from dualplane.codec.strides import can_hold, dense_order, is_dense, lacks_memory, overlaps_itself
from dualplane.codec.tree import Tree, flatten

__all__ = [
    "Codec",
    "Footprint",
    "Placement",
    "Spec",
    "Targets",
    "Tree",
    "can_hold",
    "dense_order",
    "describe",
    "flatten",
    "format_of",
    "get_attributes",
    "is_dense",
    "is_the_programs",
    "lacks_memory",
    "overlap_alike",
    "overlapping",
    "overlaps_itself",
    "register_type",
    "span_of",
    "uncollected",
    "unwrapped",
]
