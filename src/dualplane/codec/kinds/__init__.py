"""The table of types, which splitting, joining, flattening and matching all go by."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from dualplane.codec.kinds import (
    arrays,
    containers,
    custom,
    exceptions,
    generators,
    huggingface,
    links,
    objects,
    omegaconf,
    pillow,
    sparse,
    standard,
    tensors,
)
from dualplane.codec.kinds.kind import Kind, NoneType
from dualplane.errors import UsageError

T = TypeVar("T")

# A class that fits several families belongs to the first: a dataclass keeps all of its attributes, even if it is also
# registered with torch's pytree. An attrs class goes by its registration.
_MODULES = (containers, standard, arrays, tensors, sparse, generators, exceptions, objects, huggingface, custom)
KINDS = (
    *(kind for module in _MODULES for kind in module.KINDS),
    objects.ATTRS,
    *omegaconf.KINDS,
    *pillow.KINDS,
    *links.KINDS,
)
BY_TAG = {kind.tag: kind for kind in KINDS}
_BY_TYPE = {cls: kind for kind in KINDS for cls in kind.types}
_MOST_REMEMBERED = 4096
_remembered: dict[type, Kind] = {}

# What every other type is converted to in the end.
_ELEMENTARY = (NoneType, bool, int, float, str, bytes, list, dict, torch.Tensor)


def kind_of(cls: type) -> Kind | None:
    """The kind of the instances of `cls`, or None if only pickle could send them."""
    if cls in custom.conversions:
        return custom.REGISTERED
    kind = _BY_TYPE.get(cls) or _remembered.get(cls)
    if kind is None:
        kind = next((kind for kind in KINDS if kind.accepts is not None and kind.accepts(cls)), None)
        if kind is not None:
            if len(_remembered) >= _MOST_REMEMBERED:
                _remembered.clear()
            _remembered[cls] = kind
    return kind


def register_type(cls: type[T], to_plain: Callable[[T], Any], from_plain: Callable[[Any], T]) -> None:
    """Send each instance of exactly `cls` as `to_plain(instance)`, and rebuild it with `from_plain`.

    `to_plain` may return any value that can be sent; tensors in it take their plane. Call this on every rank. It
    takes precedence over the built-in handling of `cls`, and over an earlier registration.
    """
    if not isinstance(cls, type):
        raise UsageError(f"register_type: cls must be a class, got {cls!r}")
    if cls in _ELEMENTARY:
        raise UsageError(f"register_type: {cls.__name__} is already plain. Wrap it in a class, and register that.")
    for name, function in (("to_plain", to_plain), ("from_plain", from_plain)):
        if not callable(function):
            raise UsageError(f"register_type: {name} must be a function of one argument, got {function!r}")
    custom.conversions[cls] = (to_plain, from_plain)
