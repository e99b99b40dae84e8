"""The kinds of item that a State holds: how each gives its state, checks a saved one, and takes it."""

from __future__ import annotations

import abc
import random
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Generic, Literal, TypeVar

import numpy as np
import torch
import xxhash
from torch import Tensor

from dualplane import _torch, accelerator
from dualplane.codec import can_hold, describe
from dualplane.elastic.snapshot import raw_bytes
from dualplane.errors import StateError, UsageError

T = TypeVar("T")
OnResize = Literal["reset", "error"] | Callable[[list[Any], int, int], Any]

GLOBAL_GENERATORS = "_random"  # No item can have this name.
GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_WORDS = struct.Struct("<625I")
_ASSIGNED = ", then assigned"  # Ends the fit of an item that no longer holds the tensor that it was declared with.


class PerRank(Generic[T]):
    """Marks a State's item as each rank's own, where others are replicas.

    After a restart, rank r gets what rank r committed. At another world size `on_resize` decides: `"reset"` keeps the
    item's initial value, `"error"` raises StateError, and a function is called as `fn(old_values, rank, world_size)`
    with the old ranks' states, and returns this rank's.
    """

    def __init__(self, item: T, on_resize: OnResize = "reset") -> None:
        if not callable(on_resize) and on_resize not in ("reset", "error"):
            raise UsageError(f"PerRank's on_resize must be 'reset', 'error' or a function, not {on_resize!r}")
        if isinstance(item, PerRank):
            raise UsageError("PerRank takes the item itself, not another PerRank")
        self._item = item
        self._on_resize = on_resize

    def __repr__(self) -> str:
        return f"PerRank({self._item!r}, on_resize={self._on_resize!r})"


class Item:
    """Holds one of the user's objects. `check` raises StateError, and changes nothing."""

    kind: ClassVar[str]

    def __init__(self, value: Any) -> None:
        self.value = value

    @abc.abstractmethod
    def read(self) -> Any:
        """The item's state. Its tensors are the live ones."""

    @abc.abstractmethod
    def load(self, state: Any) -> None:
        """Take a state whose tensors, the borrowed ones aside, are the item's to keep."""

    def fit(self) -> str:
        """What to save beside the state, for `check` to compare with."""
        return ""

    def check(self, state: Any, fit: str) -> None:
        if fit != self.fit():
            raise StateError(f"it was saved from {fit}, and is now {self.fit()}")

    def may_refuse(self) -> bool:
        """Whether `load` runs code that may fail after `check` has passed."""
        return False

    def borrowed(self) -> set[str]:
        """The paths of the tensors that `load` only reads."""
        return set()

    def templates(self, state: Any) -> Any:
        """A value shaped like `state`, whose tensors show how the tensors of `state` should be sharded."""
        return self.read()

    def drop_step(self) -> None:
        """Forget a step in progress, which a saved state says nothing of."""


class ValueItem(Item):
    """A plain value or a tensor. A declared tensor is restored in place until another is assigned."""

    kind = "value"

    def __init__(self, value: Any, declared: ValueItem | None = None) -> None:
        super().__init__(value)
        self._in_place = declared is None and isinstance(value, Tensor)
        self._fit: str = declared._fit if declared else describe(value) if self._in_place else ""

    def read(self) -> Any:
        return self.value

    def fit(self) -> str:
        return self._fit + _ASSIGNED if self._fit and not self._in_place else self._fit

    def check(self, state: Any, fit: str) -> None:
        """A tensor may have been assigned in a new shape, but must have been declared in the same one."""
        declared = fit.removesuffix(_ASSIGNED)
        if self._fit and declared != self._fit and describe(state) not in (self._fit, describe(self.value)):
            raise StateError(f"it was saved as {describe(state)}, and is declared as {self._fit}")

    def load(self, state: Any) -> None:
        self.value, self._in_place = state, False

    def load_in_place(self, state: Any, fit: str, restored: Mapping[int, Sequence[Tensor]]) -> bool:
        """Write into the declared tensor, unless that is not what was saved, or it would change a `restored` one.

        `restored` lists other items' tensors by their `storage_of`.
        """
        if not self._in_place or fit.endswith(_ASSIGNED) or not can_overwrite(self.value, state):
            return False
        storage = storage_of(self.value)
        sharers = restored.get(storage, ()) if storage else ()
        digests, former = _digests(sharers), self.value.clone() if sharers else self.value
        _torch.copy_across(self.value, state)
        if _digests(sharers) != digests:
            self.value.copy_(former)
            return False
        return True

    def drop_step(self) -> None:
        if isinstance(self.value, Tensor) and self.value.is_leaf:
            self.value.grad = None


class GeneratorItem(Item):
    kind = "generator"

    def read(self) -> Any:
        if isinstance(self.value, random.Random):
            return self.value.getstate()
        if isinstance(self.value, np.random.Generator):
            return self.value.bit_generator.state
        if isinstance(self.value, np.random.RandomState):
            return self.value.get_state(legacy=False)
        return self.value.get_state()

    def fit(self) -> str:
        if isinstance(self.value, torch.Generator):
            return f"a torch {self.value.device.type} generator"
        if isinstance(self.value, np.random.Generator):
            return f"a numpy {type(self.value.bit_generator).__name__} generator"
        return f"a {type(self.value).__name__}"

    def may_refuse(self) -> bool:
        return True

    def load(self, state: Any) -> None:
        if isinstance(self.value, random.Random):
            self.value.setstate(state)
        elif isinstance(self.value, np.random.Generator):
            self.value.bit_generator.state = state
        else:
            self.value.set_state(state)


class GlobalGenerators(Item):
    """Python's, numpy's and torch's global generators. `value` is this rank's device."""

    kind = "generator"

    def read(self) -> dict[str, Any]:
        """As bytes, which the codec takes many times faster than 625 ints, an array and a tensor."""
        version, words, gauss = random.getstate()
        numpy: Any = np.random.get_state(legacy=False)
        if numpy["bit_generator"] == "MT19937":
            numpy["state"]["key"] = numpy["state"]["key"].tobytes()
        state = {"python": [version, _WORDS.pack(*words), gauss], "numpy": numpy}
        state["torch"] = torch.get_rng_state().numpy().tobytes()
        if accelerator.is_gpu(self.value):
            state["cuda"] = accelerator.get_rng_state(self.value).numpy().tobytes()
        return state

    def may_refuse(self) -> bool:
        return True

    def load(self, state: Mapping[str, Any]) -> None:
        (version, words, gauss), numpy = state["python"], state["numpy"]
        random.setstate((version, _WORDS.unpack(words), gauss))
        if numpy["bit_generator"] == "MT19937":
            position = min(max(numpy["state"]["pos"], 0), 624)  # numpy reads wherever it points.
            numpy = {**numpy, "state": {"key": np.frombuffer(numpy["state"]["key"], np.uint32), "pos": position}}
        np.random.set_state(numpy)
        torch.set_rng_state(torch.frombuffer(bytearray(state["torch"]), dtype=torch.uint8))
        if "cuda" in state and accelerator.is_gpu(self.value):
            accelerator.set_rng_state(torch.frombuffer(bytearray(state["cuda"]), dtype=torch.uint8), self.value)


class ObjectItem(Item):
    """Anything with `state_dict` and `load_state_dict`."""

    kind = "object"

    def read(self) -> Any:
        return self.value.state_dict()

    def fit(self) -> str:
        return type(self.value).__name__

    def check(self, state: Any, fit: str) -> None:
        """Another class may take the state if its own has the same keys. Schedulers would take anything."""
        if fit != self.fit():
            own = self.read()
            if not (isinstance(own, Mapping) and isinstance(state, Mapping) and own.keys() == state.keys()):
                super().check(state, fit)

    def may_refuse(self) -> bool:
        return True

    def load(self, state: Any) -> None:
        self.value.load_state_dict(state)

    def drop_step(self) -> None:
        if isinstance(self.value, torch.amp.GradScaler):
            _torch.forget_step(self.value)


def storage_of(value: Any) -> int:
    """The address of a plain dense tensor's memory, or 0."""
    is_plain = type(value) in (Tensor, torch.nn.Parameter) and value.layout == torch.strided
    return value.untyped_storage().data_ptr() if is_plain else 0


def _digests(tensors: Sequence[Tensor]) -> list[bytes]:
    return [xxhash.xxh3_128_digest(raw_bytes(tensor)) for tensor in tensors]


def can_overwrite(old: Any, new: Any) -> bool:
    """Whether `old.copy_(new)` would leave `old` equal to `new` in every way that is saved."""
    are_tensors = isinstance(old, Tensor) and isinstance(new, Tensor)
    return are_tensors and old.grad_fn is None and not old.is_meta and can_hold(old, new)
