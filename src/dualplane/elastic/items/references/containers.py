"""What a State can see into and write into: the program's containers, tensors, arrays and generators."""

from __future__ import annotations

import enum
import functools
import operator
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dualplane import rng
from dualplane.codec.kinds import custom, kind_of, objects, tensors
from dualplane.codec.kinds.links import Instance, Link
from dualplane.codec.names import inherits
from dualplane.codec.writer import identity
from dualplane.elastic.items.shards import is_dtensor
from dualplane.memory.strides import wraps_others

Step = str | int  # A key, a position, or ".attribute".
Path = tuple[Step, ...]
ObjectsByPath = dict[Path, Any]  # The objects with an identity in one record, each at its first path.

SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
_BUILTIN = frozenset({list, dict, deque, OrderedDict, defaultdict, Counter})
_FUNCTIONS = (FunctionType, BuiltinFunctionType, MethodType, functools.partial, type)
_PICKLING = ("__getstate__", "__reduce__", "__reduce_ex__")


class Category(enum.Enum):
    """The way in which a State treats the instances of a class."""

    ATOM = enum.auto()  # It has no identity to keep, or is left to the codec.
    LEAF = enum.auto()  # It is overwritten whole, as a tensor is.
    MUTABLE = enum.auto()  # A container that is refilled.
    FROZEN = enum.auto()  # A container that is made anew around its children, as a tuple is.
    INSTANCE = enum.auto()  # An object of the program's own class, which is no more than its attributes.
    STATEFUL = enum.auto()  # It has a state dict, and is an item of its own.
    FUNCTION = enum.auto()


class Contents(NamedTuple):
    """A container's children."""

    items: dict[Any, Any] | list[Any] | None
    attributes: dict[str, Any]

    def map(self, visit: Callable[[Any, Step], Any]) -> Contents:
        """The contents with `visit(child, step)` for each child and key that is no scalar; these, if none changes."""
        items = self.items
        if isinstance(items, dict):
            items = _map_dict(items, visit)
        elif items is not None:
            items = _map_list(items, visit)
        attributes = self.attributes and _map_dict(self.attributes, lambda child, name: visit(child, f".{name}"))
        return self if items is self.items and attributes is self.attributes else Contents(items, attributes)


def category_of(cls: type) -> Category:
    return _category_of(cls, cls in custom.conversions)


@functools.lru_cache(maxsize=4096)
def _category_of(cls: type, is_registered: bool) -> Category:
    if cls in SCALARS or cls is Link or issubclass(cls, enum.Enum):
        return Category.ATOM
    if issubclass(cls, (Tensor, np.ndarray, *rng.GENERATORS)) or cls in (set, bytearray):
        return Category.LEAF
    if issubclass(cls, _FUNCTIONS):
        return Category.FUNCTION
    kind = kind_of(cls)
    if not is_registered and has_state_dict(cls) and (kind is None or issubclass(cls, torch.nn.Module)):
        return Category.STATEFUL
    is_frozen = issubclass(cls, tuple) or _is_frozen_record(cls)
    if kind is None:
        is_ordinary = all(getattr(cls, name, None) is getattr(object, name, None) for name in _PICKLING)
        return Category.INSTANCE if is_ordinary and objects.is_only_attributes(cls) and not is_frozen else Category.ATOM
    if not is_registered and (cls in _BUILTIN or cls is tuple or kind in (*objects.KINDS, objects.ATTRS)):
        return Category.FROZEN if is_frozen else Category.MUTABLE
    is_record = kind.is_container and not is_frozen and not inherits(cls, "omegaconf.base:Container")
    return Category.LEAF if is_record and objects.is_only_attributes(cls) else Category.ATOM


def has_state_dict(holder: Any) -> bool:
    return all(callable(getattr(holder, call, None)) for call in ("state_dict", "load_state_dict"))


def is_parameter(value: Any) -> bool:
    """Whether an optimizer could step it."""
    if not issubclass(type(value), Tensor):  # `isinstance` is several times slower for these classes.
        return False
    return isinstance(value, torch.nn.Parameter) or (value.requires_grad and value.is_leaf)


def is_wrapper(tensor: Tensor) -> bool:
    """Whether it is of a subclass that is saved as the tensors inside it, as a quantised one is."""
    return kind_of(type(tensor)) is tensors.WRAPPER and not is_dtensor(tensor)


def address_of(value: Any) -> int:
    """Where a plain dense tensor's elements start, or 0."""
    cls: type = type(value)
    is_dense = _has_elements(cls) and value.layout is torch.strided and not value.is_nested
    return value.data_ptr() if is_dense else 0


def memory_of(value: Any) -> tuple[Any, ...] | None:
    """Equal for two plain tensors that are the same view of the same memory."""
    return identity(value) if address_of(value) else None


def format_path(name: str, path: Path) -> str:
    """`nets['a'].head`."""
    return name + "".join(step if isinstance(step, str) and step[:1] == "." else f"[{step!r}]" for step in path)


def contents_of(value: Any) -> Contents:
    cls = type(value)
    if cls is dict or cls is list:
        return Contents(value, {})
    if cls is Instance:
        return Contents(value.items, value.attributes)
    items: Any = None
    if isinstance(value, dict):
        items = dict((OrderedDict if isinstance(value, OrderedDict) else dict).items(value))
    elif isinstance(value, list | tuple | deque):
        items = list(value)
    return Contents(items, {} if cls in (tuple, deque, defaultdict) else objects.get_attributes(value))


def made_like(value: Any, contents: Contents) -> Any:
    """A new container of the same class, with no call of that class's code."""
    cls = type(value)
    if cls is Instance:
        return Instance(value.cls, *contents)
    if issubclass(cls, tuple):
        made = tuple.__new__(cls, contents.items or ())
        return objects.set_attributes(made, contents.attributes) if contents.attributes else made
    if cls is deque:
        return deque(contents.items or (), value.maxlen)
    return refill(defaultdict(value.default_factory) if cls is defaultdict else objects.allocate(cls), contents)


def refill(container: Any, contents: Contents) -> Any:
    """Give a container other contents, and return it."""
    items, attributes = contents
    base: Any = next((base for base in (OrderedDict, dict, list, deque) if isinstance(container, base)), None)
    if base is not None and items is not container:
        base.clear(container)
        if base is OrderedDict:
            for key, child in dict(items or {}).items():
                base.__setitem__(container, key, child)
        else:
            (dict.update if base is dict else base.extend)(container, items or ())
    if type(container).__dictoffset__:
        fields = object.__getattribute__(container, "__dict__")
        for name in fields.keys() - attributes.keys():
            del fields[name]
    return objects.set_attributes(container, attributes) if attributes else container


def copy_of(value: Any, is_shared: Callable[[Any], bool] = is_parameter) -> Any:
    """A copy of the containers and leaves in `value`. What `is_shared`, and all else, is the same object in it."""
    ancestors: set[int] = set()

    def visit(child: Any, _step: Step = 0) -> Any:
        if id(child) in ancestors or is_shared(child):
            return child
        if category_of(type(child)) in (Category.MUTABLE, Category.FROZEN):
            ancestors.add(id(child))
            contents = contents_of(child).map(visit)
            ancestors.remove(id(child))
            return made_like(child, contents)
        if isinstance(child, Tensor) and is_wrapper(child):
            fields, inner = tensors.WRAPPER.flatten(child)  # It may not know how to clone itself.
            return tensors.WRAPPER.unflatten(type(child), visit(inner), *fields)
        if isinstance(child, Tensor):
            return child.detach().clone()
        if isinstance(child, rng.GENERATORS):
            return rng.copy_of(child)
        return child.copy() if isinstance(child, np.ndarray | set | bytearray) else child

    return visit(value)


@functools.lru_cache(maxsize=256)
def _has_elements(cls: type) -> bool:
    is_lazy = issubclass(cls, torch.nn.parameter.UninitializedTensorMixin)  # type: ignore[attr-defined]
    return issubclass(cls, Tensor) and not wraps_others(cls) and not is_lazy


def _is_frozen_record(cls: type) -> bool:
    """A dataclass, attrs class or pydantic model that refuses assignments. Its instances may be shared constants."""
    is_dataclass = getattr(getattr(cls, "__dataclass_params__", None), "frozen", False)
    is_attrs = getattr(cls.__setattr__, "__name__", "") == "_frozen_setattrs"
    return bool(is_dataclass or is_attrs or dict(getattr(cls, "model_config", None) or {}).get("frozen"))


def _are_scalars(values: Iterable[Any]) -> bool:
    return SCALARS.issuperset(map(type, values))


def _map_list(items: list[Any], visit: Callable[[Any, Step], Any]) -> list[Any]:
    if _are_scalars(items):
        return items
    mapped = [child if type(child) in SCALARS else visit(child, position) for position, child in enumerate(items)]
    return items if all(map(operator.is_, mapped, items)) else mapped


def _map_dict(items: dict[Any, Any], visit: Callable[[Any, Step], Any]) -> dict[Any, Any]:
    if _are_scalars(items.values()) and _are_scalars(items):
        return items
    mapped = {}
    has_changed = False
    for position, (key, child) in enumerate(items.items()):
        is_name = type(key) is str or type(key) is int
        new_key = key if type(key) in SCALARS else visit(key, f"#key {position}")
        new = child if type(child) in SCALARS else visit(child, key if is_name else f"#{position}")
        mapped[new_key] = new
        has_changed = has_changed or new is not child or new_key is not key
    return mapped if has_changed else items
