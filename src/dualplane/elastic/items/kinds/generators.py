"""Random generators as items: the program's own, and the global ones."""

import functools
import random
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import xxhash

from dualplane import accelerator, rng
from dualplane.codec import Placement
from dualplane.elastic.items.kinds.base import Item, SavedItem
from dualplane.memory.addresses import MEMORY

_WORDS = struct.Struct("<625I")


class GeneratorItem(Item):
    """A Python, numpy or torch generator."""

    kind = "generator"
    load_order = 1

    def read(self) -> Any:
        return rng.get_state(self.value)

    def signature(self) -> str:
        if isinstance(self.value, torch.Generator):
            return f"a torch {self.value.device.type} generator"
        if isinstance(self.value, np.random.Generator):
            return f"a numpy {type(self.value.bit_generator).__name__} generator"
        return f"a {type(self.value).__name__}"

    def load(self, saved: SavedItem) -> None:
        rng.set_state(self.value, saved.state)

    def streams(self, state: Any) -> dict[str, Any]:
        """The state of each generator in a state of this item."""
        return {"": state}

    def seeded(self, key: bytes, shared: Mapping[str, Any]) -> Any:
        """A state that goes on with the `shared` streams, and for the others starts ones that no other key does."""
        return shared[""] if shared else rng.get_state(rng.seeded_like(self.value, _seed(key)))


class GlobalGenerators(GeneratorItem):
    """Python's, numpy's and torch's global generators, as one item whose `value` is this rank's device."""

    load_order = 0

    def __init__(self, value: torch.device, placement: Placement) -> None:
        super().__init__(value, placement)
        self._has_gpu = accelerator.is_gpu(value)
        self._state: dict[str, Any] = {}  # As of the last `read`.
        self._fingerprints: tuple[Any, Any] = None, None

    def read(self) -> dict[str, Any]:
        """Python's and numpy's states are slow to get and seldom change, which their objects' bytes show at once.

        While no generator moves, this gives the same dict.
        """
        python, numpy = _fingerprints()
        changed: dict[str, Any] = {}
        if python is None or python != self._fingerprints[0]:
            changed["python"] = _python_as_bytes(random.getstate())
        if numpy is None or numpy != self._fingerprints[1]:
            changed["numpy"] = _numpy_as_bytes(np.random.get_state(legacy=False))
        if (for_torch := _torch_as_bytes(torch.get_rng_state())) != self._state.get("torch"):
            changed["torch"] = for_torch
        if self._has_gpu:
            changed["cuda"] = accelerator.get_rng_state(self.value).numpy().tobytes()
        if changed:
            self._fingerprints = None, None
            self._state = self._state | changed
            self._fingerprints = python, numpy
        return self._state

    def signature(self) -> str:
        return ""

    def load(self, saved: SavedItem) -> None:
        state: Mapping[str, Any] = saved.state
        version, words, gauss = state["python"]
        random.setstate((version, _WORDS.unpack(words), gauss))
        numpy = state["numpy"]
        if numpy["bit_generator"] == "MT19937":
            position = min(max(numpy["state"]["pos"], 0), 624)  # numpy reads wherever it points.
            numpy = {**numpy, "state": {"key": np.frombuffer(numpy["state"]["key"], np.uint32), "pos": position}}
        np.random.set_state(numpy)
        torch.set_rng_state(torch.frombuffer(bytearray(state["torch"]), dtype=torch.uint8))
        if "cuda" in state and accelerator.is_gpu(self.value):
            accelerator.set_rng_state(torch.frombuffer(bytearray(state["cuda"]), dtype=torch.uint8), self.value)

    def streams(self, state: Any) -> dict[str, Any]:
        return dict(state)

    def seeded(self, key: bytes, shared: Mapping[str, Any]) -> Any:
        algorithm = getattr(np.random, self.read()["numpy"]["bit_generator"])
        numpy = np.random.RandomState(algorithm(_seed(key + b"numpy")))
        for_torch = torch.Generator().manual_seed(_seed(key + b"torch"))
        state = {
            "python": _python_as_bytes(random.Random(_seed(key)).getstate()),
            "numpy": _numpy_as_bytes(numpy.get_state(legacy=False)),
            "torch": _torch_as_bytes(for_torch.get_state()),
            "cuda": struct.pack("<2Q", _seed(key + b"cuda"), 0),  # Philox's seed and offset.
        }
        return {**state, **shared}


def _fingerprints() -> tuple[Any, Any]:
    """For Python's and numpy's global generators: a value that changes with the state, or None for an unusual one.

    A Mersenne Twister's words lie inside its object, as does the normal variate that a RandomState has in hand.
    """
    python: Any = getattr(random.getstate, "__self__", None)
    numpy = getattr(np.random.get_state, "__self__", None)
    bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
    is_usual = type(numpy) is np.random.RandomState and type(bits) is np.random.MT19937
    return (
        (_fields_of(python).tobytes(), vars(python).copy()) if type(python) is random.Random else None,
        (_fields_of(numpy).tobytes(), _fields_of(bits).tobytes()) if is_usual else None,
    )


@functools.lru_cache(maxsize=4)
def _fields_of(value: object) -> memoryview:
    """The C struct of an object, less its reference count and class. The cache keeps the object alive."""
    return MEMORY[id(value) + object.__basicsize__ : id(value) + type(value).__basicsize__]


def _python_as_bytes(state: tuple[Any, ...]) -> list[Any]:
    """The codec takes bytes many times faster than 625 ints, an array or a tensor."""
    version, words, gauss = state
    return [version, _WORDS.pack(*words), gauss]


def _numpy_as_bytes(state: Any) -> Any:
    if state["bit_generator"] == "MT19937":
        state["state"]["key"] = state["state"]["key"].tobytes()
    return state


def _torch_as_bytes(state: torch.Tensor) -> bytes:
    return MEMORY[state.data_ptr() : state.data_ptr() + state.nbytes].tobytes()


def _seed(key: bytes) -> int:
    return xxhash.xxh3_64_intdigest(key) >> 1
