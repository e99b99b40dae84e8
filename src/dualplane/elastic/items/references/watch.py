"""Telling quickly whether some of the program's objects are still put together as they were."""

import enum
import operator
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import is_dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from dualplane.elastic.items.references.containers import SCALARS, Category, address_of, category_of

_CONSTANTS = SCALARS | {torch.dtype, torch.device, torch.Size}
_MUTABLE = (dict, list, set)
_FROZEN = (tuple, frozenset)
_DEPTH = 5
_LONGEST = 4096  # A longer container is not looked into.
_LAYOUT = (Tensor.data_ptr, Tensor.stride, Tensor.is_neg, operator.attrgetter("shape", "dtype"))


class Watch:
    """A snapshot of which objects some containers hold, and of how some tensors lie in memory.

    It compares identities, in loops that run in C. It never looks at a tensor's elements or trusts its version.
    It keeps all that it has seen alive, so no other object can take the place of one unnoticed.
    """

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self._objects: list[Any] = []
        self._containers: list[Collection[Any]] = []
        self._views: list[Iterable[Any]] = []
        self._probes: list[tuple[Callable[[Any], Any], Sequence[Any]]] = []

    def add_object(self, value: Any) -> None:
        """Its class, and which objects its attributes are."""
        self._objects.append(value)
        self.add_table(vars(value))

    def add_table(self, container: Collection[Any], *, keys_only: bool = False) -> None:
        """Which objects a container holds, but not what is in those."""
        self._containers.append(container)
        if container:
            self._views.append(container)
            if isinstance(container, dict) and not keys_only:
                self._views.append(container.values())

    def add_holder(self, value: Any) -> bool:
        """Which objects its attributes and its items are. False if it may have others, in slots."""
        if hasattr(value, "__dict__"):
            self.add_object(value)
        if isinstance(value, dict | list):
            self.add_table(value)
        return not any(vars(cls).get("__slots__") for cls in type(value).__mro__)

    def add_tensor(self, tensor: Any) -> bool:
        """Its class and its place in memory. False unless it is an ordinary dense tensor."""
        is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and not tensor.is_quantized
        if is_plain and address_of(tensor):
            self.tensors.append(tensor)
            return True
        return False

    def add_value(self, value: Any, known: Collection[int] = (), *, tensors: bool = False, depth: int = _DEPTH) -> bool:
        """All that is in a value, down to the objects whose ids are `known`. False if it could change unseen.

        So a tensor's elements could, and it is refused unless `tensors` says that those do not matter.
        """
        cls = type(value)
        if cls in _CONSTANTS or id(value) in known or isinstance(value, enum.Enum):
            return True
        if cls in _MUTABLE or cls in _FROZEN:
            if not depth or len(value) > _LONGEST:
                return False
            if cls in _MUTABLE:
                self.add_table(value)
            children = chain(value, value.values()) if isinstance(value, dict) else value
            return False not in [self.add_value(one, known, tensors=tensors, depth=depth - 1) for one in children]
        if depth and category_of(cls) is Category.MUTABLE and is_dataclass(cls) and not isinstance(value, Collection):
            return self.add_holder(value) and self.add_value(vars(value), known, depth=depth)
        return (tensors and self.add_tensor(value)) or category_of(cls) is Category.FUNCTION

    def add_probe(self, probe: Callable[[Any], Any], subjects: Iterable[Any]) -> None:
        """What a function says of each of some objects. Its results are compared by equality."""
        if held := list(subjects):
            self._probes.append((probe, held))

    def start(self) -> None:
        """Take the snapshot, once everything has been added."""
        for probe in (type, *_LAYOUT):
            self.add_probe(probe, self.tensors)
        self.add_probe(Tensor.is_conj, filter(Tensor.is_complex, self.tensors))
        self.add_probe(type, self._objects)
        self.add_probe(len, self._containers)
        self._results = self._probe()
        self._children = list(self._all_children())

    def is_unchanged(self) -> bool:
        try:
            return self._probe() == self._results and all(map(operator.is_, self._all_children(), self._children))
        except RuntimeError:  # A tensor has been swapped with one that has no address or strides.
            return False

    def _probe(self) -> list[list[Any]]:
        return [list(map(probe, subjects)) for probe, subjects in self._probes]

    def _all_children(self) -> Iterable[Any]:
        return chain(map(vars, self._objects), *self._views)
