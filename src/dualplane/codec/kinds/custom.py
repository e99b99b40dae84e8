"""Types that bring their own conversion: through `register_type`, torch's pytree, or pickle."""

import io
import pickle
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np
import torch

from dualplane import _torch
from dualplane.codec.errors import Unsendable
from dualplane.codec.kinds.kind import CONTENT, Kind, NoneType, Parts
from dualplane.codec.names import name_of, qualified_name
from dualplane.errors import UsageError, raise_if_interruption

T = TypeVar("T")

_ELEMENTARY = (NoneType, bool, int, float, str, bytes, list, dict, torch.Tensor)  # what all else is converted to
conversions: dict[type, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {}


def register_type(cls: type[T], to_plain: Callable[[T], Any], from_plain: Callable[[Any], T]) -> None:
    """Say how to send the instances of a class. Call this on every rank.

    It takes precedence over the built-in handling of `cls`, and over an earlier registration.

    Args:
        cls: The exact class. Its subclasses are not covered.
        to_plain: Turns an instance into any value that can be sent. Tensors in that value take their plane.
        from_plain: Rebuilds the instance from that value.

    Raises:
        ValueError: `cls` is no class or is already plain, such as `dict` or `Tensor`, or a conversion is not callable.
    """
    if not isinstance(cls, type):
        raise UsageError(f"register_type: cls must be a class, got {cls!r}")
    if cls in _ELEMENTARY:
        raise UsageError(f"register_type: {cls.__name__} is already plain. Wrap it in a class, and register that.")
    for name, function in (("to_plain", to_plain), ("from_plain", from_plain)):
        if not callable(function):
            raise UsageError(f"register_type: {name} must be a function of one argument, got {function!r}")
    conversions[cls] = (to_plain, from_plain)


def _latest_named(name: str, classes: Iterable[Any]) -> type | None:
    """Searching a registry, unlike searching modules, also finds classes that were defined inside a function."""
    qualified = qualified_name(name)
    return next(
        (cls for cls in reversed(list(classes)) if cls.__qualname__ == qualified and name_of(cls) == name), None
    )


def _flatten_pytree(value: Any) -> Parts:
    children, context = _torch.PYTREE_NODES[type(value)].flatten_fn(value)
    return [context], list(children)


class _Pickler(pickle.Pickler):
    """A pickler that leaves out, as `children`, the tensors, the arrays and the values of registered types."""

    def __init__(self, file: io.BytesIO, root: object) -> None:
        super().__init__(file, protocol=5)
        self._root = root
        self._places: dict[int, int] = {}
        self.children: list[Any] = []

    def persistent_id(self, value: Any) -> int | None:
        cls = type(value)
        travels_apart = isinstance(value, torch.Tensor) or (cls is np.ndarray and not value.dtype.hasobject)
        if not (travels_apart or cls in conversions) or value is self._root:
            return None
        if id(value) not in self._places:
            self._places[id(value)] = len(self.children)
            self.children.append(value)
        return self._places[id(value)]


class _Unpickler(pickle.Unpickler):
    """An unpickler that puts those children back."""

    def __init__(self, data: bytes, children: list[Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._children = children

    def persistent_load(self, place: int) -> Any:
        return self._children[place]


def _flatten_pickled(value: Any) -> Parts:
    file = io.BytesIO()
    pickler = _Pickler(file, value)
    try:
        pickler.dump(value)
    except Exception as error:
        raise_if_interruption(error)
        raise Unsendable(
            f"pickle refused it ({type(error).__name__}: {error})",
            "Leave it out, or say how to send it with dp.register_type(cls, to_plain, from_plain).",
        ) from error
    return [file.getvalue()], pickler.children


REGISTERED = Kind(
    80,
    lambda value: ((), {CONTENT: conversions[type(value)][0](value)}),
    lambda cls, children: conversions[cls][1](children[CONTENT]),
    children=dict,
    accepts=lambda cls: cls in conversions,
    find=lambda name: _latest_named(name, conversions),
)
PYTREE = Kind(
    81,
    _flatten_pytree,
    lambda cls, children, context: _torch.PYTREE_NODES[cls].unflatten_fn(children, context),
    (object,),
    list,
    accepts=lambda cls: cls in _torch.PYTREE_NODES,
    find=lambda name: _latest_named(name, _torch.PYTREE_NODES),
    structural=True,
)
PICKLED = Kind(82, _flatten_pickled, lambda _cls, children, data: _Unpickler(data, children).load(), (bytes,), list)

KINDS = (REGISTERED, PYTREE, PICKLED)
