"""Turns a value into a small skeleton and its dense tensors, and back. It knows nothing of ranks.

    value --Writer--> skeleton --Reader--> value
             `------> tensors, not copied, each with its Spec: the caller moves these

Start at `Codec`, in codec.py, or at plain.py for small plain values. Four walks go over a value, and all ask the table
in kinds/ how to take a type apart:

    writer.py, reader.py   `split` and `join`. skeleton.py has their bytes, and pool.py packs many tiny leaves into one
    matching.py            `match`: pairs a skeleton with an `out=` value, by the rules in fit.py
    tree.py                `flatten`: the leaves of a value, for reductions

items.py parses a skeleton without building its value, and outline.py lists its leaves. paths.py and errors.py word
what goes wrong, and names.py finds classes.

To add a type, see kinds/__init__.py. A new torch dtype needs nothing: specs.py finds them all in torch.
"""

from dualplane.codec.codec import Codec
from dualplane.codec.kinds.custom import register_type
from dualplane.codec.kinds.objects import get_attributes
from dualplane.codec.kinds.tensors import unwrapped
from dualplane.codec.matching import Targets
from dualplane.codec.names import is_user_module
from dualplane.codec.paths import describe
from dualplane.codec.plain import pack_plain, unpack_plain
from dualplane.codec.pool import footprints_of
from dualplane.codec.skeleton import format_of
from dualplane.codec.specs import Placement, Spec
from dualplane.codec.tree import Tree, flatten

__all__ = [
    "Codec",
    "Placement",
    "Spec",
    "Targets",
    "Tree",
    "describe",
    "flatten",
    "footprints_of",
    "format_of",
    "get_attributes",
    "is_user_module",
    "pack_plain",
    "register_type",
    "unpack_plain",
    "unwrapped",
]
