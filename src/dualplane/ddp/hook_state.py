"""Keeping the state object of a communication hook, of whatever class, as a value that the codec takes."""

import collections
import logging
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from dualplane.codec.kinds import kind_of
from dualplane.codec.kinds.objects import get_attributes, is_only_attributes, set_attributes
from dualplane.codec.names import find_class, name_of
from dualplane.errors import StateError
from dualplane.memory import in_place
from dualplane.memory.strides import can_hold

HookRecord = tuple[Any, ...]  # what kind of thing it was, and then its contents

# A hook refers to these, and does not own them. Modules and optimizers are items of their own.
_BORROWED = (torch.distributed.ProcessGroup, nn.Module, torch.optim.Optimizer, DataLoader, Dataset, logging.Logger)
_SEQUENCES = (list, tuple, collections.deque)
_MISSING: Any = object()


class HookStateRecorder:
    """One walk over a state object. What it meets twice, and the module's parameters, become references."""

    def __init__(self, names: dict[int, str]) -> None:
        self._names = names  # of the parameters, by id
        self._numbers: dict[int, int] = {}

    def read(self, value: Any) -> HookRecord:
        if id(value) in self._names:
            return "parameter", self._names[id(value)]
        if value is None or type(value) in (bool, int, float, str):
            return "constant", value
        if id(value) in self._numbers:
            return "again", self._numbers[id(value)]
        form = _form_of(value)
        if form == "borrowed":
            return (form,)
        number = len(self._numbers)
        self._numbers[id(value)] = number
        if form == "leaf":
            return form, number, value.detach() if isinstance(value, Tensor) else value
        items: object
        if form == "dict":
            items = [(self.read(key), self.read(item)) for key, item in value.items()]
        elif form == "sequence":
            items = [self.read(item) for item in value]
        else:
            items = {name: self.read(item) for name, item in get_attributes(value).items()}
        return form, number, name_of(type(value)), _blank(value), items


class HookStateRestorer:
    """One restore of a state object. All that exists and fits is written in place, and the rest is made anew."""

    def __init__(self, parameters: dict[str, Tensor]) -> None:
        self._named = parameters
        self._loaded: dict[int, Any] = {}
        self._taken: set[int] = set()  # two places that share an object now may have held two

    def load(self, record: Any, old: Any = _MISSING) -> Any:
        """The restored value, or `_MISSING` for something borrowed that the hook has yet to acquire."""
        kind, *contents = record
        if kind == "borrowed":
            return old
        if kind == "constant":
            return contents[0]
        if kind == "parameter":
            return self._named.get(contents[0], old)
        if kind == "again":
            return self._loaded.get(contents[0], old)
        number, *contents = contents
        old = _MISSING if id(old) in self._taken else old
        self._taken.add(id(old))
        if kind == "leaf":
            self._loaded[number] = _overwrite(old, contents[0])
        else:
            self._load_container(kind, number, *contents, old=old)
        return self._loaded[number]

    def _load_container(self, kind: str, number: int, class_name: str, blank: Any, items: Any, *, old: Any) -> None:
        fits = name_of(type(old)) == class_name
        cls: Any = type(old) if fits else find_class(class_name)
        if cls is None:
            raise StateError(
                f"the communication hook's saved state holds a {class_name}, and no such class is loaded. "
                "Define it at the top level of a module, and import that before `sync()`."
            )
        if not fits and blank is None and not issubclass(cls, tuple):
            blank = cls.__new__(cls)
        value = self._loaded[number] = old if fits else blank
        if kind == "sequence":
            olds = list(old) if fits else []
            loaded = [self.load(item, *olds[index : index + 1]) for index, item in enumerate(items)]
            loaded = [None if item is _MISSING else item for item in loaded]
            if issubclass(cls, tuple):
                self._loaded[number] = tuple.__new__(cls, loaded)
            else:
                value.clear()
                value.extend(loaded)
        elif kind == "dict":
            entries = self._load_entries([(self.load(key), item) for key, item in items], dict(value))
            value.clear()
            for key, item in entries.items():
                value[key] = item
        else:
            before = get_attributes(value)
            attributes = self._load_entries(items.items(), before)
            for name in before.keys() - attributes.keys():
                object.__delattr__(value, name)
            set_attributes(value, attributes)

    def _load_entries(self, items: Any, olds: dict[Any, Any]) -> dict[Any, Any]:
        loaded = ((key, self.load(item, olds.get(key, _MISSING))) for key, item in items if key is not _MISSING)
        return {key: item for key, item in loaded if item is not _MISSING}


def _form_of(value: object) -> str:
    cls = type(value)
    if isinstance(value, _BORROWED) or cls.__module__.startswith("dualplane."):
        return "borrowed"
    kind = kind_of(cls)
    if kind is not None and not kind.is_container:
        return "leaf"
    if isinstance(value, (dict, *_SEQUENCES)):
        return "dict" if isinstance(value, dict) else "sequence"
    if is_only_attributes(cls):
        return "object"
    return "borrowed" if kind is None else "leaf"  # a function, a lock, a stream or the like


def _blank(value: object) -> object:
    """An empty container with the same settings, if it has any."""
    if type(value) is collections.deque:
        return collections.deque(maxlen=value.maxlen)
    if type(value) is collections.defaultdict and value.default_factory in (bool, int, float, list, dict, set):
        return collections.defaultdict(value.default_factory)
    return None


def _overwrite(old: Any, new: Any) -> Any:
    """Give `old` the value of `new` if it can take it. Returns the one that has that value."""
    if isinstance(old, Tensor) and isinstance(new, Tensor) and old.device.type == new.device.type:
        if not can_hold(old, new):
            return new
        old.detach().copy_(new)
    elif type(old) is not type(new) or not in_place.overwrite(old, new):
        return new
    return old
