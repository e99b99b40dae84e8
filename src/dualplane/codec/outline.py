"""Lists what a tree of items holds, with no need for its classes or its tensors."""

from collections.abc import Iterator
from typing import Any

from dualplane.codec.kinds import BY_TAG
from dualplane.codec.kinds.containers import DICT
from dualplane.codec.kinds.custom import PICKLED
from dualplane.codec.kinds.kind import Kind
from dualplane.codec.names import qualified_name
from dualplane.codec.paths import step
from dualplane.codec.reader import Reader, unpack_node
from dualplane.codec.skeleton import PLAIN, POOLED, TENSOR, pack
from dualplane.errors import DecodeError


def leaves_of(item: Any, path: str = "value", depth: int = 1) -> Iterator[tuple[str, int | None, int]]:
    """For each leaf under `item`: its path, the index of its tensor if it is one, else its bytes in the skeleton."""
    if type(item) is not list:
        yield path, None, len(pack(item))
    elif item[0] == TENSOR:
        yield path, item[1], 0
    elif item[0] == POOLED:
        yield path, None, 0
    elif item[0] == PLAIN and type(item[1]) in (dict, list) and item[1]:
        for key, child in item[1].items() if type(item[1]) is dict else enumerate(item[1]):
            yield from leaves_of([PLAIN, child], path + step(DICT, key))  # A list's steps are written alike.
    elif item[0] == PLAIN:
        yield path, None, len(pack(item[1]))
    else:
        kind, _, fields, keys, children, _ = unpack_node(item, depth)
        for part in (*fields, *(keys or ())):  # these are no places, but may hold tensors
            if type(part) is list and part[0] != PLAIN:
                yield from (leaf for leaf in leaves_of(part, path, depth + 1) if leaf[1] is not None)
        if kind is PICKLED:
            yield path, None, len(pack(fields))
        elif not children:
            yield path, None, len(pack(item))
        for position, child in enumerate(children or ()):
            yield from leaves_of(child, path + item_step(kind, position if keys is None else keys[position]), depth + 1)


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
    if type(item) is list and item[0] in (TENSOR, POOLED):
        return "Tensor"
    if type(item) is list and item[0] != PLAIN:
        kind: Kind = BY_TAG[item[0]]
        if len(kind.types) == 1:
            return kind.types[0].__name__
        return "object" if item[1] is None else qualified_name(str(item[1]))
    value = item[1] if type(item) is list else item
    return "None" if value is None else type(value).__name__
