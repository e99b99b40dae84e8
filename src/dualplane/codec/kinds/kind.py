"""What the codec needs to know of a type."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from dualplane.codec.names import find_class, inherits

Children = list[Any] | dict[Any, Any] | None
Parts = tuple[Sequence[Any], Children]
Fields = tuple[Any, ...]  # for each field: its exact type, a tuple of types, or `object`
Function = Callable[..., Any]

CONTENT = ""  # the attribute name of a child that stands for its parent, and so adds no step to a path
NoneType = type(None)


@dataclass(frozen=True, eq=False)
class Kind:
    """One row of the table of types: how to take a value one level apart, and put it together again.

    `flatten(value)` gives `(fields, children)`, and `unflatten(cls, children, *fields)` is its inverse. Both may hold
    any value that can be sent. Children, by position or by key, are the places that paths name, reductions reduce and
    `out=` fills. Fields only travel, like the context of a pytree node.
    """

    tag: int  # stands for the kind in skeletons, those in checkpoints too: never change or reuse one
    flatten: Callable[[Any], Parts]
    unflatten: Function
    fields: Fields = ()  # checked before `unflatten`
    children: type[list[Any]] | type[dict[Any, Any]] | None = None
    types: tuple[type, ...] = ()  # the exact types of the kind, or else ...
    accepts: Callable[[type], bool] | None = None  # ... a test for a family of classes, whose names then travel
    find: Callable[[str], type | None] = find_class  # the family's class of a name
    attributes: bool = True  # keys are written `.key` in a path, not `['key']`
    opaque: bool = False  # a leaf, although it has children: they are the tensors that carry it
    shared: bool = False  # one object in two places stays one in a canonical skeleton too
    structural: bool = False  # the fields say what the children mean, so two values match only if theirs are equal
    has_head: bool = False  # its fields are mostly empty, and its keys recur: a skeleton then lists those once
    unread: tuple[int, ...] = ()  # the positions of the fields whose contents `unflatten` only stores

    @property
    def is_container(self) -> bool:
        return self.children is not None and not self.opaque


def subclasses(base: type | str, *others: str) -> Callable[[type], bool]:
    """A test for `accepts`: the subclasses of one class, or of any that are given as `module:Name`."""
    if isinstance(base, str):
        return lambda cls: inherits(cls, base, *others)
    return lambda cls: base in cls.__mro__


def leaf(tag: int, cls: Any, fields: Fields, encode: Function, decode: Function | None = None, **options: Any) -> Kind:
    """The kind of a class (or a tuple of them, or a `module:Name`) with no children.

    `decode(*encode(value))` equals `value`. By default the class itself decodes.
    """
    if isinstance(cls, str):
        options["accepts"] = lambda other: other is find_class(cls)
    else:
        options["types"] = cls if isinstance(cls, tuple) else (cls,)
    return Kind(tag, lambda v: (encode(v), None), lambda own, _, *values: (decode or own)(*values), fields, **options)


def tensor_leaf(tag: int, flatten: Function, unflatten: Function, fields: Fields, **options: Any) -> Kind:
    """The kind of a leaf whose data travels as dense tensors, which are its children by key."""
    return Kind(tag, flatten, unflatten, fields, children=dict, opaque=True, shared=True, **options)


class Dense(NamedTuple):
    """A child that is sent as the elements of `tensor`, whatever the class of `tensor`."""

    tensor: torch.Tensor
    borrowed: bool = False  # it views the host memory of something that is no tensor


def content_of(children: dict[str, Any]) -> torch.Tensor:
    """The tensor that was sent as the `CONTENT` child."""
    content = children[CONTENT]
    if type(content) is not torch.Tensor:
        raise ValueError("its data is missing")
    return content
