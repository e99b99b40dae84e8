"""What stands in a State's saved item for something that is kept elsewhere, or that only the program can make."""

from typing import Any, NamedTuple

from dualplane.codec.kinds.kind import Kind, leaf


class Link(NamedTuple):
    """A reference to what lies at `path` in an item's saved state, or with no path to the item's own object."""

    item: str
    path: tuple[str | int, ...] | None = None
    is_member: bool = False  # The path names a live part of the item, such as a module's parameter.


class Instance(NamedTuple):
    """The contents of an object whose class the codec does not know. They go back into the program's own object."""

    cls: str
    items: dict[Any, Any] | list[Any] | None
    attributes: dict[str, Any]


def _encode_link(link: Link) -> list[Any]:
    return [link.item, link.path is not None, link.is_member, list(link.path or ())]


def _decode_link(item: str, has_path: bool, is_member: bool, path: list[Any]) -> Link:
    return Link(item, tuple(path) if has_path else None, is_member)


KINDS = (
    leaf(100, Link, (str, bool, bool, list), _encode_link, _decode_link),
    Kind(
        101,
        lambda one: ([one.cls], {"": one.items, "attributes": one.attributes}),
        lambda _cls, children, name: Instance(name, children[""], children["attributes"]),
        (str,),
        dict,
        types=(Instance,),
    ),
)
