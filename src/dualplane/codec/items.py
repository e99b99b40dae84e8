"""A skeleton's tree as Python lists, for the walks that build no value or that must say where they failed.

An item is a scalar, or one of these. Format 1 stores items as they are, less `POOLED` and `SHARED`.

    [TENSOR, index]
    [PLAIN, value]                                      a value that needs no more work
    [POOLED, form, offset]
    [SHARED, serial, item]                              the very same list stands in each of its places
    [tag, class name, fields, keys, children, serial]   a node. In format 1, those with one serial are one object.
"""

from typing import Any, NoReturn

from dualplane.codec.kinds import BY_TAG
from dualplane.codec.kinds.containers import DICT, LIST, TUPLE
from dualplane.codec.kinds.kind import Kind
from dualplane.codec.skeleton import (
    MAGIC,
    MAX_DEPTH,
    PLAIN,
    POOLED,
    RECORD,
    REFERENCE,
    SHARED,
    TENSOR,
    Head,
    read_header,
    unpack,
)
from dualplane.codec.specs import Spec


def parse(skeleton: bytes) -> tuple[tuple[Spec, ...], Any]:
    """The specs and the root item of any skeleton."""
    if skeleton[:1] != MAGIC:
        return (), [PLAIN, unpack(skeleton)]
    version, specs, _, heads, start = read_header(skeleton)
    hooks = {} if version == 1 else {"list_hook": _Parser(heads).item, "object_hook": _refuse_map}
    return specs, unpack(skeleton[start:], **hooks)


class _Parser:
    """The reader of one tree's arrays in format 2, which msgpack hands it from the innermost outwards."""

    def __init__(self, heads: tuple[Head, ...]) -> None:
        self._heads = heads
        self._shared: dict[int, Any] = {}

    def item(self, array: list[Any]) -> Any:
        tag, name, *parts = array
        if type(tag) is not int or type(name) is list:
            raise ValueError("a node is malformed")
        if tag in (TENSOR, POOLED):
            return array
        if tag == REFERENCE:
            return self._shared[name]
        if tag == SHARED:
            [item] = parts
            self._shared[name] = array if type(item) is list else item
            return self._shared[name]
        if tag == RECORD:
            tag, name, own_keys = self._heads[name]
            if len(parts) != len(own_keys):
                raise ValueError("a record does not fit its head")
            if tag == DICT.tag and list not in map(type, parts):
                return [PLAIN, dict(zip(own_keys, parts))]  # noqa: B905  # A keyword would double the time.
            kind = kind_with_head(tag)
            return _node(kind, name, [[PLAIN, empty()] for empty in kind.fields], list(own_keys), parts)
        kind = kind_tagged(tag)
        return _node(kind, name, *divide(kind, parts))


def _node(kind: Kind, name: Any, fields: list[Any], keys: Any, children: Any) -> list[Any]:
    """The node, or the finished value of a list, a tuple or a dict that holds only finished values."""
    if kind is LIST or kind is TUPLE or (kind is DICT and list not in map(type, keys)):
        values = children
        if list in map(type, children):
            values = [item[1] if type(item) is list else item for item in children if _is_finished(item)]
        if len(values) == len(children):
            value = kind.types[0](values) if keys is None else dict(zip(keys, values, strict=True))
            if len(value) == len(children):
                return [PLAIN, value]
    return [kind.tag, name, fields, keys, children, None]


def _is_finished(item: Any) -> bool:
    return type(item) is not list or item[0] == PLAIN


def _refuse_map(_: object) -> NoReturn:
    raise ValueError("a msgpack map has no place in a tree")


def kind_tagged(tag: Any) -> Kind:
    if tag not in BY_TAG:
        raise ValueError(f"it holds a kind of value ({tag!r:.20}) that this release of dualplane does not know")
    return BY_TAG[tag]


def kind_with_head(tag: Any) -> Kind:
    if not kind_tagged(tag).has_head:
        raise ValueError(f"node {tag} cannot have a head")
    return BY_TAG[tag]


def divide(kind: Kind, parts: list[Any]) -> tuple[list[Any], Any, Any]:
    """The fields, keys and children that follow the tag and the name in a node of format 2."""
    count = len(kind.fields)
    if kind.children is None and len(parts) == count:
        return parts, None, None
    half, odd = divmod(len(parts) - count, 2)
    if half < 0 or kind.children is None or (kind.children is dict and odd):
        raise ValueError(f"node {kind.tag} is malformed")
    if kind.children is dict:
        return parts[:count], parts[count : count + half], parts[count + half :]
    return parts[:count], None, parts[count:]


def unpack_node(node: list[Any], depth: int) -> tuple[Kind, Any, list[Any], Any, Any, Any]:
    """The kind, class name, fields, keys, children and serial of a node, once they are seen to fit each other."""
    tag, name, fields, keys, children, serial = node
    kind = kind_tagged(tag)
    if depth > MAX_DEPTH:
        raise ValueError(f"it is nested more than {MAX_DEPTH} levels deep")
    if not (
        (type(fields) is list and len(fields) == len(kind.fields))
        and (type(children) is list if kind.children else children is None)
        and (type(keys) is list and len(keys) == len(children) if kind.children is dict else keys is None)
    ):
        raise ValueError(f"node {tag} is malformed")
    return kind, name, fields, keys, children, serial
