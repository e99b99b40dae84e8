"""The random generators of Python, numpy and torch, behind one pair of calls for their state."""

import json
import random
from typing import Any

import numpy as np
import torch

GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)


def get_state(generator: Any) -> Any:
    """The state of one of the GENERATORS, or of a numpy bit generator."""
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    return getattr(generator, "bit_generator", generator).state


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, (np.random.RandomState, torch.Generator)):
        generator.set_state(state)
    else:
        getattr(generator, "bit_generator", generator).state = state


def to_bytes(generator: Any) -> bytes:
    """A CPU generator's state, in a form that is quick to compare."""
    state = get_state(generator)
    if isinstance(generator, torch.Generator):
        return bytes(state.numpy())
    return json.dumps(state, default=np.ndarray.tolist).encode()


def from_bytes(generator: Any, data: bytes) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(data), dtype=torch.uint8))
    elif isinstance(generator, random.Random):
        version, words, gauss = json.loads(data)
        generator.setstate((version, tuple(words), gauss))
    else:
        set_state(generator, json.loads(data))


def seeded_like(generator: Any, seed: int) -> Any:
    """A new generator of the same algorithm."""
    if isinstance(generator, random.Random):
        return random.Random(seed)
    if isinstance(generator, torch.Generator):
        return torch.Generator(generator.device).manual_seed(seed)
    return type(generator)(getattr(np.random, get_state(generator)["bit_generator"])(seed))


def copy_of(generator: Any) -> Any:
    made = seeded_like(generator, 0)
    set_state(made, get_state(generator))
    return made
