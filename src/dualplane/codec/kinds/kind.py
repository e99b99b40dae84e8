"""What the codec needs to know of a type."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from dualplane.codec.names import find_class

Children = list[Any] | dict[Any, Any] | None
Parts = tuple[Sequence[Any], Children]

CONTENT = ""  # the attribute name of a child that stands for its parent, and so adds no step to a path
NoneType = type(None)


@dataclass(frozen=True, eq=False)
class Kind:
    """One row of the table of types.

    `open(value)` gives `(fields, children)`, and `build(cls, children, *fields)` is its inverse. Both may hold any
    value that can be sent. Children, by position or by key, are the places that paths name, reductions reduce and
    `out=` fills. Fields only travel.
    """

    tag: int  # stands for the kind in skeletons, those in checkpoints too: never change or reuse one
    open: Callable[[Any], Parts]
    build: Callable[..., Any]
    fields: tuple[Any, ...] = ()  # the exact type of each, or a tuple of types, or `object`; checked before `build`
    children: type[list[Any]] | type[dict[Any, Any]] | None = None
    types: tuple[type, ...] = ()  # the exact types of the kind, or else ...
    accepts: Callable[[type], bool] | None = None  # ... a test for a family of classes, whose names then travel
    find: Callable[[str], type | None] = find_class
    attributes: bool = True  # keys are written `.key` in a path, not `['key']`
    opaque: bool = False  # a leaf, although it has children: they are the tensors that carry it
    shared: bool = False  # one object in two places arrives as one object
    structural: bool = False  # the fields say what the children mean, so two values match only if theirs are equal
    format: int = 1  # the first format of skeletons that has the kind

    @property
    def is_container(self) -> bool:
        return self.children is not None and not self.opaque


def atom(
    tag: int,
    cls: type | tuple[type, ...],
    fields: tuple[Any, ...],
    take: Callable[[Any], Sequence[Any]],
    make: Callable[..., Any],
    *,
    shared: bool = False,
    format: int = 1,
) -> Kind:
    """A kind with no children, for which `make(*take(value))` equals `value`."""
    return Kind(
        tag,
        lambda value: (take(value), None),
        lambda _cls, _children, *values: make(*values),
        fields,
        types=cls if isinstance(cls, tuple) else (cls,),
        shared=shared,
        format=format,
    )


class Dense(NamedTuple):
    """A child that goes on the wire as the elements of `tensor`, whatever the class of `tensor`."""

    tensor: torch.Tensor
    borrowed: bool = False  # it views the host memory of something that is no tensor
