"""Random generators as items: the program's own, and the global ones."""

import random
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import xxhash

from dualplane import accelerator, rng
from dualplane.elastic.items.kinds.base import Item, SavedItem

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

    def read(self) -> dict[str, Any]:
        state = _as_bytes(random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state())
        if accelerator.is_gpu(self.value):
            state["cuda"] = accelerator.get_rng_state(self.value).numpy().tobytes()
        return state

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
        state = _as_bytes(random.Random(_seed(key)).getstate(), numpy.get_state(legacy=False), for_torch.get_state())
        state["cuda"] = struct.pack("<2Q", _seed(key + b"cuda"), 0)  # Philox's seed and offset.
        return {**state, **shared}


def _as_bytes(python: tuple[Any, ...], numpy: Any, for_torch: torch.Tensor) -> dict[str, Any]:
    """The codec takes bytes many times faster than 625 ints, an array and a tensor."""
    version, words, gauss = python
    if numpy["bit_generator"] == "MT19937":
        numpy["state"]["key"] = numpy["state"]["key"].tobytes()
    return {"python": [version, _WORDS.pack(*words), gauss], "numpy": numpy, "torch": for_torch.numpy().tobytes()}


def _seed(key: bytes) -> int:
    return xxhash.xxh3_64_intdigest(key) >> 1
