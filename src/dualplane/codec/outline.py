"""Lists what a tree of items holds, with no need for its classes or its tensors."""

from typing import Any

from dualplane.codec.items import unpack_node
from dualplane.codec.kinds import BY_TAG
from dualplane.codec.kinds.containers import DICT
from dualplane.codec.kinds.custom import PICKLED
from dualplane.codec.kinds.kind import Kind
from dualplane.codec.names import qualified_name
from dualplane.codec.paths import step
from dualplane.codec.pool import pooled_index
from dualplane.codec.reader import Reader
from dualplane.codec.skeleton import PLAIN, POOLED, SHARED, TENSOR, pack
from dualplane.errors import DecodeError

Leaf = tuple[str, int | None, int]  # its path, the index of its tensor if it is one, else its bytes in the skeleton


def leaves_of(root: Any, path: str = "value", *, pooled: bool = False) -> list[Leaf]:
    """The leaves under an item. A container that came before is one leaf, of no bytes.

    With `pooled`, a pooled leaf has an index too: its `pooled_index`.
    """
    leaves: list[Leaf] = []
    _add_leaves(leaves, set(), root, path, 1, pooled)
    return leaves


def _add_leaves(leaves: list[Leaf], seen: set[int], item: Any, path: str, depth: int, pooled: bool) -> None:
    if type(item) is list and item[0] == SHARED:
        is_repeat = id(item) in seen
        seen.add(id(item))
        item = item[2]
        if is_repeat:
            leaves += _tied_leaves(item, path, depth) or [(path, None, 0)]
            return
    if type(item) is not list:
        leaves.append((path, None, len(pack(item))))
    elif item[0] == TENSOR:
        leaves.append((path, item[1], 0))
    elif item[0] == POOLED:
        leaves.append((path, pooled_index(item[2]) if pooled else None, 0))
    elif item[0] == PLAIN and type(item[1]) in (dict, list, tuple) and item[1]:
        for key, child in item[1].items() if type(item[1]) is dict else enumerate(item[1]):
            place = path + step(DICT, key)  # A list's steps are alike.
            _add_leaves(leaves, seen, [PLAIN, child], place, depth, pooled)
    elif item[0] == PLAIN:
        leaves.append((path, None, len(pack(item[1]))))
    else:
        kind, name, fields, keys, children, _ = unpack_node(item, depth)
        inside: list[Leaf] = []  # These are no places, but may hold tensors.
        for part in (*fields, *(keys or ())):
            if type(part) is list or not children or kind is PICKLED:
                _add_leaves(inside, seen, part, path, depth + 1, pooled)
        leaves += [leaf for leaf in inside if leaf[1] is not None]
        if kind is PICKLED or not children:
            leaves.append((path, None, len(pack([kind.tag, name])) + sum([size for _, _, size in inside])))
        for position, child in enumerate(children or ()):
            place = path + item_step(kind, position if keys is None else keys[position])
            _add_leaves(leaves, seen, child, place, depth + 1, pooled)


def _tied_leaves(item: list[Any], path: str, depth: int) -> list[Leaf]:
    """The tensors that carry a leaf such as a Parameter."""
    if item[0] not in BY_TAG or not BY_TAG[item[0]].opaque:
        return []
    kind, _, _, keys, children, _ = unpack_node(item, depth)
    parts = zip(keys, children, strict=True)
    return [
        (path + item_step(kind, key), part[1], 0) for key, part in parts if type(part) is list and part[0] == TENSOR
    ]


def item_step(kind: Kind, key: Any) -> str:
    """`step` for a key that is still an item."""
    if type(key) is not list:
        return step(kind, key)
    try:
        return step(kind, Reader((), allow_pickle=False).read(key))
    except DecodeError:
        return f"[<{item_name(key)}>]"


def item_name(item: Any) -> str:
    """The name of the type of the value that an item stands for."""
    if type(item) is list and item[0] == SHARED:
        item = item[2]
    if type(item) is list and item[0] in (TENSOR, POOLED):
        return "Tensor" if item[0] == TENSOR else "ndarray"
    if type(item) is list and item[0] != PLAIN:
        kind: Kind = BY_TAG[item[0]]
        if len(kind.types) == 1:
            return kind.types[0].__name__
        return "object" if item[1] is None else qualified_name(str(item[1]))
    value = item[1] if type(item) is list else item
    return "None" if value is None else type(value).__name__
